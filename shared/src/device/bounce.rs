//! Bounce-buffer transfers, for HBM that lies beyond the BAR which the host can map.
//!
//! The host puts bytes in the bounce buffer, a spare part of the tables, and posts a descriptor. The
//! device's DMA engine copies them on, or the other way round. One transfer is in flight at a time.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::{Pod, Zeroable};

use super::ring::Line;
use super::words::{Words, copy_in};

/// Set in the number of a transfer that lay outside the device's memory.
const REFUSED: u32 = 1 << 31;

/// One transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BounceDescriptor {
    /// Bytes from the start of HBM.
    pub hbm_offset: u64,
    /// Bytes from the start of the tables.
    pub table_offset: u64,
    /// How many to copy.
    pub bytes: u32,
    /// 1 to copy into HBM, 0 to copy out of it.
    pub is_inbound: u32,
}

/// The shared words through which the host posts transfers, and the device completes them.
#[derive(Debug)]
#[repr(C)]
pub struct BounceChannel {
    posted: AtomicU32,
    descriptor: [AtomicU32; size_of::<BounceDescriptor>() / 4],
    finished: Line,
}

impl BounceChannel {
    pub(super) fn clear(&self) {
        self.posted.store(0, Relaxed);
        self.finished.0.store(0, Relaxed);
    }

    /// Host: posts a transfer, and returns its number.
    pub fn post(&self, descriptor: &BounceDescriptor) -> u32 {
        let number = self.posted.load(Relaxed).wrapping_add(1) & !REFUSED;
        copy_in(&self.descriptor, descriptor);
        self.posted.store(number, Release);
        number
    }

    /// Host: once the transfer has ended, whether it succeeded.
    pub fn outcome(&self, number: u32) -> Option<bool> {
        let finished = self.finished.0.load(Acquire);
        (finished & !REFUSED == number).then_some(finished == number)
    }

    /// Device: has `run` do a waiting transfer. Returns whether there was one.
    #[inline]
    pub fn serve(&self, run: impl FnOnce(BounceDescriptor) -> bool) -> bool {
        let number = self.posted.load(Acquire) & !REFUSED;
        let is_waiting = self.finished.0.load(Relaxed) & !REFUSED != number;
        if is_waiting {
            let succeeded = self.descriptor.record(0).is_some_and(run);
            self.finished.0.store(if succeeded { number } else { number | REFUSED }, Release);
        }
        is_waiting
    }
}
