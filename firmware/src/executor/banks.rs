//! Bounds-checks the offsets that the host names. Buffers and frames each stay inside the part of a
//! bank that the plan gave them, and each part's high-water mark is recorded.

use core::cell::Cell;
use core::ops::Range;

use forebay_shared::device::Frame;
use forebay_shared::plan::ChipPlan;
use forebay_shared::program::{Bank, BufferRecord};
use forebay_shared::verify::Verified;

use crate::memory::{Memory, Span};

struct Part {
    bytes: Range<u64>,
    high_water: Cell<u64>,
}

pub(super) struct Banks<'a> {
    memory: Memory<'a>,
    buffers: [Part; 2],
    frames: [Part; 2],
}

impl<'a> Banks<'a> {
    /// `None` if the plan wants more of a bank than there is.
    pub fn new(memory: Memory<'a>, plan: &Verified<ChipPlan>) -> Option<Self> {
        for bank in Bank::ALL {
            memory.span(bank, 0..plan.banks[bank.index()].bytes)?;
        }
        let part = |bytes| Part { bytes, high_water: Cell::new(0) };
        let buffers = plan.banks.map(|bank| part(bank.buffers..bank.frames));
        Some(Self { memory, buffers, frames: plan.banks.map(|bank| part(bank.frames..bank.bytes)) })
    }

    /// The first `rows` rows of a buffer.
    pub fn rows(&self, buffer: &BufferRecord, rows: u32) -> Option<Span<'a>> {
        let bytes = u64::from(rows) * u64::from(buffer.row_bytes);
        let whole = self.reach(&self.buffers, buffer.bank, buffer.offset, bytes)?;
        (buffer.row_bytes > 0).then(|| whole.in_rows_of(buffer.row_bytes as usize))
    }

    pub fn frame(&self, frame: Frame, bytes: u64) -> Option<Span<'a>> {
        self.reach(&self.frames, frame.bank, frame.offset, bytes)
    }

    /// For each bank, without the cores' scratch.
    pub fn peak_bytes(&self) -> [u64; 2] {
        [0, 1].map(|bank| self.buffers[bank].high_water.get() + self.frames[bank].high_water.get())
    }

    fn reach(&self, parts: &[Part; 2], bank: Bank, offset: u64, bytes: u64) -> Option<Span<'a>> {
        let part = parts.get(bank.index())?;
        let end = offset.checked_add(bytes)?;
        (part.bytes.start <= offset && end <= part.bytes.end).then_some(())?;
        part.high_water.set(part.high_water.get().max(end - part.bytes.start));
        self.memory.span(bank, offset..end)
    }
}
