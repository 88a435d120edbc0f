//! Tracks the cache slots that lie in unused KV blocks.
//!
//! Pages of state and cache slots differ in size, so each may overlap several of the other. A cache
//! slot belongs to the expert cache while none of the pages that it overlaps is in use.

use std::ops::Range;

use forebay_shared::plan::FrameRegion;
use forebay_shared::program::PageId;

use super::size_classes::SlotExtent;
use crate::pager::store::Store;

#[derive(Debug, Default)]
pub(super) struct BorrowedKv {
    /// Every cache slot, in the order of their addresses.
    slots: Vec<SlotExtent>,
    /// For each of those, how many of the pages that it overlaps are in use.
    pages_in_use: Vec<u32>,
    /// By `PageId`: whether it is state that overlaps a cache slot, and is not in use.
    is_borrowed: Vec<bool>,
}

impl BorrowedKv {
    /// No page of state is in use yet.
    pub fn new(slots: Vec<SlotExtent>, store: &Store) -> Self {
        let mut borrowed = Self { pages_in_use: vec![0; slots.len()], slots, is_borrowed: vec![] };
        borrowed.is_borrowed =
            store.page_ids().map(|page| !borrowed.slots_in(page, store).is_empty()).collect();
        borrowed
    }

    pub fn contains(&self, page: PageId) -> bool {
        self.is_borrowed.get(page.index()) == Some(&true)
    }

    /// A borrowed page goes into use. Returns the cache slots that are lost by it.
    pub fn give_back(&mut self, page: PageId, store: &Store) -> Vec<SlotExtent> {
        self.is_borrowed[page.index()] = false;
        let overlapped = self.slots_in(page, store);
        self.pages_in_use[overlapped.clone()].iter_mut().for_each(|count| *count += 1);
        self.with_pages_in_use(1, overlapped)
    }

    /// A page is out of use, if it was not already. Returns the cache slots that are gained by it.
    pub fn borrow(&mut self, page: PageId, store: &Store) -> Vec<SlotExtent> {
        let overlapped = self.slots_in(page, store);
        if overlapped.is_empty() || std::mem::replace(&mut self.is_borrowed[page.index()], true) {
            return Vec::new();
        }
        self.pages_in_use[overlapped.clone()].iter_mut().for_each(|count| *count -= 1);
        self.with_pages_in_use(0, overlapped)
    }

    fn with_pages_in_use(&self, count: u32, among: Range<usize>) -> Vec<SlotExtent> {
        among.filter(|&slot| self.pages_in_use[slot] == count).map(|it| self.slots[it]).collect()
    }

    /// The cache slots that a page of state overlaps.
    fn slots_in(&self, page: PageId, store: &Store) -> Range<usize> {
        let Some(FrameRegion { bank, offset, bytes }) = store.state_region(page) else {
            return 0..0;
        };
        let first = self.slots.partition_point(|slot| {
            (slot.frame.bank.index(), slot.frame.offset + slot.bytes) <= (bank.index(), offset)
        });
        let end = self.slots.partition_point(|slot| {
            (slot.frame.bank.index(), slot.frame.offset) < (bank.index(), offset + bytes)
        });
        first..end
    }
}
