//! Sums a core's time in its tasks and in its waits for hardware, and keeps when that began and
//! ended.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::worker_pool::MAX_CORES;

/// The cores that a traced step times. Their stopwatches lie on the first core's stack, which is
/// small on bare metal.
pub(super) const TIMED_CORES: usize =
    if cfg!(target_os = "none") && MAX_CORES > 1 { 16 } else { MAX_CORES };

/// The ticks of some intervals, from the start of the first to the end of the last.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lap {
    pub first: u64,
    pub last: u64,
    pub ticks: u64,
}

impl Lap {
    /// With one more interval, which comes after the others.
    pub fn and(self, start: u64, end: u64) -> Self {
        let first = if self.ticks == 0 { start } else { self.first };
        Self { first, last: end, ticks: self.ticks + (end - start) }
    }
}

/// A core's waits for hardware. They include the whole of a transfer or a GEMM that a synchronous
/// engine does when it is started.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Waits<T = u64> {
    pub dma: T,
    pub engine: T,
}

/// What one core did in a traced operation.
#[derive(Default)]
pub(super) struct CoreStopwatches {
    pub tasks: Stopwatch,
    pub waits: Waits<Stopwatch>,
}

/// A [`Lap`] that one core adds to during its tasks, and the first core takes between them. It
/// saturates at a word, since a small core has no wider atomics.
#[derive(Default)]
pub(super) struct Stopwatch {
    first: AtomicUsize,
    last: AtomicUsize,
    ticks: AtomicUsize,
}

impl Stopwatch {
    /// Keeps the lap's ends as ticks since `origin`.
    pub fn add(&self, lap: Lap, origin: u64) {
        // Neighbours share a cache line, so only a change is written.
        if lap.ticks == 0 {
            return;
        }
        let word = |ticks: u64| usize::try_from(ticks).unwrap_or(usize::MAX);
        let before = self.ticks.load(Relaxed);
        if before == 0 {
            self.first.store(word(lap.first.saturating_sub(origin)), Relaxed);
        }
        self.last.store(word(lap.last.saturating_sub(origin)), Relaxed);
        self.ticks.store(before.saturating_add(word(lap.ticks)), Relaxed);
    }

    pub fn take(&mut self) -> Lap {
        let [first, last, ticks] = [&mut self.first, &mut self.last, &mut self.ticks]
            .map(|word| core::mem::take(word.get_mut()) as u64);
        Lap { first, last, ticks }
    }
}
