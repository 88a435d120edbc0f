//! The exchange area, through which chips all-gather and all-reduce under tensor parallelism.
//!
//! ```text
//! | a status line for each chip | two exchange buffers for each chip |
//! ```
//!
//! Collectives go in numbered rounds. A chip fills its buffer for the round's parity, posts the
//! round, waits at a barrier until all have, and reads their buffers. So no chip is ever more than
//! one round ahead of another, and a buffer is never filled while it is read.
//!
//! Boards that can share memory all map one exchange area. Otherwise each has its own, and the host
//! writes the other chips' status lines and buffers there. The firmware cannot tell which.

use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering, fence};

use serde::{Deserialize, Serialize};

use super::Layout;

/// The most chips that share a model.
pub const MAX_CHIPS: usize = 16;

/// A status is one cache line: the round, the words in each buffer, and whether to ring the chip.
const STATUS_WORDS: usize = 16;
const ROUND: usize = 0;
const SIZES: usize = 1;
const WANTS_RING: usize = 3;

/// Where the exchange area lies among a chip's tables. It is empty for a chip that works alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExchangeArea {
    /// This chip's number.
    pub chip: u32,
    /// The number of chips.
    pub chips: u32,
    /// Where it starts.
    pub first_word: u32,
    /// The size of one exchange buffer.
    pub slot_words: u32,
}

impl ExchangeArea {
    /// It is whole pages of this size, so that it can be mapped on its own.
    pub const PAGE_WORDS: u64 = Layout::ALIGN / 4;

    /// For a chip that works alone.
    pub const NONE: Self = Self { chip: 0, chips: 1, first_word: 0, slot_words: 0 };

    /// The words that it takes.
    pub fn words(&self) -> Range<u64> {
        let used = if self.chips > 1 { self.buffer_offset(self.chips, 0) } else { 0 };
        self.first_word.into()..u64::from(self.first_word) + used.next_multiple_of(Self::PAGE_WORDS)
    }

    /// The words of the buffer that a chip fills for a round.
    pub fn buffer(&self, chip: u32, round: u32) -> Range<u64> {
        let start = u64::from(self.first_word) + self.buffer_offset(chip, round);
        start..start + u64::from(self.slot_words)
    }

    /// A chip's status, unless it lies outside `tables`.
    pub fn status<'a>(&self, tables: &'a [AtomicU32], chip: u32) -> Option<ExchangeStatus<'a>> {
        let statuses = tables.get(self.first_word as usize..)?.as_chunks().0;
        statuses.get(chip as usize).filter(|_| chip < self.chips).map(ExchangeStatus)
    }

    fn buffer_offset(&self, chip: u32, round: u32) -> u64 {
        let buffer = 2 * u64::from(chip.min(MAX_CHIPS as u32)) + u64::from(round % 2);
        (MAX_CHIPS * STATUS_WORDS) as u64 + buffer * u64::from(self.slot_words)
    }
}

/// What one chip tells the others. All zeros says that it has posted nothing.
#[derive(Clone, Copy, Debug)]
pub struct ExchangeStatus<'a>(&'a [AtomicU32; STATUS_WORDS]);

impl ExchangeStatus<'_> {
    /// Says that the first `words` of the chip's buffer are ready.
    pub fn post(self, round: u32, words: u32) {
        self.0[SIZES + round as usize % 2].store(words, Ordering::Relaxed);
        self.0[ROUND].store(round, Ordering::Release);
        // With the fence in `want_ring`: either the poster sees the request, or the sleeper the
        // round.
        fence(Ordering::SeqCst);
    }

    /// The last round that was posted.
    pub fn round(self) -> u32 {
        self.0[ROUND].load(Ordering::Acquire)
    }

    /// Whether `round`, or a later one, has been posted.
    pub fn has_reached(self, round: u32) -> bool {
        self.round().wrapping_sub(round).cast_signed() >= 0
    }

    /// How much of its buffer the chip filled for a round that it has just posted.
    pub fn words(self, round: u32) -> u32 {
        self.0[SIZES + round as usize % 2].load(Ordering::Relaxed)
    }

    /// Asks the other chips to tell the host when they post, so that it rings this one.
    pub fn want_ring(self, wants: bool) {
        self.0[WANTS_RING].store(wants.into(), Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Whether the chip has asked for that.
    pub fn wants_ring(self) -> bool {
        self.0[WANTS_RING].load(Ordering::Relaxed) != 0
    }
}
