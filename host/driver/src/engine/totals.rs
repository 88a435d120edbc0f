//! What an engine measures: time, disk traffic and peak memory.

use std::time::Duration;

use crate::pager::Counters;

/// What all steps so far have taken.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Totals {
    /// The steps that have ended.
    pub steps: u64,
    /// Their time, on the board's clock.
    pub running: Duration,
    /// The part of `running` in which the board waited for a page.
    pub stalled: Duration,
    /// The part in which it waited for DMA, on the core that waited longest.
    pub dma_wait: Duration,
    /// The same for the matrix engine.
    pub engine_wait: Duration,
    /// Their multiply-adds, in GEMMs and in attention.
    pub multiply_adds: u64,
    /// Those that a matrix engine did, as the firmware counted them.
    pub engine_multiply_adds: u64,
    /// The choices of experts that cache-aware routing made, rejected draft tokens' included.
    pub preferred_choices: u64,
    /// Those that plain top-k would not have made.
    pub changed_choices: u64,
    /// What the pager has read and written.
    pub disk: Counters,
}

impl Totals {
    /// The totals of two chips that run in parallel.
    pub(super) fn merge(self, other: Self) -> Self {
        Self {
            steps: self.steps,
            running: self.running.max(other.running),
            stalled: self.stalled.max(other.stalled),
            dma_wait: self.dma_wait.max(other.dma_wait),
            engine_wait: self.engine_wait.max(other.engine_wait),
            multiply_adds: self.multiply_adds.saturating_add(other.multiply_adds),
            engine_multiply_adds: self
                .engine_multiply_adds
                .saturating_add(other.engine_multiply_adds),
            // Every chip routes every row.
            preferred_choices: self.preferred_choices.max(other.preferred_choices),
            changed_choices: self.changed_choices.max(other.changed_choices),
            disk: self.disk + other.disk,
        }
    }

    /// The share of the multiply-adds that a matrix engine did, from 0 to 1.
    pub fn engine_share(&self) -> f64 {
        (self.engine_multiply_adds as f64 / self.multiply_adds.max(1) as f64).min(1.0)
    }
}

/// The most that each memory tier has held, as measured.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct TierBytes {
    /// On the fullest chip.
    pub sram: u64,
    /// On the fullest chip.
    pub hbm: u64,
    /// In this machine's RAM, beside the two banks.
    pub host: u64,
}
