//! What the pager measures: disk traffic, and the hits and misses of the expert cache.

use std::time::{Duration, Instant};

use forebay_shared::program::PageId;

/// A finished read or write, for a trace.
#[derive(Clone, Copy, Debug)]
pub struct DiskTransfer {
    pub page: PageId,
    pub is_write: bool,
    pub bytes: u64,
    pub started: Instant,
    pub ended: Instant,
}

/// What the pager has done since it was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Read for one use: streamed weights, rows and spilled state.
    pub streamed_bytes: u64,
    /// Written back to the spill file.
    pub spilled_bytes: u64,
    /// Reads and writes that have finished.
    pub transfers: u64,
    /// The time with at least one transfer in flight.
    pub busy: Duration,
    /// Of the expert cache.
    pub experts: ExpertCounters,
}

/// Of several pagers, which share the disks.
impl std::ops::Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let one = self.experts;
        let two = other.experts;
        Self {
            streamed_bytes: self.streamed_bytes + other.streamed_bytes,
            spilled_bytes: self.spilled_bytes + other.spilled_bytes,
            transfers: self.transfers + other.transfers,
            busy: self.busy.max(other.busy),
            experts: ExpertCounters {
                hits: one.hits + two.hits,
                misses: one.misses + two.misses,
                prefetch_hits: one.prefetch_hits + two.prefetch_hits,
                wasted_reads: one.wasted_reads + two.wasted_reads,
            },
        }
    }
}

/// What became of the experts that steps have chosen. One counts once for each step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct ExpertCounters {
    /// They were in the cache.
    pub hits: u64,
    /// They were not.
    pub misses: u64,
    /// The misses whose reads a prefetch had started.
    #[serde(rename = "foreseen")]
    pub prefetch_hits: u64,
    /// Experts that were prefetched, wholly or in part, and then not chosen.
    pub wasted_reads: u64,
}

impl std::ops::Sub for ExpertCounters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            hits: self.hits - earlier.hits,
            misses: self.misses - earlier.misses,
            prefetch_hits: self.prefetch_hits - earlier.prefetch_hits,
            wasted_reads: self.wasted_reads - earlier.wasted_reads,
        }
    }
}
