//! Speculation, batching and scoring options: the rows of logits that the plan needs for them, and
//! the scheduler's policy.

use std::env;
use std::ffi::OsString;

use forebay_planner::{OptionalCapacity, PlanRequest, Planned};
use forebay_shared::plan::ExecutionResidency;

use super::model::Model;
use super::model_set::ModelSet;
use super::options::Options;
use crate::error::Error;
use crate::scheduler::{ModelLimits, SCANNED_TOKENS, SpeculationPolicy};

/// Past this, the draft tokens of a chain are rarely all accepted.
pub(super) const MAX_DRAFT_TOKENS: u32 = 15;
/// Past this, those of a tree no longer hide behind even a slow disk.
const MAX_TREE_TOKENS: u32 = 63;
/// N-gram speculation is on unasked, so its logits take at most one part in this many of the budget.
const NGRAM_LOGITS_SHARE: u64 = 100;
/// The same for a tree's rows beyond a chain's. Their memory makes every step read more.
const TREE_LOGITS_SHARE: u64 = 50;
/// Past this many rows, a pass over resident weights scores no more tokens a second.
const MAX_RESIDENT_SCORES: u32 = 64;
/// The same for streamed ones, which then hide behind the cores.
const MAX_STREAMED_SCORES: u32 = 128;
/// Rows for scoring displace pinned weights. They add at most one part in this many to what streams.
const SCORING_STREAM_SHARE: u64 = 200;
/// Models of one family pad their vocabularies differently, by less than this.
const MAX_PADDING: usize = 1024;

/// The rows of logits that a step must have, and what the planner may add if it fits.
pub(super) fn capacity(
    model: &Model,
    options: &Options,
    request: &PlanRequest,
) -> (u32, OptionalCapacity) {
    let memory = request.memory;
    let row_bytes = 4 * model.vocabulary_size() as u64;
    // A step ends before the window pool would lose a block that is not on the disk yet, so the
    // snapshots' pages make for longer steps.
    let stores_windows =
        options.prefix_cache.is_some() && model.description().graph.sliding_window().is_some();
    let snapshots = options.caches_prefixes || stores_windows;
    let affordable = |share: u64, max: u32| (memory / share / row_bytes).min(max.into()) as u32;
    if options.draft.is_some() {
        let outputs = affordable(TREE_LOGITS_SHARE, MAX_TREE_TOKENS - MAX_DRAFT_TOKENS);
        let optional = OptionalCapacity { outputs, snapshots, ..OptionalCapacity::default() };
        return (options.sequences + MAX_DRAFT_TOKENS, optional);
    }
    let draft_tokens =
        if options.speculation { affordable(NGRAM_LOGITS_SHARE, MAX_DRAFT_TOKENS) } else { 0 };
    let ngram_index_after = has_ngram_index(options).then_some(SCANNED_TOKENS);
    let mut optional =
        OptionalCapacity { outputs: draft_tokens, spare_outputs: 0, snapshots, ngram_index_after };
    // On a board with small banks, wider buffers could leave SRAM and slow every step.
    let has_small_banks = request.sram.or(request.hbm).is_some() || options.staged;
    if options.scoring && !options.has_scoring_rows && !has_small_banks {
        let weights = model.description().graph.weights.iter().map(|weight| weight.bytes()).sum();
        optional.outputs = draft_tokens.max(streamed_scores(memory, weights, row_bytes));
        optional.spare_outputs = MAX_RESIDENT_SCORES.saturating_sub(options.sequences);
    }
    (options.sequences, optional)
}

/// The rows for scoring that streamed weights can give up without slowing other steps.
fn streamed_scores(memory: u64, weight_bytes: u64, row_bytes: u64) -> u32 {
    let streamed = weight_bytes.saturating_sub(memory);
    let bytes = (streamed / SCORING_STREAM_SHARE).min(memory / NGRAM_LOGITS_SHARE);
    (bytes / row_bytes).min(MAX_STREAMED_SCORES.into()) as u32
}

/// The index comes with the rows for draft tokens. So only a run that can do without those has one,
/// and it never adds to the smallest budget.
fn has_ngram_index(options: &Options) -> bool {
    options.speculation && options.draft.is_none() && options.min_outputs <= options.sequences
}

pub(super) fn policy(
    model: &Model,
    options: &Options,
    planned: &Planned,
    uses_mtp_head: bool,
) -> Result<SpeculationPolicy, Error> {
    let streams = planned.plan.residency.mode != ExecutionResidency::FullyResident;
    Ok(SpeculationPolicy {
        fixed_row_cost: fixed_row_cost()?,
        is_enabled: options.draft.is_some() || uses_mtp_head || (options.speculation && streams),
        uses_mtp_head,
        max_draft_tokens: if options.draft.is_some() { MAX_TREE_TOKENS } else { MAX_DRAFT_TOKENS },
        // Where no row hides behind a read, the rows of a branch do not pay.
        has_trees: options.draft.is_some() && streams,
        has_experts: model.description().graph.weights.iter().any(|it| it.matrices.len() > 1),
        has_ngram_index: has_ngram_index(options),
        draft: options.draft.as_ref().map(|draft| ModelLimits {
            context: draft.description().max_positions,
            vocabulary: draft.vocabulary_size(),
        }),
    })
}

fn fixed_row_cost() -> Result<Option<f64>, Error> {
    let parse = |text: OsString| {
        let cost = text.to_str().and_then(|text| text.parse().ok());
        cost.filter(|cost| (0.0..=1.0).contains(cost)).ok_or_else(|| {
            let text = text.display();
            Error::usage(format!("FOREBAY_ROW_COST is `{text}`\ngive a number from 0 to 1"))
        })
    };
    env::var_os("FOREBAY_ROW_COST").filter(|text| !text.is_empty()).map(parse).transpose()
}

/// A draft model with another vocabulary would take its memory, and have no token accepted.
pub(super) fn check_draft_model(models: ModelSet<'_>) -> Result<(), Error> {
    let ModelSet { target: model, draft: Some(draft) } = models else { return Ok(()) };
    let [ours, theirs] = [model, draft].map(Model::vocabulary_size);
    if ours.abs_diff(theirs) > MAX_PADDING.min(ours / 8) || tokenizers_differ(model, draft) {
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
fn tokenizers_differ(model: &Model, draft: &Model) -> bool {
    let vocabulary = |model: &Model| model.tokenizer().map(|tokenizer| tokenizer.vocabulary());
    let Ok(ours) = vocabulary(model) else { return false };
    let Ok(theirs) = vocabulary(draft) else { return false };
    let size = model.vocabulary_size() as u32;
    let differing = (0..size).filter(|&token| ours.printed(token) != theirs.printed(token));
    differing.count() as u32 > size / 16
}

#[cfg(not(feature = "text"))]
fn tokenizers_differ(_: &Model, _: &Model) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_more_weights_stream_the_more_rows_scoring_gets() {
        const GB: u64 = 1_000_000_000;
        let rows = |memory, weights| streamed_scores(memory * GB, weights * GB, 500_000);
        assert_eq!([8, 9, 14, 99].map(|weights| rows(8, weights)), [0, 10, 60, 128]);
        assert_eq!(rows(2, 99), 40);
    }
}
