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

use super::tiles::Tiles;
use super::worker::{Chip, Core};
use crate::board::Board;
use crate::kernels::Kernels;
use crate::memory::Span;
use crate::memory::split::Split;
use crate::sram::{OutOfSram, Stack};
use crate::worker_pool::{Leader, MAX_CORES, WorkerPool};

/// The tiles of a loop, together with its outputs.
pub(super) struct Tiled<P> {
    /// Claimed from here alone, so no item comes twice.
    tiles: Tiles,
    outputs: P,
}

impl<P: Split> Tiled<P> {
    /// The first item of `tiles` gets the first part of `outputs`.
    pub fn new(tiles: Tiles, outputs: P) -> Self {
        Self { tiles, outputs }
    }

    /// The next tile for this core, and its part of the outputs.
    pub fn claim(&self, core: &Core<'_>) -> Option<(Range<usize>, P::Part)> {
        let tile = core.claim(&self.tiles)?;
        let first = self.tiles.first_item();
        // SAFETY: no two claims overlap.
        let part = unsafe { self.outputs.part(tile.start - first..tile.end - first) };
        Some((tile, part))
    }

    /// Runs `each` for every item that this core gets, in a scratch frame of its own.
    pub fn for_each(
        &self,
        core: &mut Core<'_>,
        mut each: impl FnMut(&mut Core<'_>, usize, P::Part) -> Result<(), OutOfSram>,
    ) -> Result<(), OutOfSram> {
        let first = self.tiles.first_item();
        while let Some(tile) = core.claim(&self.tiles) {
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

type CoreTask<'t> = dyn Fn(&mut Core<'_>) -> Result<(), OutOfSram> + Sync + 't;

/// The cores that a plan uses.
pub(super) struct Workers<'a> {
    leader: Leader<'a>,
    chip: Chip<'a>,
    /// One row for each core.
    scratch: Option<Span<'a>>,
    high_water: [AtomicU32; MAX_CORES],
}

impl<'a> Workers<'a> {
    pub fn new(board: &'a dyn Board, pool: &'a WorkerPool) -> Self {
        let high_water = [const { AtomicU32::new(0) }; MAX_CORES];
        Self { leader: pool.lead(board), chip: Chip::new(board), scratch: None, high_water }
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
        self.high_water.fill_with(AtomicU32::default);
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

    /// The sum of each core's high-water mark.
    pub fn peak_scratch_bytes(&self) -> u64 {
        self.high_water.iter().map(|bytes| u64::from(bytes.load(Relaxed))).sum()
    }

    /// Runs `task` on the first core.
    pub fn run_serial(
        &mut self,
        task: impl FnOnce(&mut Core<'_>) -> Result<(), OutOfSram>,
    ) -> Result<(), Failure> {
        let scratch = self.scratch.ok_or(Failure::BadStep)?;
        let used = Cell::new(0);
        // SAFETY: the plan keeps scratch apart from all else, and `&mut self` keeps other tasks out.
        let memory = unsafe { scratch.row(0).assume_exclusive() }.into_slice();
        let outcome = task(&mut Core::new(&self.chip, 0, Stack::new(memory, &used)));
        let high_water = self.high_water[0].get_mut();
        *high_water = (*high_water).max(used.get() as u32);
        Ok(outcome?)
    }

    /// Runs `task` until `tiles` are used up, on every core that it is worth waking for them.
    pub fn parallel_for<P: Split>(
        &mut self,
        tiles: Tiles,
        outputs: P,
        task: impl Fn(&mut Core<'_>, &Tiled<P>) -> Result<(), OutOfSram> + Sync,
    ) -> Result<(), Failure> {
        let can_be_shared = tiles.can_be_shared();
        let tiled = Tiled::new(tiles, outputs);
        self.run(can_be_shared, &|core| task(core, &tiled))
    }

    /// Not generic, so that an image has one copy of it.
    fn run(&mut self, can_be_shared: bool, task: &CoreTask<'_>) -> Result<(), Failure> {
        let scratch = self.scratch.ok_or(Failure::BadStep)?;
        let chip = &self.chip;
        let high_water = &self.high_water;
        let shortfall = [const { AtomicUsize::new(0) }; 2];
        let on_core = |index: usize| {
            if index >= chip.cores {
                return;
            }
            let used = Cell::new(0);
            // SAFETY: as in `run_serial`, and the worker pool gives each number to one core.
            let memory = unsafe { scratch.row(index).assume_exclusive() }.into_slice();
            let outcome = task(&mut Core::new(chip, index, Stack::new(memory, &used)));
            if used.get() as u32 > high_water[index].load(Relaxed) {
                high_water[index].store(used.get() as u32, Relaxed);
            }
            if let Err(OutOfSram { wanted, free }) = outcome {
                shortfall[0].store(wanted.max(1), Relaxed);
                shortfall[1].store(free, Relaxed);
            }
        };
        if chip.cores > 1 && can_be_shared {
            self.leader.run_on_all(&on_core);
        } else {
            on_core(0);
        }
        match shortfall.map(AtomicUsize::into_inner) {
            [0, _] => Ok(()),
            [wanted, free] => Err(OutOfSram { wanted, free }.into()),
        }
    }
}
