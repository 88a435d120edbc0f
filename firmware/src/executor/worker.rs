//! One core's loads and stores. On a direct board it uses an operand in place; on a staged one, DMA
//! moves whatever lies in HBM through its scratch. Operations are written once, for both.

use core::cell::Cell;
use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU32, Ordering};

use bytemuck::Pod;
use forebay_shared::device::{Control, HardwareFault};
use forebay_shared::program::Bank;

use super::dma::{Direction, Dma, InFlight};
use super::fault::TaskError;
use super::stopwatch::{CoreStopwatches, Lap, TIMED_CORES, Waits};
use super::tiles::Tiles;
use crate::board::Board;
use crate::kernels::{Kernels, Strided};
use crate::memory::{Area, AreaMut, DmaTransfer, Rect};
use crate::sram::Stack;
use crate::work_counter::{Work, WorkCounter};

/// What the cores have in common.
pub(super) struct Chip<'a> {
    pub board: &'a dyn Board,
    pub kernels: Kernels,
    pub staged: bool,
    pub cores: usize,
    /// When the operation started, in a traced step. Only then do the stopwatches run.
    pub timed_since: Option<u64>,
    pub stopwatches: [CoreStopwatches; TIMED_CORES],
    pub control: &'a Control,
    heartbeat: Heartbeat,
    counter: Option<&'a WorkCounter>,
}

/// The first core's private heartbeat count, on a cache line that the others do not read.
#[repr(align(64))]
struct Heartbeat(AtomicU32);

impl<'a> Chip<'a> {
    pub fn new(board: &'a dyn Board) -> Self {
        let info = board.info();
        let control = board.memory().control();
        let heartbeat = Heartbeat(AtomicU32::new(0));
        Self {
            board,
            kernels: info.kernels,
            staged: info.staged,
            cores: 1,
            timed_since: None,
            stopwatches: core::array::from_fn(|_| CoreStopwatches::default()),
            control,
            heartbeat,
            counter: board.work_counter(),
        }
    }

    /// Always `None` on bare metal, so that an image has none of the counting.
    #[inline(always)]
    pub fn counter(&self) -> Option<&'a WorkCounter> {
        self.counter.filter(|_| !cfg!(target_os = "none"))
    }

    /// Whether a core may touch the area itself.
    pub fn reaches<A>(&self, area: &Rect<A>) -> bool {
        !self.staged || area.bank() == Bank::SRAM
    }

    fn beat(&self) {
        let count = self.heartbeat.0.load(Ordering::Relaxed).wrapping_add(1);
        self.heartbeat.0.store(count, Ordering::Relaxed);
        self.control.beat(count);
    }
}

pub(super) struct Core<'a> {
    pub chip: &'a Chip<'a>,
    pub kernels: Kernels,
    pub stack: Stack<'a>,
    pub index: usize,
    waits: &'a Waits<Cell<Lap>>,
}

impl<'a> Core<'a> {
    pub fn new(
        chip: &'a Chip<'a>,
        index: usize,
        stack: Stack<'a>,
        waits: &'a Waits<Cell<Lap>>,
    ) -> Self {
        Self { chip, kernels: chip.kernels, stack, index, waits }
    }

    /// A scope whose scratch is freed together. Each pass of a tile's inner loop opens one, so this is
    /// where a slow core shows that it is alive.
    pub fn frame(&mut self) -> Core<'_> {
        if cfg!(target_os = "none") && self.index == 0 {
            self.chip.beat();
        }
        Core::new(self.chip, self.index, self.stack.frame(), self.waits)
    }

    /// Between tiles the first core beats the heartbeat and serves the bounce buffer.
    pub fn between_tiles(&self) {
        if self.index == 0 {
            self.chip.beat();
            super::bounce::serve(self.chip.board, &self.chip.control.bounce);
        }
    }

    /// The next tile.
    pub fn claim(&self, tiles: &Tiles) -> Option<Range<usize>> {
        self.between_tiles();
        tiles.claim(self.index, self.chip.cores)
    }

    /// The next tile of a parallel-for. A counter says whose turn it is.
    pub fn claim_shared(&self, tiles: &Tiles) -> Option<Range<usize>> {
        let Some(counter) = self.chip.counter() else { return self.claim(tiles) };
        self.between_tiles();
        tiles.claim(counter.next_core(), self.chip.cores)
    }

    /// Tells the counter, if there is one. Loads, stores and updates count themselves.
    #[inline(always)]
    pub fn count(&self, work: Work) {
        if let Some(counter) = self.chip.counter() {
            counter.add(work);
        }
    }

    /// The area's rows without gaps, in place if they can be.
    pub fn read<'r, T: Pod>(&mut self, area: Area<'r>) -> Result<&'r [T], TaskError>
    where
        'a: 'r,
    {
        if self.chip.reaches(&area) && area.is_dense() {
            // Bytes are a GEMM's operands, which count as its multiply-adds.
            if size_of::<T>() > 1 {
                self.count(Work::Moved(area.dense_bytes() / 4));
            }
            return Ok(bytemuck::cast_slice(area.as_slice()));
        }
        self.load(area).map(|copy| &*copy)
    }

    /// The area's rows, with or without gaps, in place if they can be.
    pub fn read_strided<'r>(&mut self, area: Area<'r>) -> Result<Strided<'r, u8>, TaskError>
    where
        'a: 'r,
    {
        if self.chip.reaches(&area) {
            return Ok(area.as_strided());
        }
        Ok(Strided::new(self.load(area)?, area.row_bytes(), area.row_count(), area.row_bytes()))
    }

    /// A copy of the area's rows in scratch, without gaps.
    pub fn load<T: Pod>(&mut self, area: Area<'_>) -> Result<&'a mut [T], TaskError> {
        let copy = self.stack.alloc(area.dense_bytes() / size_of::<T>())?;
        self.count(Work::Moved(area.dense_bytes() / 4));
        self.copy(
            self.chip.reaches(&area),
            DmaTransfer::gather(area, bytemuck::cast_slice_mut(copy)),
            Direction::FromBank,
        )?;
        Ok(copy)
    }

    /// Writes rows without gaps to the area.
    pub fn store<T: Pod>(&self, area: AreaMut<'_>, values: &[T]) -> Result<(), TaskError> {
        self.count(Work::Moved(area.dense_bytes() / 4));
        self.copy(
            self.chip.reaches(&area),
            DmaTransfer::scatter(bytemuck::cast_slice(values), area),
            Direction::ToBank,
        )
    }

    /// Changes the area's rows, in place if they can be.
    pub fn update<T: Pod>(
        &mut self,
        area: AreaMut<'_>,
        change: impl FnOnce(&mut [T]),
    ) -> Result<(), TaskError> {
        self.update_with(area, |core, values| {
            core.count(Work::Transformed(size_of_val(values) / 4));
            change(values);
            Ok(())
        })
    }

    /// As [`update`](Self::update), for a change that needs the core.
    pub fn update_with<T: Pod>(
        &mut self,
        area: AreaMut<'_>,
        change: impl FnOnce(&mut Core<'_>, &mut [T]) -> Result<(), TaskError>,
    ) -> Result<(), TaskError> {
        let mut frame = self.frame();
        if frame.chip.reaches(&area) && area.is_dense() {
            return change(&mut frame, bytemuck::cast_slice_mut(area.into_slice()));
        }
        let copy = frame.load(area.shared())?;
        change(&mut frame, copy)?;
        frame.store(area, copy)
    }

    /// Starts DMA that fills `block` with these areas, one after the other, while the core works.
    pub fn prefetch<'p>(
        &self,
        areas: [Area<'p>; 2],
        block: &'a mut [u8],
    ) -> Result<Prefetch<'a, 'p>, TaskError>
    where
        'a: 'p,
    {
        let mut block = NonNull::from(block);
        // SAFETY: the block was borrowed exclusively, and is next used once the engine has finished.
        let mut free = unsafe { block.as_mut() };
        let mut transfers = [None, None];
        for (area, transfer) in areas.into_iter().zip(&mut transfers) {
            if let Some(to) = free.split_off_mut(..area.dense_bytes()).filter(|to| !to.is_empty()) {
                *transfer = Some(self.start_fetch(area, to)?);
            }
        }
        Ok(Prefetch { transfers, block, borrowed: PhantomData })
    }

    /// Starts DMA that gathers the area's rows into `to`.
    pub fn start_fetch<'t>(
        &self,
        area: Area<'t>,
        to: &'t mut [u8],
    ) -> Result<InFlight<'t>, TaskError>
    where
        'a: 't,
    {
        let transfer = DmaTransfer::gather(area, to);
        self.in_dma(|| self.dma().start(transfer, Direction::FromBank))
    }

    /// Starts DMA that scatters `values` over the area's rows.
    pub fn start_store<'t>(
        &self,
        values: &'t [f32],
        area: AreaMut<'t>,
    ) -> Result<InFlight<'t>, TaskError>
    where
        'a: 't,
    {
        let transfer = DmaTransfer::scatter(bytemuck::cast_slice(values), area);
        self.in_dma(|| self.dma().start(transfer, Direction::ToBank))
    }

    /// Waits for transfers of [`start_fetch`](Self::start_fetch) or [`start_store`](Self::start_store).
    pub fn finish_transfers(
        &self,
        transfers: &mut [Option<InFlight<'_>>],
    ) -> Result<(), TaskError> {
        let mut transfers = transfers.iter_mut().filter_map(Option::take);
        transfers.try_for_each(|transfer| self.in_dma(|| transfer.wait()))
    }

    /// Counts the time that `work` takes as a wait for the matrix engine.
    pub fn in_engine<T>(
        &self,
        work: impl FnOnce() -> Result<T, HardwareFault>,
    ) -> Result<T, TaskError> {
        self.timed(&self.waits.engine, work).map_err(TaskError::Engine)
    }

    /// The same for the DMA engine.
    pub fn in_dma<T>(
        &self,
        work: impl FnOnce() -> Result<T, HardwareFault>,
    ) -> Result<T, TaskError> {
        self.timed(&self.waits.dma, work).map_err(TaskError::Dma)
    }

    fn timed<T>(&self, total: &Cell<Lap>, work: impl FnOnce() -> T) -> T {
        let start = self.chip.board.ticks();
        let outcome = work();
        total.set(total.get().and(start, self.chip.board.ticks()));
        outcome
    }

    fn dma(&self) -> Dma<'a> {
        Dma { board: self.chip.board, control: self.chip.control, core: self.index }
    }

    fn copy(
        &self,
        is_in_reach: bool,
        transfer: DmaTransfer<'_>,
        direction: Direction,
    ) -> Result<(), TaskError> {
        if is_in_reach {
            transfer.copy_now();
            return Ok(());
        }
        self.in_dma(|| self.dma().run(transfer, direction))
    }
}

/// A block of scratch that the DMA engine is filling from areas that live for `'p`.
pub(super) struct Prefetch<'a, 'p> {
    transfers: [Option<InFlight<'p>>; 2],
    /// Not a reference, which would promise that nothing else writes it.
    block: NonNull<[u8]>,
    borrowed: PhantomData<&'a mut [u8]>,
}

impl<'a> Prefetch<'a, '_> {
    pub fn wait(mut self, core: &Core<'_>) -> Result<&'a mut [u8], TaskError> {
        core.finish_transfers(&mut self.transfers)?;
        // SAFETY: the block was borrowed exclusively for `'a`, and the engine has finished with it.
        Ok(unsafe { self.block.as_mut() })
    }
}
