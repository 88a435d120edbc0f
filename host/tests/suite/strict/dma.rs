//! A DMA engine that is as late as its contract allows.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::task::Poll;

use forebay_firmware::matrix_engine::HardwareFault;
use forebay_firmware::{DmaTicket, DmaTransfer};

use super::queue::{POISON, Queue};

const MAX_OUTSTANDING: usize = 4;

pub struct StrictDma {
    pub queue: Queue<DmaTransfer<'static>>,
    /// Transfers of the bounce buffer, in the tables.
    pub bounced: AtomicU32,
    /// The most that one core has had in flight.
    pub deepest: AtomicUsize,
    alignment: usize,
    tables: Range<usize>,
    hbm: Range<usize>,
}

impl StrictDma {
    pub fn new(alignment: usize, tables: Range<usize>, hbm: Range<usize>) -> Self {
        let queue = Queue::default();
        Self { queue, bounced: 0.into(), deepest: 0.into(), alignment, tables, hbm }
    }

    pub fn start(&self, core: usize, transfer: DmaTransfer<'_>) -> DmaTicket {
        let (from, from_stride) = transfer.source();
        let (to, to_stride) = transfer.destination();
        let (rows, row_bytes) = transfer.shape();
        // An unaligned write starts with a neighbour's bytes, which that may be reading.
        let spared = if self.hbm.contains(&to.addr()) { self.alignment - 1 } else { 0 };
        for row in 0..rows {
            let from = from.wrapping_add(row * from_stride);
            let to = to.wrapping_add(row * to_stride);
            assert!((from.addr() | to.addr()) % self.alignment == 0, "unaligned: {transfer:?}");
            // SAFETY: the destination is the engine's from now on.
            unsafe {
                to.wrapping_add(spared).write_bytes(POISON, row_bytes.saturating_sub(spared))
            };
        }
        let is_bounced = self.tables.contains(&from.addr()) || self.tables.contains(&to.addr());
        self.bounced.fetch_add(is_bounced.into(), Relaxed);
        // SAFETY: the firmware keeps both ends until it has seen the transfer end, or aborted it.
        let transfer =
            unsafe { std::mem::transmute::<DmaTransfer<'_>, DmaTransfer<'static>>(transfer) };
        let (ticket, depth) = self.queue.start(core, transfer);
        assert!(depth <= MAX_OUTSTANDING, "core {core} has {depth} transfers outstanding");
        self.deepest.fetch_max(depth, Relaxed);
        DmaTicket(ticket)
    }

    pub fn poll(&self, core: usize, ticket: DmaTicket) -> Poll<Result<(), HardwareFault>> {
        self.queue.poll(core, ticket.0, DmaTransfer::copy_now)
    }
}
