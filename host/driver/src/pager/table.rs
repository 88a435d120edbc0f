//! The host's half of the page table, and a private copy that shows whether anyone else wrote to
//! it.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use forebay_os::Span;
use forebay_shared::device::{Frame, Lease, PageTable, Table};
use forebay_shared::plan::ChipPlan;
use forebay_shared::program::PageId;

use crate::device::DeviceMemory;

const ENTRY_WORDS: usize = 4;

pub(super) struct HostTable {
    words: Span,
    entries: Table<[u32; ENTRY_WORDS]>,
    returns: Table<u32>,
    /// The entries as the host wrote them. Empty where reading them back would cross a bus.
    copy: Box<[AtomicU32]>,
    /// An entry differed from its copy when it was replaced.
    was_changed: Cell<bool>,
}

impl HostTable {
    pub fn new(plan: &ChipPlan, memory: &DeviceMemory) -> Self {
        let entries = plan.page_entries;
        let returns = plan.page_returns;
        let copied = if memory.is_behind_bus() { 0 } else { entries.capacity() as usize };
        let copy = (0..copied * ENTRY_WORDS).map(|_| AtomicU32::new(0)).collect();
        Self { words: memory.tables.clone(), entries, returns, copy, was_changed: false.into() }
    }

    pub fn publish(&self, page: PageId, frame: Frame, lease: Lease) {
        self.change(page, |table| table.publish(page, frame, lease));
    }

    pub fn withdraw(&self, page: PageId) {
        self.change(page, |table| table.withdraw(page));
    }

    /// Whether the device has released this lease. The page is then withdrawn as well, so that no
    /// later damage to the device's half can make its old frame seem present.
    pub fn reclaim(&self, page: PageId, lease: Lease) -> bool {
        let is_released = self.shared().is_released(page, lease);
        if is_released {
            self.withdraw(page);
        }
        is_released
    }

    pub fn is_present(&self, page: PageId) -> bool {
        self.shared().look_up(page).flatten().is_some()
    }

    pub fn is_intact(&self) -> bool {
        !self.was_changed.get() && self.agrees(0, usize::MAX)
    }

    fn change(&self, page: PageId, change: impl Fn(PageTable<'_>) -> Option<()>) {
        if !self.agrees(page.index() * ENTRY_WORDS, ENTRY_WORDS) {
            self.was_changed.set(true);
        }
        change(self.shared()).expect("the plan's pages fill its page table");
        change(PageTable::new(&self.copy, Table::new(0, self.entries.capacity()), self.returns));
    }

    fn agrees(&self, first_word: usize, words: usize) -> bool {
        let shared = &self.words.words()[self.entries.words().start as usize + first_word..];
        let copy = self.copy.get(first_word..).unwrap_or_default();
        shared.iter().zip(copy).take(words).all(|(a, b)| a.load(Relaxed) == b.load(Relaxed))
    }

    fn shared(&self) -> PageTable<'_> {
        PageTable::new(self.words.words(), self.entries, self.returns)
    }
}
