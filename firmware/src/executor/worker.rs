//! One core's way to an operand. On a direct board it uses the operand where it lies; on a staged
//! one, whatever lies in HBM passes through its scratch. Operations are written once, for both.

use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering};

use bytemuck::Pod;
use forebay_shared::device::Control;
use forebay_shared::program::Bank;

use super::tiles::Tiles;
use crate::board::{Board, DmaTicket};
use crate::kernels::Kernels;
use crate::memory::{Area, DmaTransfer};
use crate::sram::{OutOfSram, Stack};

/// What the cores have in common.
pub(super) struct Chip<'a> {
    pub board: &'a dyn Board,
    pub kernels: Kernels,
    pub staged: bool,
    pub cores: usize,
    control: &'a Control,
    beats: Beats,
}

/// The first core's private count, on a cache line that the others do not read.
#[repr(align(64))]
struct Beats(AtomicU32);

impl<'a> Chip<'a> {
    pub fn new(board: &'a dyn Board) -> Self {
        let (info, control) = (board.info(), board.memory().control());
        let beats = Beats(AtomicU32::new(0));
        Self { board, kernels: info.kernels, staged: info.staged, cores: 1, control, beats }
    }

    /// Whether a core may touch the area itself.
    pub fn reaches(&self, area: Area<'_>) -> bool {
        !self.staged || area.bank() == Bank::SRAM
    }

    fn beat(&self) {
        let count = self.beats.0.load(Ordering::Relaxed).wrapping_add(1);
        self.beats.0.store(count, Ordering::Relaxed);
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

    pub fn claim(&self, tiles: &Tiles) -> Option<Range<usize>> {
        if self.index == 0 {
            self.chip.beat();
        }
        tiles.claim(self.index, self.chip.cores)
    }

    /// Runs `each` for every item that this core gets, in a frame of its own.
    pub fn for_each(
        &mut self,
        tiles: &Tiles,
        mut each: impl FnMut(&mut Core<'_>, usize) -> Result<(), OutOfSram>,
    ) -> Result<(), OutOfSram> {
        while let Some(mut tile) = self.claim(tiles) {
            tile.try_for_each(|item| each(&mut self.frame(), item))?;
        }
        Ok(())
    }

    /// The area's rows without gaps, in place if they can be.
    pub fn read<'r, T: Pod>(&mut self, area: Area<'r>) -> Result<&'r [T], OutOfSram>
    where
        'a: 'r,
    {
        if self.chip.reaches(area) && area.is_dense() {
            return Ok(bytemuck::cast_slice(area.borrow()));
        }
        self.load(area).map(|copy| &*copy)
    }

    /// The area's rows and the bytes from one to the next, in place if they can be.
    pub fn read_strided<'r>(&mut self, area: Area<'r>) -> Result<(&'r [u8], usize), OutOfSram>
    where
        'a: 'r,
    {
        if self.chip.reaches(area) {
            return Ok((area.borrow(), area.stride()));
        }
        Ok((self.load(area)?, area.row_bytes()))
    }

    /// A copy of the area's rows in scratch, without gaps.
    pub fn load<T: Pod>(&mut self, area: Area<'_>) -> Result<&'a mut [T], OutOfSram> {
        let copy = self.stack.alloc(area.dense_bytes() / size_of::<T>())?;
        self.copy(area, area.transfer_to(bytemuck::cast_slice_mut(copy)));
        Ok(copy)
    }

    /// Writes rows without gaps to the area.
    pub fn store<T: Pod>(&self, area: Area<'_>, values: &[T]) {
        self.copy(area, area.transfer_from(bytemuck::cast_slice(values)));
    }

    /// Changes the area's rows, in place if they can be.
    pub fn update<T: Pod>(
        &mut self,
        area: Area<'_>,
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
        area: Area<'_>,
        change: impl FnOnce(&mut Core<'_>, &mut [T]) -> Result<(), OutOfSram>,
    ) -> Result<(), OutOfSram> {
        let mut frame = self.frame();
        if frame.chip.reaches(area) && area.is_dense() {
            return area.edit(|bytes| change(&mut frame, bytemuck::cast_slice_mut(bytes)));
        }
        let copy = frame.load(area)?;
        change(&mut frame, copy)?;
        frame.store(area, copy);
        Ok(())
    }

    /// Has the copy engine fill `block` with these areas, one after the other, while the core works.
    pub fn prefetch(&self, areas: [Area<'_>; 2], block: &'a mut [u8]) -> Prefetch<'a> {
        let mut free = &mut *block;
        let tickets = areas.map(|area| {
            let to = free.split_off_mut(..area.dense_bytes()).filter(|to| !to.is_empty())?;
            Some(self.chip.board.start_dma(self.index, area.transfer_to(to)))
        });
        Prefetch { board: self.chip.board, core: self.index, tickets, block }
    }

    fn copy(&self, area: Area<'_>, transfer: DmaTransfer<'_>) {
        if self.chip.reaches(area) {
            transfer.copy_now();
        } else {
            let ticket = self.chip.board.start_dma(self.index, transfer);
            self.chip.board.wait_dma(self.index, ticket);
        }
    }
}

/// A block that the copy engine is filling. It is not freed before the engine has finished.
pub(super) struct Prefetch<'a> {
    board: &'a dyn Board,
    core: usize,
    tickets: [Option<DmaTicket>; 2],
    block: &'a mut [u8],
}

impl<'a> Prefetch<'a> {
    pub fn wait(mut self) -> &'a mut [u8] {
        core::mem::take(&mut self.block)
    }
}

impl Drop for Prefetch<'_> {
    fn drop(&mut self) {
        for ticket in self.tickets.into_iter().flatten() {
            self.board.wait_dma(self.core, ticket);
        }
    }
}
