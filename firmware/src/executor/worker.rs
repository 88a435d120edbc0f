//! One core's loads and stores. On a direct board it uses an operand in place; on a staged one, DMA
//! moves whatever lies in HBM through its scratch. Operations are written once, for both.

use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU32, Ordering};

use bytemuck::Pod;
use forebay_shared::device::Control;
use forebay_shared::program::Bank;

use super::tiles::Tiles;
use crate::board::{Board, DmaTicket};
use crate::kernels::{Kernels, Strided};
use crate::memory::{Area, AreaMut, DmaTransfer, Rect};
use crate::sram::{OutOfSram, Stack};

/// What the cores have in common.
pub(super) struct Chip<'a> {
    pub board: &'a dyn Board,
    pub kernels: Kernels,
    pub staged: bool,
    pub cores: usize,
    control: &'a Control,
    heartbeat: Heartbeat,
}

/// The first core's private heartbeat count, on a cache line that the others do not read.
#[repr(align(64))]
struct Heartbeat(AtomicU32);

impl<'a> Chip<'a> {
    pub fn new(board: &'a dyn Board) -> Self {
        let info = board.info();
        let control = board.memory().control();
        let heartbeat = Heartbeat(AtomicU32::new(0));
        Self { board, kernels: info.kernels, staged: info.staged, cores: 1, control, heartbeat }
    }

    /// Whether a core may touch the area itself.
    pub fn reaches<A>(&self, area: &Rect<A>) -> bool {
        !self.staged || area.bank() == Bank::SRAM
    }

    fn beat(&self) {
        let count = self.heartbeat.0.load(Ordering::Relaxed).wrapping_add(1);
        self.heartbeat.0.store(count, Ordering::Relaxed);
        self.control.beat(count);
        super::bounce::serve(self.board, &self.control.bounce);
    }
}

pub(super) struct Core<'a> {
    pub chip: &'a Chip<'a>,
    pub kernels: Kernels,
    pub stack: Stack<'a>,
    index: usize,
}

impl<'a> Core<'a> {
    pub fn new(chip: &'a Chip<'a>, index: usize, stack: Stack<'a>) -> Self {
        Self { chip, kernels: chip.kernels, stack, index }
    }

    /// A scope whose scratch is freed together.
    pub fn frame(&mut self) -> Core<'_> {
        Core::new(self.chip, self.index, self.stack.frame())
    }

    /// The next tile. Between tiles the first core also beats the heartbeat and serves the bounce
    /// buffer.
    pub fn claim(&self, tiles: &Tiles) -> Option<Range<usize>> {
        if self.index == 0 {
            self.chip.beat();
        }
        tiles.claim(self.index, self.chip.cores)
    }

    /// The area's rows without gaps, in place if they can be.
    pub fn read<'r, T: Pod>(&mut self, area: Area<'r>) -> Result<&'r [T], OutOfSram>
    where
        'a: 'r,
    {
        if self.chip.reaches(&area) && area.is_dense() {
            return Ok(bytemuck::cast_slice(area.as_slice()));
        }
        self.load(area).map(|copy| &*copy)
    }

    /// The area's rows, with or without gaps, in place if they can be.
    pub fn read_strided<'r>(&mut self, area: Area<'r>) -> Result<Strided<'r, u8>, OutOfSram>
    where
        'a: 'r,
    {
        if self.chip.reaches(&area) {
            return Ok(area.as_strided());
        }
        Ok(Strided::new(self.load(area)?, area.row_bytes(), area.row_count(), area.row_bytes()))
    }

    /// A copy of the area's rows in scratch, without gaps.
    pub fn load<T: Pod>(&mut self, area: Area<'_>) -> Result<&'a mut [T], OutOfSram> {
        let copy = self.stack.alloc(area.dense_bytes() / size_of::<T>())?;
        self.copy(
            self.chip.reaches(&area),
            DmaTransfer::gather(area, bytemuck::cast_slice_mut(copy)),
        );
        Ok(copy)
    }

    /// Writes rows without gaps to the area.
    pub fn store<T: Pod>(&self, area: AreaMut<'_>, values: &[T]) {
        self.copy(
            self.chip.reaches(&area),
            DmaTransfer::scatter(bytemuck::cast_slice(values), area),
        );
    }

    /// Changes the area's rows, in place if they can be.
    pub fn update<T: Pod>(
        &mut self,
        area: AreaMut<'_>,
        change: impl FnOnce(&mut [T]),
    ) -> Result<(), OutOfSram> {
        self.update_with(area, |_, values| {
            change(values);
            Ok(())
        })
    }

    /// As [`update`](Self::update), for a change that needs the core.
    pub fn update_with<T: Pod>(
        &mut self,
        area: AreaMut<'_>,
        change: impl FnOnce(&mut Core<'_>, &mut [T]) -> Result<(), OutOfSram>,
    ) -> Result<(), OutOfSram> {
        let mut frame = self.frame();
        if frame.chip.reaches(&area) && area.is_dense() {
            return change(&mut frame, bytemuck::cast_slice_mut(area.into_slice()));
        }
        let copy = frame.load(area.shared())?;
        change(&mut frame, copy)?;
        frame.store(area, copy);
        Ok(())
    }

    /// Starts DMA that fills `block` with these areas, one after the other, while the core works.
    pub fn prefetch<'p>(&self, areas: [Area<'p>; 2], block: &'a mut [u8]) -> Prefetch<'a, 'p> {
        let mut block = NonNull::from(block);
        // SAFETY: the block was borrowed exclusively, and is next used once the engine has finished.
        let mut free = unsafe { block.as_mut() };
        let tickets = areas.map(|area| {
            let to = free.split_off_mut(..area.dense_bytes()).filter(|to| !to.is_empty())?;
            Some(self.chip.board.start_dma(self.index, DmaTransfer::gather(area, to)))
        });
        Prefetch { board: self.chip.board, core: self.index, tickets, block, borrowed: PhantomData }
    }

    fn copy(&self, is_in_reach: bool, transfer: DmaTransfer<'_>) {
        if is_in_reach {
            transfer.copy_now();
        } else {
            let ticket = self.chip.board.start_dma(self.index, transfer);
            self.chip.board.wait_dma(self.index, ticket);
        }
    }
}

/// A block of scratch that the DMA engine is filling from areas that live for `'p`. Dropping it
/// waits for the engine, so it must not be leaked.
pub(super) struct Prefetch<'a, 'p> {
    board: &'a dyn Board,
    core: usize,
    tickets: [Option<DmaTicket>; 2],
    /// Not a reference, which would promise that nothing else writes it.
    block: NonNull<[u8]>,
    borrowed: PhantomData<(&'a mut [u8], Area<'p>)>,
}

impl<'a> Prefetch<'a, '_> {
    pub fn wait(self) -> &'a mut [u8] {
        let mut block = self.block;
        drop(self);
        // SAFETY: the block was borrowed exclusively for `'a`, and the engine has finished with it.
        unsafe { block.as_mut() }
    }
}

impl Drop for Prefetch<'_, '_> {
    fn drop(&mut self) {
        for ticket in self.tickets.into_iter().flatten() {
            self.board.wait_dma(self.core, ticket);
        }
    }
}
