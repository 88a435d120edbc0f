//! The parts of a board's memory that the host fills and reads.

use std::sync::atomic::Ordering;

use forebay_os::Span;

/// The parts of a board's memory that the host fills and reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// The programs, the page table and the step tables. Always mapped.
    pub tables: Span,
    /// SRAM, then HBM. Each may be [unmapped](Span::unmapped).
    pub banks: [Span; 2],
}

impl DeviceMemory {
    /// For a [`Transport::regions`](super::Transport::regions) of one's own.
    pub fn new(tables: Span, banks: [Span; 2]) -> Self {
        Self { tables, banks }
    }

    /// Whether each access is a transaction on a bus, and not one of this machine's RAM.
    pub(crate) fn is_behind_bus(&self) -> bool {
        self.banks.iter().any(Span::is_unmapped)
    }

    pub(crate) fn tables_start_with(&self, words: &[u32]) -> bool {
        self.tables.words().iter().zip(words).all(|(word, &it)| word.load(Ordering::Relaxed) == it)
    }
}
