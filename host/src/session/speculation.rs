//! Turns the options about guesses, a draft and company into what the planner and scheduler take.

use forebay_planner::{OptionalCapacity, Planned};

use super::{Model, Options};
use crate::ExecutionResidency;
use crate::error::Error;
use crate::scheduler::{ModelLimits, Policy};

/// Past this, guesses are rarely all right, and their rows no longer hide behind the disk.
const MAX_DRAFT_TOKENS: u32 = 15;
/// The logits of guesses that nobody asked for take at most one part in this many of the budget.
const DRAFT_LOGITS_SHARE: u64 = 100;
/// Models of one family pad their vocabularies differently, by less than this.
const MAX_PADDING: usize = 1024;

/// The results that a step must have room for, and the room that would be welcome.
pub(super) fn outputs(model: &Model, options: &Options, memory: u64) -> (u32, OptionalCapacity) {
    let snapshots = options.reuses_prompts;
    if options.draft.is_some() {
        return (options.sequences + MAX_DRAFT_TOKENS, OptionalCapacity { outputs: 0, snapshots });
    }
    let affordable = memory / DRAFT_LOGITS_SHARE / (4 * model.vocabulary_size() as u64);
    let draft_tokens =
        if options.speculation { affordable.min(MAX_DRAFT_TOKENS.into()) } else { 0 };
    (options.sequences, OptionalCapacity { outputs: draft_tokens as u32, snapshots })
}

pub(super) fn policy(model: &Model, options: &Options, planned: &Planned) -> Policy {
    let streams = planned.plan.residency.mode != ExecutionResidency::FullyResident;
    Policy {
        speculates: options.draft.is_some() || (options.speculation && streams),
        has_experts: model.description().graph.weights.iter().any(|it| it.matrices.len() > 1),
        draft: options.draft.as_ref().map(|draft| ModelLimits {
            context: draft.description().max_positions,
            vocabulary: draft.vocabulary_size(),
        }),
    }
}

/// A draft with other tokens would take its memory and never be right.
pub(super) fn check_draft(model: &Model, options: &Options) -> Result<(), Error> {
    let Some(draft) = &options.draft else { return Ok(()) };
    let [ours, theirs] = [model, draft].map(Model::vocabulary_size);
    if ours.abs_diff(theirs) > MAX_PADDING.min(ours / 8) || spell_differently(model, draft) {
        return Err(Error::usage(format!(
            "--draft {} has another vocabulary than {}\nchoose a small model of the same family",
            draft.name(),
            model.name()
        )));
    }
    Ok(())
}

/// Whether both have tokenizers, and more than a few added tokens differ between them.
#[cfg(feature = "text")]
fn spell_differently(model: &Model, draft: &Model) -> bool {
    let vocabulary = |model: &Model| model.tokenizer().map(|tokenizer| tokenizer.vocabulary());
    let (Ok(ours), Ok(theirs)) = (vocabulary(model), vocabulary(draft)) else { return false };
    let size = model.vocabulary_size() as u32;
    let differing = (0..size).filter(|&token| ours.printed(token) != theirs.printed(token));
    differing.count() as u32 > size / 16
}

#[cfg(not(feature = "text"))]
fn spell_differently(_: &Model, _: &Model) -> bool {
    false
}
