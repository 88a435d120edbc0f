//! The timeline of a traced step: spans that the device measures, and the buffer in which it hands
//! them to the host.
//!
//! The buffer is whatever the tables have left after the plan's, so it costs a plan nothing. When it
//! is full the device waits, between two operations, until the host has emptied it.

use core::sync::atomic::{AtomicU32, Ordering};

use bytemuck::{Pod, Zeroable};

use super::Table;

code! {
    /// What a [`TimedSpan`] covers, and what its `ticks` count.
    Activity {
        /// A whole operation. `ticks` are its waits for pages.
        OPERATION = 0,
        /// One core, from its first task in the operation to the end of its last. `ticks` are those
        /// inside the tasks.
        CORE = 1,
        /// One core, from its first wait for DMA to the end of its last. `ticks` are the waits.
        DMA = 2,
        /// The same for the matrix engine.
        ENGINE = 3,
    }
}

/// A part of one operation's time, on the board's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TimedSpan {
    /// The operation's place in its program.
    pub op: u32,
    /// What was timed.
    pub activity: Activity,
    /// The core that it was timed on.
    pub core: u64,
    /// Ticks from the step's start.
    pub start: u64,
    /// Ticks from the step's start.
    pub end: u64,
    /// The ticks between the two that the activity counts.
    pub ticks: u64,
}

/// The buffer: its capacity and the count of spans read, both the host's, and then the device's
/// spans.
#[derive(Clone, Copy, Debug)]
pub struct TimelineBuffer<'a> {
    /// The tables, from the end of the plan's on.
    words: &'a [AtomicU32],
}

impl<'a> TimelineBuffer<'a> {
    const CAPACITY: usize = 0;
    const READ: usize = 1;
    const HEADER_WORDS: usize = 2;

    /// The buffer of a plan that takes the first `plan_words` of `tables`, if one span fits.
    pub fn after(tables: &'a [AtomicU32], plan_words: u32) -> Option<Self> {
        let words = tables.get(plan_words as usize..)?;
        let fits = words.len() >= Self::HEADER_WORDS + size_of::<TimedSpan>() / 4;
        fits.then_some(Self { words })
    }

    /// The most spans that fit.
    pub fn room(&self) -> u32 {
        let room = (self.words.len() - Self::HEADER_WORDS) / (size_of::<TimedSpan>() / 4);
        room.try_into().unwrap_or(u32::MAX)
    }

    /// Host: offers all the room, before a traced step. The device cannot tell it by itself, since
    /// the host may keep the end of the tables as a bounce buffer.
    pub fn offer(&self) {
        self.words[Self::CAPACITY].store(self.room(), Ordering::Relaxed);
        self.words[Self::READ].store(0, Ordering::Relaxed);
    }

    /// Device: the spans that it may write before the host must read them.
    pub fn capacity(&self) -> u32 {
        self.words[Self::CAPACITY].load(Ordering::Relaxed).min(self.room())
    }

    /// Device: writes a span, unless `index` is past the room. An event publishes it.
    #[must_use]
    pub fn set(&self, index: u32, span: &TimedSpan) -> Option<()> {
        self.spans().set(self.words, index, span)
    }

    /// Host: copies a span out.
    pub fn get(&self, index: u32) -> Option<TimedSpan> {
        self.spans().get(self.words, index)
    }

    /// Host: says how many spans of this step it has copied out.
    pub fn acknowledge(&self, spans: u32) {
        self.words[Self::READ].store(spans, Ordering::Release);
    }

    /// Device: the host's last count.
    pub fn acknowledged(&self) -> u32 {
        self.words[Self::READ].load(Ordering::Acquire)
    }

    fn spans(&self) -> Table<TimedSpan> {
        Table::new(Self::HEADER_WORDS as u32, self.room())
    }
}
