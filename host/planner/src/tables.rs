//! Serializes a chip's tables into one array of words.

use bytemuck::Pod;
use forebay_shared::device::Table;
use forebay_shared::plan::ChipPlan;
use forebay_shared::plan::container::{Tag, Writer};

/// What each page takes in the two halves of the page table.
pub const PAGE_TABLE_BYTES: u64 = 20;

/// What a chip needs of a board's tables: its own, and behind them the container that it is loaded
/// from.
pub fn table_bytes(plan: &ChipPlan) -> u64 {
    let container = Writer::default().section(Tag::CHIP, plan).finish();
    4 * u64::from(plan.table_words) + (container.len() as u64).next_multiple_of(4)
}

/// Its methods give `None` for a table that 32 bits cannot place.
#[derive(Default)]
pub(super) struct TableWriter {
    /// Up to the end of the last table that was written.
    pub words: Vec<u32>,
    /// The word after the last table.
    pub end: u64,
}

impl TableWriter {
    /// The words in a cache line.
    pub const LINE_WORDS: u64 = 16;

    /// A table that is filled during the run. It starts on a cache line, so that no line has two
    /// writers.
    pub fn reserve<T: Pod>(&mut self, len: usize) -> Option<Table<T>> {
        let table = Table::new(
            self.end.next_multiple_of(Self::LINE_WORDS).try_into().ok()?,
            len.try_into().ok()?,
        );
        self.end = table.words().end;
        Some(table)
    }

    pub fn write<T: Pod>(&mut self, records: &[T]) -> Option<Table<T>> {
        let table = self.reserve(records.len())?;
        self.words.resize(table.words().start as usize, 0);
        self.words.extend_from_slice(bytemuck::cast_slice(records));
        Some(table)
    }
}
