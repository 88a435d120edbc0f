//! Tracks the cache slots that lie in borrowed memory: unused KV blocks, and prefill's buffers.
//!
//! Those and the cache slots differ in size, so each may overlap several of the other. A cache slot
//! belongs to the expert cache while none of the memory that it overlaps is in use.

use std::ops::Range;

use forebay_shared::plan::FrameRegion;
use forebay_shared::program::PageId;

use super::size_classes::SlotExtent;
use crate::pager::store::Store;

/// Memory that is in use or idle as a whole.
#[derive(Clone, Copy, Debug)]
pub(in crate::pager) enum Lender {
    /// A page of the KV cache.
    State(PageId),
    /// The activation buffers that no decode step reaches.
    PrefillBuffers,
}

impl Lender {
    fn index(self) -> usize {
        match self {
            Self::PrefillBuffers => 0,
            Self::State(page) => page.index() + 1,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Borrowed {
    /// Every cache slot, in the order of their addresses.
    slots: Vec<SlotExtent>,
    /// For each of those, how many of the lenders that it overlaps are in use.
    lenders_in_use: Vec<u32>,
    /// For each lender: whether it overlaps a cache slot, and is not in use.
    is_borrowed: Vec<bool>,
    prefill_buffers: Option<FrameRegion>,
}

impl Borrowed {
    /// No lender is in use yet.
    pub fn new(
        slots: Vec<SlotExtent>,
        prefill_buffers: Option<FrameRegion>,
        store: &Store,
    ) -> Self {
        let lenders_in_use = vec![0; slots.len()];
        let borrowed = Self { slots, lenders_in_use, is_borrowed: Vec::new(), prefill_buffers };
        let lenders =
            [Lender::PrefillBuffers].into_iter().chain(store.page_ids().map(Lender::State));
        let is_borrowed = lenders.map(|it| !borrowed.slots_in(it, store).is_empty()).collect();
        Self { is_borrowed, ..borrowed }
    }

    pub fn contains(&self, lender: Lender) -> bool {
        self.is_borrowed.get(lender.index()) == Some(&true)
    }

    /// Borrowed memory goes into use. Returns the cache slots that are lost by it.
    pub fn give_back(&mut self, lender: Lender, store: &Store) -> Vec<SlotExtent> {
        self.is_borrowed[lender.index()] = false;
        let overlapped = self.slots_in(lender, store);
        self.lenders_in_use[overlapped.clone()].iter_mut().for_each(|count| *count += 1);
        self.with_lenders_in_use(1, overlapped)
    }

    /// Memory is out of use, if it was not already. Returns the cache slots that are gained by it.
    pub fn borrow(&mut self, lender: Lender, store: &Store) -> Vec<SlotExtent> {
        let overlapped = self.slots_in(lender, store);
        if overlapped.is_empty() || std::mem::replace(&mut self.is_borrowed[lender.index()], true) {
            return Vec::new();
        }
        self.lenders_in_use[overlapped.clone()].iter_mut().for_each(|count| *count -= 1);
        self.with_lenders_in_use(0, overlapped)
    }

    fn with_lenders_in_use(&self, count: u32, among: Range<usize>) -> Vec<SlotExtent> {
        among.filter(|&slot| self.lenders_in_use[slot] == count).map(|it| self.slots[it]).collect()
    }

    /// The cache slots that a lender overlaps.
    fn slots_in(&self, lender: Lender, store: &Store) -> Range<usize> {
        let region = match lender {
            Lender::State(page) => store.state_region(page),
            Lender::PrefillBuffers => self.prefill_buffers,
        };
        let Some(FrameRegion { bank, offset, bytes }) = region else { return 0..0 };
        let first = self.slots.partition_point(|slot| {
            (slot.frame.bank.index(), slot.frame.offset + slot.bytes) <= (bank.index(), offset)
        });
        let end = self.slots.partition_point(|slot| {
            (slot.frame.bank.index(), slot.frame.offset) < (bank.index(), offset + bytes)
        });
        first..end
    }
}
