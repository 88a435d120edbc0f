//! This chip's side of the exchange window: posts a round, and waits for the other chips.

use core::cell::Cell;
use core::sync::atomic::AtomicU32;

use forebay_shared::device::{Event, ExchangeArea, ExchangeStatus, Failure};

use super::mailbox::Mailbox;
use crate::board::Board;
use crate::memory::{Area, Memory};

/// Chips with equal shares arrive within this of each other. A longer wait is for a disk, and
/// sleeping then costs little beside it.
const AWAKE_MICROS: u64 = 1000;

pub(super) struct Peers<'a> {
    pub exchange: ExchangeArea,
    memory: Memory<'a>,
    /// The last round that this chip has posted.
    round: Cell<u32>,
}

impl<'a> Peers<'a> {
    pub fn new(memory: Memory<'a>, exchange: ExchangeArea) -> Self {
        Self { exchange, memory, round: Cell::new(0) }
    }

    /// Where this chip puts `rows` of `width` for the next round.
    pub fn outgoing(&self, rows: usize, width: usize) -> Result<Area<'a>, Failure> {
        self.buffer(self.exchange.chip, self.round.get().wrapping_add(1), rows, width)
    }

    /// What a chip has brought to the round that has just met.
    pub fn incoming(&self, chip: u32, rows: usize, width: usize) -> Result<Area<'a>, Failure> {
        self.buffer(chip, self.round.get(), rows, width)
    }

    /// Posts the next round, and returns once every chip has.
    pub fn barrier(
        &self,
        board: &dyn Board,
        mailbox: &mut Mailbox<'_>,
        words: usize,
    ) -> Result<(), Failure> {
        let (exchange, round) = (self.exchange, self.round.get().wrapping_add(1));
        let tables: &[AtomicU32] = self.memory.tables();
        let own = exchange.status(tables, exchange.chip).ok_or(Failure::BadStep)?;
        let others = (0..exchange.chips).filter(|&chip| chip != exchange.chip);
        let others = others.filter_map(|chip| exchange.status(tables, chip));

        self.round.set(round);
        own.post(round, words as u32);
        if others.clone().any(ExchangeStatus::wants_ring) {
            mailbox.send(&Event::Posted)?;
        }
        let have_come = || others.clone().all(|other| other.has_reached(round));
        let (since, awake) =
            (board.ticks(), board.info().ticks_per_second * AWAKE_MICROS / 1_000_000);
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
    ) -> Result<Area<'a>, Failure> {
        let buffer = self.memory.table_area(self.exchange.buffer(chip, round));
        let buffer =
            buffer.filter(|buffer| chip < self.exchange.chips && rows * width <= buffer.width());
        Ok(buffer.ok_or(Failure::BadStep)?.columns(0..rows * width).in_rows_of(4 * width))
    }
}
