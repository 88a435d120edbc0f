//! Bounds-checks the offsets that the host names, and records the high-water marks of each bank.
//!
//! Buffers stay inside the part of a bank that the plan gave them. Frames lie after that part, or in
//! what a step leaves unused of its end. So within a step, every buffer lies below every frame.

use core::cell::Cell;

use forebay_shared::device::Frame;
use forebay_shared::plan::{BankPlan, ChipPlan};
use forebay_shared::program::{Bank, BufferRecord};
use forebay_shared::verify::Verified;

use crate::memory::{Memory, Span};

#[derive(Default)]
struct BankUse {
    plan: BankPlan,
    /// The end of this step's highest buffer so far.
    buffers_end: Cell<u64>,
    /// The start of its lowest frame so far, or else of the plan's frames.
    frames_start: Cell<u64>,
    /// Of the plan's buffers, and of its frames.
    high_water: [Cell<u64>; 2],
}

impl BankUse {
    fn note_use_up_to(&self, end: u64) {
        let is_in_frames = end > self.plan.frames;
        let start = if is_in_frames { self.plan.frames } else { self.plan.buffers };
        let high_water = &self.high_water[usize::from(is_in_frames)];
        high_water.set(high_water.get().max(end - start));
    }
}

pub(super) struct Banks<'a> {
    memory: Memory<'a>,
    banks: [BankUse; 2],
}

impl<'a> Banks<'a> {
    /// `None` if the plan wants more of a bank than there is.
    pub fn new(memory: Memory<'a>, plan: &Verified<ChipPlan>) -> Option<Self> {
        for bank in Bank::ALL {
            memory.span(bank, 0..plan.banks[bank.index()].bytes)?;
        }
        Some(Self { memory, banks: plan.banks.map(|plan| BankUse { plan, ..BankUse::default() }) })
    }

    /// Forgets where the last step's buffers and frames lay. The exclusive borrow shows that none
    /// of its pages is still held.
    pub fn begin_step(&mut self) {
        for bank in &self.banks {
            bank.buffers_end.set(bank.plan.buffers);
            bank.frames_start.set(bank.plan.frames);
        }
    }

    /// The first `rows` rows of a buffer.
    pub fn rows(&self, buffer: &BufferRecord, rows: u32) -> Option<Span<'a>> {
        let bank = self.banks.get(buffer.bank.index())?;
        let end = buffer.offset.checked_add(u64::from(rows) * u64::from(buffer.row_bytes))?;
        (bank.plan.buffers <= buffer.offset && end <= bank.frames_start.get()).then_some(())?;
        bank.buffers_end.set(bank.buffers_end.get().max(end));
        bank.note_use_up_to(end);
        let whole = self.memory.span(buffer.bank, buffer.offset..end)?;
        (buffer.row_bytes > 0).then(|| whole.in_rows_of(buffer.row_bytes as usize))
    }

    pub fn frame(&self, frame: Frame, bytes: u64) -> Option<Span<'a>> {
        let bank = self.banks.get(frame.bank.index())?;
        let end = frame.offset.checked_add(bytes)?;
        (bank.buffers_end.get() <= frame.offset && end <= bank.plan.bytes).then_some(())?;
        bank.frames_start.set(bank.frames_start.get().min(frame.offset));
        bank.note_use_up_to(end);
        self.memory.span(frame.bank, frame.offset..end)
    }

    /// For each bank, without the cores' scratch.
    pub fn peak_bytes(&self) -> [u64; 2] {
        self.banks.each_ref().map(|bank| bank.high_water[0].get() + bank.high_water[1].get())
    }
}
