//! The cores that a plan uses, each with its own scratch.

use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use forebay_shared::device::Failure;
use forebay_shared::plan::ChipPlan;
use forebay_shared::program::Bank;

use super::tiles::Tiles;
use super::worker::{Chip, Core};
use crate::board::Board;
use crate::kernels::Kernels;
use crate::memory::Area;
use crate::sram::{OutOfSram, Stack};
use crate::worker_pool::{Leader, MAX_CORES, WorkerPool};

/// What each core does with its share of some tiles.
pub(super) type TileTask<'j> = dyn Fn(&mut Core<'_>, &Tiles) -> Result<(), OutOfSram> + Sync + 'j;

pub(super) struct Workers<'a> {
    leader: Leader<'a>,
    chip: Chip<'a>,
    /// One row for each core.
    scratch: Option<Area<'a>>,
    high_water: [AtomicU32; MAX_CORES],
}

impl<'a> Workers<'a> {
    pub fn new(board: &'a dyn Board, pool: &'a WorkerPool) -> Self {
        let high_water = [const { AtomicU32::new(0) }; MAX_CORES];
        Self { leader: pool.lead(board), chip: Chip::new(board), scratch: None, high_water }
    }

    /// Takes the number of cores and their scratch from a plan.
    pub fn assign(&mut self, plan: &ChipPlan) -> Result<(), Failure> {
        let (board, cores) = (self.chip.board, plan.cores as usize);
        let bytes = u64::from(plan.cores) * u64::from(plan.scratch_bytes);
        let scratch = board.memory().area(Bank::SRAM, 0..bytes);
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

    /// For the jobs that follow.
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

    /// Runs `job` on the first core.
    pub fn run_serial(
        &mut self,
        task: impl FnOnce(&mut Core<'_>) -> Result<(), OutOfSram>,
    ) -> Result<(), Failure> {
        let (scratch, used) = (self.scratch.ok_or(Failure::BadStep)?, Cell::new(0));
        let outcome = scratch
            .row(0)
            .edit(|memory| task(&mut Core::new(&self.chip, 0, Stack::new(memory, &used))));
        let high_water = self.high_water[0].get_mut();
        *high_water = (*high_water).max(used.get() as u32);
        Ok(outcome?)
    }

    /// Runs `job` until `tiles` are used up, on every core that it is worth waking for them.
    pub fn parallel_for(&mut self, tiles: Tiles, task: &TileTask<'_>) -> Result<(), Failure> {
        let scratch = self.scratch.ok_or(Failure::BadStep)?;
        let (chip, high_water) = (&self.chip, &self.high_water);
        let shortfall = [const { AtomicUsize::new(0) }; 2];
        let on_core = |index: usize| {
            if index >= chip.cores {
                return;
            }
            let used = Cell::new(0);
            let outcome = scratch.row(index).edit(|memory| {
                task(&mut Core::new(chip, index, Stack::new(memory, &used)), &tiles)
            });
            if used.get() as u32 > high_water[index].load(Relaxed) {
                high_water[index].store(used.get() as u32, Relaxed);
            }
            if let Err(OutOfSram { wanted, free }) = outcome {
                shortfall[0].store(wanted.max(1), Relaxed);
                shortfall[1].store(free, Relaxed);
            }
        };
        if chip.cores > 1 && tiles.can_be_shared() {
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
