//! Parallel-for over the worker pool. Each core gets its own scratch, and with each tile that it
//! claims the part of the outputs that belongs to that tile, and no other.

use core::cell::Cell;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use forebay_shared::device::Failure;
use forebay_shared::plan::ChipPlan;
use forebay_shared::program::Bank;
use forebay_shared::verify::Verified;

use super::engine::EngineState;
use super::fault::{FirstError, TaskError};
use super::stopwatch::{CoreStopwatches, Lap, TIMED_CORES, Waits};
use super::tiles::Tiles;
use super::worker::{Chip, Core};
use crate::board::Board;
use crate::kernels::{COMPACT, Kernels};
use crate::memory::split::Split;
use crate::memory::{AreaMut, Span};
use crate::sram::{ALIGN, Stack};
use crate::worker_pool::{Leader, MAX_CORES, WorkerPool};

/// Whether the image has the code that only many cores gain from.
pub(super) const IS_FOR_MANY_CORES: bool = MAX_CORES > 1 && !COMPACT;

/// The tiles of a loop, together with its outputs.
pub(super) struct Tiled<P> {
    /// Claimed from here alone, so no item comes twice.
    tiles: Tiles,
    outputs: P,
    /// Whether it is a parallel-for's, and not a loop within one core's tile.
    is_shared: bool,
}

impl<P: Split> Tiled<P> {
    /// The first item of `tiles` gets the first part of `outputs`.
    pub fn new(tiles: Tiles, outputs: P) -> Self {
        Self { tiles, outputs, is_shared: false }
    }

    fn next_tile(&self, core: &Core<'_>) -> Option<Range<usize>> {
        if self.is_shared { core.claim_shared(&self.tiles) } else { core.claim(&self.tiles) }
    }

    /// The next tile for this core, and its part of the outputs.
    pub fn claim(&self, core: &Core<'_>) -> Option<(Range<usize>, P::Part)> {
        let tile = self.next_tile(core)?;
        let first = self.tiles.first_item();
        // SAFETY: no two claims overlap.
        let part = unsafe { self.outputs.part(tile.start - first..tile.end - first) };
        Some((tile, part))
    }

    /// Runs `each` for every item that this core gets, in a scratch frame of its own.
    pub fn for_each(
        &self,
        core: &mut Core<'_>,
        mut each: impl FnMut(&mut Core<'_>, usize, P::Part) -> Result<(), TaskError>,
    ) -> Result<(), TaskError> {
        let first = self.tiles.first_item();
        while let Some(tile) = self.next_tile(core) {
            for item in tile {
                // SAFETY: no two claims overlap, and the loop meets each item once.
                let part = unsafe { self.outputs.part(item - first..item - first + 1) };
                each(&mut core.frame(), item, part)?;
            }
        }
        Ok(())
    }

    /// As [`Tiles::with_lookahead`].
    pub fn with_lookahead(&self, tile: &Range<usize>) -> Range<usize> {
        self.tiles.with_lookahead(tile)
    }
}

type CoreTask<'t> = dyn Fn(&mut Core<'_>) -> Result<(), TaskError> + Sync + 't;

/// The cores that a plan uses.
pub(super) struct Workers<'a> {
    leader: Leader<'a>,
    chip: Chip<'a>,
    /// One row for each core.
    scratch: Option<Span<'a>>,
    counters: Counters,
    pub engine: EngineState<'a>,
}

impl<'a> Workers<'a> {
    /// Not inlined, or its temporaries would stay on the first core's stack for good.
    #[inline(never)]
    pub fn new(board: &'a dyn Board, pool: &'a WorkerPool) -> Self {
        let counters = Counters {
            high_water: [const { AtomicU32::new(0) }; MAX_CORES],
            shared_bytes: 0,
            waits: core::array::from_fn(|_| Waits::default()),
        };
        let engine = EngineState::new(board);
        Self { leader: pool.lead(board), chip: Chip::new(board), scratch: None, counters, engine }
    }

    /// Takes the number of cores and their scratch from a plan.
    pub fn assign(&mut self, plan: &Verified<ChipPlan>) -> Result<(), Failure> {
        let board = self.chip.board;
        let cores = plan.cores as usize;
        let bytes = u64::from(plan.cores) * u64::from(plan.scratch_bytes);
        let scratch = board.memory().span(Bank::SRAM, 0..bytes);
        let scratch = scratch.filter(|_| bytes > 0 && cores <= board.info().cores.min(MAX_CORES));
        self.scratch =
            Some(scratch.ok_or(Failure::PlanTooLarge)?.in_rows_of(plan.scratch_bytes as _));
        self.chip.cores = cores;
        self.chip.stopwatches.fill_with(CoreStopwatches::default);
        self.counters.high_water.fill_with(AtomicU32::default);
        self.counters.waits.fill_with(Waits::default);
        Ok(())
    }

    pub fn chip(&self) -> &Chip<'a> {
        &self.chip
    }

    /// For the tasks that follow.
    pub fn use_kernels(&mut self, kernels: Kernels) {
        self.chip.kernels = kernels;
    }

    /// Each core's.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.map_or(0, |scratch| scratch.row_bytes())
    }

    /// The most that [`with_shared_scratch`](Self::with_shared_scratch) gives: half of all scratch.
    pub fn max_shared_bytes(&self) -> usize {
        self.scratch_bytes() / (2 * ALIGN) * ALIGN * self.chip.cores
    }

    /// Runs `work` with one row of `bytes` for results that pass between its parallel-fors. Each core
    /// has that much less scratch meanwhile.
    pub fn with_shared_scratch(
        &mut self,
        bytes: usize,
        work: impl FnOnce(&mut Self, AreaMut<'_>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        assert!(bytes <= self.max_shared_bytes());
        let whole = self.scratch.ok_or(Failure::BadStep)?;
        let cores = self.chip.cores;
        let given = bytes.div_ceil(cores).next_multiple_of(ALIGN);
        let kept = whole.row_bytes() - given;
        let all = whole.in_rows_of(whole.dense_bytes());
        // SAFETY: the plan keeps scratch apart from all else, `&mut self` shows that no task is
        // running, and the tasks of `work` get only the bytes before these.
        let shared = unsafe { all.bytes(cores * kept..cores * kept + bytes).assume_exclusive() };
        self.scratch = Some(all.bytes(0..cores * kept).in_rows_of(kept));
        self.counters.shared_bytes += given;
        let outcome = work(self, shared);
        self.counters.shared_bytes -= given;
        self.scratch = Some(whole);
        outcome
    }

    /// The sum of each core's high-water mark.
    pub fn peak_scratch_bytes(&self) -> u64 {
        self.counters.high_water.iter().map(|bytes| u64::from(bytes.load(Relaxed))).sum()
    }

    /// Each timed core's waits since the last call, from the first core on.
    pub fn take_waits(&mut self) -> impl Iterator<Item = Waits> {
        let take = |ticks: &mut AtomicUsize| core::mem::take(ticks.get_mut()) as u64;
        self.counters
            .waits
            .iter_mut()
            .take(self.chip.cores)
            .map(move |core| Waits { dma: take(&mut core.dma), engine: take(&mut core.engine) })
    }

    /// Times the tasks that follow, in ticks since `origin`, or stops doing so.
    pub fn time_tasks(&mut self, origin: Option<u64>) {
        self.chip.timed_since = origin;
    }

    /// `None` for a core that is not timed.
    pub fn stopwatches(&mut self, core: usize) -> Option<&mut CoreStopwatches> {
        self.chip.stopwatches.get_mut(core)
    }

    /// Runs `task` on the first core.
    pub fn run_serial(
        &mut self,
        task: impl FnOnce(&mut Core<'_>) -> Result<(), TaskError>,
    ) -> Result<(), Failure> {
        let scratch = self.scratch.ok_or(Failure::BadStep)?;
        // SAFETY: `&mut self` keeps other tasks out.
        Ok(unsafe { run_on_core(&self.chip, scratch, 0, &self.counters, task) }?)
    }

    /// Runs `task` until `tiles` are used up, on every core that it is worth waking for them.
    pub fn parallel_for<P: Split>(
        &mut self,
        tiles: Tiles,
        outputs: P,
        task: impl Fn(&mut Core<'_>, &Tiled<P>) -> Result<(), TaskError> + Sync,
    ) -> Result<(), Failure> {
        self.parallel_for_on(self.chip.cores, tiles, outputs, task)
    }

    /// The same on the first `cores` at most.
    pub fn parallel_for_on<P: Split>(
        &mut self,
        cores: usize,
        tiles: Tiles,
        outputs: P,
        task: impl Fn(&mut Core<'_>, &Tiled<P>) -> Result<(), TaskError> + Sync,
    ) -> Result<(), Failure> {
        let cores = if tiles.can_be_shared() { cores.min(self.chip.cores) } else { 1 };
        let tiled = Tiled { is_shared: true, ..Tiled::new(tiles, outputs) };
        self.run(cores, &|core| task(core, &tiled))
    }

    /// Not generic, so that an image has one copy of it.
    fn run(&mut self, cores: usize, task: &CoreTask<'_>) -> Result<(), Failure> {
        let scratch = self.scratch.ok_or(Failure::BadStep)?;
        let chip = &self.chip;
        let counters = &self.counters;
        let first_error = FirstError::default();
        let on_core = |index: usize| {
            if index >= cores {
                return;
            }
            // SAFETY: `&mut self` keeps other tasks out, and the worker pool gives each number to
            // one core.
            let outcome = unsafe { run_on_core(chip, scratch, index, counters, task) };
            if let Err(error) = outcome {
                first_error.report(error);
            }
        };
        if let Some(counter) = chip.counter() {
            counter.parallel_for(cores, || on_core(0));
        } else if MAX_CORES > 1 && cores > 1 {
            self.leader.run_on_all(&on_core);
        } else {
            on_core(0);
        }
        Ok(first_error.into_result()?)
    }
}

/// What each core has measured. During a task only that core writes its entries.
struct Counters {
    high_water: [AtomicU32; MAX_CORES],
    /// What each core has given to shared scratch, which counts as used.
    shared_bytes: usize,
    waits: [Waits<AtomicUsize>; TIMED_CORES],
}

/// # Safety
/// Nothing else runs as core number `index`.
unsafe fn run_on_core(
    chip: &Chip<'_>,
    scratch: Span<'_>,
    index: usize,
    counters: &Counters,
    task: impl FnOnce(&mut Core<'_>) -> Result<(), TaskError>,
) -> Result<(), TaskError> {
    let used = Cell::new(0);
    let waits = Waits::default();
    // SAFETY: the plan keeps scratch apart from all else, and the caller vouches for this row.
    let memory = unsafe { scratch.row(index).assume_exclusive() }.into_slice();
    let timed = chip.timed_since.zip(chip.stopwatches.get(index));
    let start = timed.map_or(0, |_| chip.board.ticks());
    let outcome = task(&mut Core::new(chip, index, Stack::new(memory, &used), &waits));
    if let Some((origin, watches)) = timed {
        watches.tasks.add(Lap::default().and(start, chip.board.ticks()), origin);
        watches.waits.dma.add(waits.dma.get(), origin);
        watches.waits.engine.add(waits.engine.get(), origin);
    }
    // Neighbours share a cache line, so only a change is written.
    let used = (used.get() + counters.shared_bytes) as u32;
    if used > counters.high_water[index].load(Relaxed) {
        counters.high_water[index].store(used, Relaxed);
    }
    let Some(totals) = counters.waits.get(index) else { return outcome };
    for (total, lap) in [(&totals.dma, waits.dma), (&totals.engine, waits.engine)] {
        if lap.get().ticks > 0 {
            total.store(total.load(Relaxed).saturating_add(lap.get().ticks as usize), Relaxed);
        }
    }
    outcome
}
