//! The scheduler's counters, behind a run's summary and the server's metrics.

use std::time::Duration;

use forebay_driver::engine::Profile;

/// What a [`Session`](crate::Session)'s steps have done. A step with any prompt token counts as
/// prefill, and the others as decode.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    /// Prompt tokens that were computed, since the prefix cache did not hold them.
    pub prefill_tokens: usize,
    /// Those that it held, of the prompts that have been prefilled.
    pub cached_tokens: usize,
    /// Prompt tokens that were loaded from the [prefix cache on disk](crate::Options::prefix_cache).
    pub disk_cached_tokens: usize,
    /// The time in prefill steps.
    pub prefill: Duration,
    /// The number of decode steps.
    pub decode_steps: usize,
    /// The tokens that they yielded.
    pub decode_tokens: usize,
    /// The time in them.
    pub decode: Duration,
    /// Draft tokens that were verified.
    pub drafted_tokens: usize,
    /// Those of them that were accepted.
    pub accepted_tokens: usize,
    /// Tokens that a [`LogitsProcessor`](crate::LogitsProcessor) forced.
    pub forced_tokens: usize,
    /// Bytes that were streamed from the disk.
    pub streamed_bytes: u64,
}

/// What the steps so far have taken. A step with any prompt token counts as prefill.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    /// Prompt tokens that the prefix cache did not hold.
    pub prefill_tokens: usize,
    pub cached_tokens: usize,
    pub disk_cached_tokens: usize,
    pub prefill: Duration,
    /// The tokens that decode steps yielded.
    pub decode_tokens: usize,
    pub decode_steps: usize,
    pub decode: Duration,
    /// The engine's totals at the end of the last prefill step.
    #[cfg(feature = "cli")]
    pub after_prefill: forebay_driver::engine::Totals,
    pub tokens_after_prefill: usize,
    /// Draft tokens that steps have verified.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    /// Those of the two that a draft model or an MTP head had proposed.
    pub drafted_candidates: usize,
    pub accepted_candidates: usize,
    pub forced_tokens: usize,
    pub streamed_bytes: u64,
}

impl Timing {
    pub fn counters(&self) -> Counters {
        Counters {
            prefill_tokens: self.prefill_tokens,
            cached_tokens: self.cached_tokens,
            disk_cached_tokens: self.disk_cached_tokens,
            prefill: self.prefill,
            decode_steps: self.decode_steps,
            decode_tokens: self.decode_tokens,
            decode: self.decode,
            drafted_tokens: self.drafted_tokens,
            accepted_tokens: self.accepted_tokens,
            forced_tokens: self.forced_tokens,
            streamed_bytes: self.streamed_bytes,
        }
    }
}

/// The firmware's time by operation, divided as in [`Timing`]. A draft model's steps count with the
/// step that they draft for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Profiles {
    pub prefill: Profile,
    pub decode: Profile,
}
