//! Grows a default context to hold a prompt that is known, and its answer.
//!
//! The planner's default keeps the KV cache to a quarter of the budget. A longer context spills the
//! rest of it to the disk, so it costs little memory.

use forebay_driver::pager;
use forebay_planner::{PlanRequest, Planned};

use super::options::Options;
use crate::error::Error;

/// An answer of unknown length is taken to be as long as its prompt, up to this.
#[cfg(feature = "cli")]
const USUAL_ANSWER_TOKENS: usize = 1024;

/// The lengths of context that would serve some requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ContextNeed {
    prompt: usize,
    /// With an answer of the usual length, or of `max_tokens` if that is less.
    usual: usize,
    /// With `max_tokens`, if there is such a limit.
    whole: usize,
}

#[cfg(feature = "cli")]
impl ContextNeed {
    pub fn new(prompt: usize, max_tokens: Option<usize>) -> Self {
        let usual = prompt + prompt.min(USUAL_ANSWER_TOKENS);
        let whole = max_tokens.map_or(usual, |answer| prompt.saturating_add(answer));
        Self { prompt, usual: usual.min(whole), whole }
    }

    /// What serves both.
    pub fn with(self, other: Self) -> Self {
        Self {
            prompt: self.prompt.max(other.prompt),
            usual: self.usual.max(other.usual),
            whole: self.whole.max(other.whole),
        }
    }
}

type Made = Result<(PlanRequest, Planned), Error>;

/// The plan that `make` gives for the default context, or for the longest that is needed and fits.
/// If none holds the prompt, the error names the budget for the prompt and a usual answer.
pub(super) fn grown(
    options: &Options,
    max_positions: usize,
    make: impl Fn(Option<u32>) -> Made,
) -> Made {
    let ContextNeed { prompt, usual, whole } = options.context_need;
    let default = make(options.context);
    if options.context.is_some() {
        return default;
    }
    let held = default.as_ref().map_or(0, |(_, planned)| planned.context as usize);
    let holds_prompt = held >= prompt || prompt < forebay_planner::MIN_DEFAULT_CONTEXT as usize;
    let mut refusal = None;
    for context in [whole, usual].map(|tokens| tokens.min(max_positions)) {
        if context <= held {
            return default;
        }
        match make(Some(context as u32)) {
            // A longer answer is not worth a run that cannot start.
            Ok((_, planned)) if holds_prompt && lacks_disk(&planned, options) => {}
            Ok(made) => return Ok(made),
            Err(error) => refusal = Some(error),
        }
    }
    match refusal {
        Some(error) if !holds_prompt => Err(error),
        _ => default,
    }
}

pub(super) fn lacks_disk(planned: &Planned, options: &Options) -> bool {
    planned.plan.chips.iter().any(|chip| chip.pages.spill_bytes > 0)
        && !pager::can_spill(options.spill_dir.as_deref())
}
