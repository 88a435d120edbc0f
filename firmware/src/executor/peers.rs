//! This chip's side of the exchange area: the double buffers and the barrier behind all-gather and
//! all-reduce.

use core::sync::atomic::AtomicU32;

use forebay_shared::device::{Event, ExchangeArea, ExchangeStatus, Failure};
use forebay_shared::plan::ChipPlan;
use forebay_shared::verify::Verified;

use super::mailbox::Mailbox;
use crate::board::Board;
use crate::memory::{Area, AreaMut, Memory, Span};

/// Chips with equal shards arrive within this of each other. A longer wait is for a disk, and
/// sleeping then costs little beside it.
const AWAKE_MICROS: u64 = 1000;

pub(super) struct Peers<'a> {
    exchange: ExchangeArea,
    memory: Memory<'a>,
    /// The last round that this chip has posted.
    round: u32,
}

impl<'a> Peers<'a> {
    pub fn new(memory: Memory<'a>, plan: &Verified<ChipPlan>) -> Self {
        Self { exchange: plan.exchange, memory, round: 0 }
    }

    pub fn exchange(&self) -> ExchangeArea {
        self.exchange
    }

    /// Where this chip puts `rows` of `width` for the next round.
    pub fn outgoing(&mut self, rows: usize, width: usize) -> Result<AreaMut<'_>, Failure> {
        let span = self.buffer(self.exchange.chip, self.round.wrapping_add(1), rows, width)?;
        // SAFETY: the others had read this buffer before they posted the last round, and read it
        // again only after `barrier`, which this borrow rules out.
        Ok(unsafe { span.assume_exclusive() })
    }

    /// What a chip has posted for the round that has just completed.
    pub fn incoming(&self, chip: u32, rows: usize, width: usize) -> Result<Area<'_>, Failure> {
        let span = self.buffer(chip, self.round, rows, width)?;
        // SAFETY: its chip writes it again only after this one's next `barrier`, which this borrow
        // rules out.
        Ok(unsafe { span.assume_shared() })
    }

    /// Posts the next round, and returns once every chip has.
    pub fn barrier(
        &mut self,
        board: &dyn Board,
        mailbox: &mut Mailbox<'_>,
        words: usize,
    ) -> Result<(), Failure> {
        let exchange = self.exchange;
        let round = self.round.wrapping_add(1);
        let tables: &[AtomicU32] = self.memory.tables();
        let own = exchange.status(tables, exchange.chip).ok_or(Failure::BadStep)?;
        let others = (0..exchange.chips).filter(|&chip| chip != exchange.chip);
        let others = others.filter_map(|chip| exchange.status(tables, chip));

        self.round = round;
        own.post(round, words as u32);
        if others.clone().any(ExchangeStatus::wants_ring) {
            mailbox.send(&Event::Posted)?;
        }
        let have_come = || others.clone().all(|other| other.has_reached(round));
        let since = board.ticks();
        let awake = board.info().ticks_per_second * AWAKE_MICROS / 1_000_000;
        while board.ticks() - since < awake {
            for _ in 0..64 {
                if have_come() {
                    return Ok(());
                }
                core::hint::spin_loop();
            }
            board.relax();
        }
        own.want_ring(true);
        let outcome = mailbox.wait_for(|_| Ok(have_come().then_some(())));
        own.want_ring(false);
        outcome
    }

    fn buffer(
        &self,
        chip: u32,
        round: u32,
        rows: usize,
        width: usize,
    ) -> Result<Span<'a>, Failure> {
        let buffer = self.memory.table_span(self.exchange.buffer(chip, round));
        let buffer =
            buffer.filter(|buffer| chip < self.exchange.chips && rows * width <= buffer.width());
        Ok(buffer.ok_or(Failure::BadStep)?.columns(0..rows * width).in_rows_of(4 * width))
    }
}
