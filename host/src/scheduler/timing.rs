//! The scheduler's counters, behind a run's summary and the server's metrics.

use std::time::Duration;

use forebay_driver::engine::{Profile, Totals};

/// What the steps so far have taken. A step with any prompt token counts as prefill.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    /// Prompt tokens that the prefix cache did not hold.
    pub prefill_tokens: usize,
    pub prefill: Duration,
    /// The tokens that decode steps yielded.
    pub decode_tokens: usize,
    pub decode_steps: usize,
    pub decode: Duration,
    /// The engine's totals at the end of the last prefill step.
    pub after_prefill: Totals,
    pub tokens_after_prefill: usize,
    /// Draft tokens that steps have verified.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
}

/// The firmware's time by operation, divided as in [`Timing`]. A draft model's steps count with the
/// step that they draft for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Profiles {
    pub prefill: Profile,
    pub decode: Profile,
}
