//! Brings pinned and cached weights home, in the order of their use, behind the first step.

use std::collections::VecDeque;

use forebay_shared::program::PageId;

use super::store::Store;

/// Enough to keep a disk busy, and little enough that a fault's read does not queue for long.
const MOST_BYTES_IN_FLIGHT: u64 = 6 << 20;
const MOST_IN_FLIGHT: usize = 24;

#[derive(Debug)]
pub(super) struct Preload {
    waiting: VecDeque<PageId>,
    in_flight: usize,
    bytes_in_flight: u64,
    loaded_bytes: u64,
}

impl Preload {
    pub fn new(store: &Store) -> Self {
        let waiting = store.page_ids().filter(|&page| store.awaits_preload(page)).collect();
        Self { waiting, in_flight: 0, bytes_in_flight: 0, loaded_bytes: 0 }
    }

    pub fn loaded_bytes(&self) -> u64 {
        self.loaded_bytes
    }

    /// Moves a page to the front, if it is still waiting.
    pub fn hurry(&mut self, page: PageId) {
        if let Some(place) = self.waiting.iter().position(|&waiting| waiting == page) {
            self.waiting.remove(place);
            self.waiting.push_front(page);
        }
    }

    pub fn advance(&mut self, store: &mut Store) {
        while self.in_flight < MOST_IN_FLIGHT && self.bytes_in_flight < MOST_BYTES_IN_FLIGHT {
            let Some(page) = self.waiting.pop_front() else { break };
            store.start_preload(page);
            self.in_flight += 1;
            self.bytes_in_flight += store.page(page).span_bytes();
        }
    }

    pub fn finished(&mut self, page: PageId, store: &mut Store) {
        store.finish_preload(page);
        let bytes = store.page(page).span_bytes();
        self.in_flight -= 1;
        self.bytes_in_flight -= bytes;
        self.loaded_bytes += bytes;
    }
}
