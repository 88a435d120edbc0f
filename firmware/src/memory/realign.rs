//! Unaligned transfers on a DMA engine that needs aligned addresses: they go piece by piece through
//! an aligned block, where a core shifts them.

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ptr;

use forebay_shared::device::HardwareFault;

use super::DmaTransfer;
use crate::atomics::Lock;
use crate::sram::ALIGN;

const BLOCK_BYTES: usize = 2048;

/// Runs an aligned transfer to its end.
type Run<'r> = dyn Fn(DmaTransfer<'_>) -> Result<(), HardwareFault> + 'r;

/// The alignment that a DMA engine needs, and a block for the transfers that lack it. A port keeps
/// it in memory that both its cores and its DMA engine reach.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct DmaAlignment {
    block: UnsafeCell<[u8; BLOCK_BYTES]>,
    bytes: usize,
    lock: Lock,
}

// SAFETY: `block` is used only under `lock`.
unsafe impl Sync for DmaAlignment {}

impl DmaAlignment {
    /// Every row that the engine gets starts, at both ends, on a multiple of `bytes`. It may have any
    /// length. This panics unless `bytes` is a power of two, up to 64.
    pub const fn new(bytes: usize) -> Self {
        assert!(bytes.is_power_of_two() && bytes <= ALIGN);
        Self { block: UnsafeCell::new([0; BLOCK_BYTES]), bytes, lock: Lock::new() }
    }

    /// Whether the engine can take a transfer as it is. One that ends within an aligned word of
    /// a bank must take the lock, since [`realign`](Self::realign) rewrites the start of such words.
    pub(crate) fn allows(&self, transfer: &DmaTransfer<'_>, writes_bank: bool) -> bool {
        let DmaTransfer { from, to, rows, row_bytes, .. } = *transfer;
        let strides = if rows > 1 { from.1 | to.1 } else { 0 };
        let length = if writes_bank { row_bytes } else { 0 };
        (from.0.addr() | to.0.addr() | strides | length).is_multiple_of(self.bytes)
    }

    /// Does a transfer as aligned ones. The cores reach its source if it `writes_bank`, and
    /// otherwise its destination. Banks are aligned, so no piece starts before its bank.
    pub(crate) fn realign(
        &self,
        transfer: DmaTransfer<'_>,
        writes_bank: bool,
        run: &Run<'_>,
    ) -> Result<(), HardwareFault> {
        let DmaTransfer { from, to, rows, row_bytes, .. } = transfer;
        let piece = BLOCK_BYTES - ALIGN;
        for row in 0..rows {
            for first in (0..row_bytes).step_by(piece) {
                let from = from.0.wrapping_add(row * from.1 + first);
                let to = to.0.wrapping_add(row * to.1 + first);
                let bytes = piece.min(row_bytes - first);
                while !self.lock.try_lock() {
                    core::hint::spin_loop();
                }
                // SAFETY: this core holds the lock, and the piece is part of the transfer.
                let outcome = unsafe { self.shift(from, to, bytes, writes_bank, run) };
                self.lock.unlock();
                outcome?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The caller holds the lock, may copy `bytes` between the two, and leaves room in the block for
    /// what precedes them in their first aligned word.
    unsafe fn shift(
        &self,
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        writes_bank: bool,
        run: &Run<'_>,
    ) -> Result<(), HardwareFault> {
        let block = self.block.get().cast::<u8>();
        let copy = |from: *const u8, to: *mut u8, row_bytes: usize| {
            let from = (from, row_bytes);
            let to = (to, row_bytes);
            run(DmaTransfer { from, to, rows: 1, row_bytes, borrowed: PhantomData })
        };
        if writes_bank {
            let head = to.addr() % self.bytes;
            let word = to.wrapping_sub(head);
            if head > 0 {
                copy(word, block, head)?;
            }
            // SAFETY: the caller vouches for the source and the room.
            unsafe { ptr::copy_nonoverlapping(from, block.add(head), bytes) };
            copy(block, word, head + bytes)
        } else {
            let head = from.addr() % self.bytes;
            copy(from.wrapping_sub(head), block, head + bytes)?;
            // SAFETY: the caller vouches for the destination and the room.
            unsafe { ptr::copy_nonoverlapping(block.add(head), to, bytes) };
            Ok(())
        }
    }
}
