//! The preload: reads pinned and host-cached weights into place, in the order of their use, while
//! the first step runs.
//!
//! Each disk has a queue of its own, so shards that lie on several are read at the same time.

use std::collections::{BTreeMap, VecDeque};

use forebay_shared::program::PageId;

use super::store::Store;

/// Enough to keep a disk busy, and little enough that a fault's read does not queue for long.
const MAX_BYTES_IN_FLIGHT: u64 = 6 << 20;
/// For all disks together.
const MAX_IN_FLIGHT: usize = 24;

#[derive(Debug, Default)]
struct DiskQueue {
    waiting: VecDeque<PageId>,
    bytes_in_flight: u64,
}

#[derive(Debug, Default)]
pub(super) struct Preload {
    /// By [`Store::device`].
    disks: BTreeMap<Option<u64>, DiskQueue>,
    in_flight: usize,
    loaded_bytes: u64,
}

impl Preload {
    pub fn new(store: &Store) -> Self {
        let mut preload = Self::default();
        for page in store.page_ids().filter(|&page| store.awaits_preload(page)) {
            preload.disks.entry(store.device(page)).or_default().waiting.push_back(page);
        }
        preload
    }

    pub fn loaded_bytes(&self) -> u64 {
        self.loaded_bytes
    }

    /// Moves a page to the front, if it is still waiting.
    pub fn prioritize(&mut self, page: PageId) {
        for DiskQueue { waiting, .. } in self.disks.values_mut() {
            if let Some(place) = waiting.iter().position(|&waiting| waiting == page) {
                waiting.remove(place);
                waiting.push_front(page);
            }
        }
    }

    /// Forgets a page, unless its read has begun.
    pub fn cancel(&mut self, page: PageId) -> bool {
        self.disks.values_mut().any(|DiskQueue { waiting, .. }| {
            let place = waiting.iter().position(|&waiting| waiting == page);
            place.and_then(|place| waiting.remove(place)).is_some()
        })
    }

    pub fn advance(&mut self, store: &mut Store) {
        while self.in_flight < MAX_IN_FLIGHT {
            let Some(page) = self.next(|page| store.page(page).span_bytes()) else { break };
            store.start_preload(page);
            self.in_flight += 1;
        }
    }

    pub fn finished(&mut self, page: PageId, store: &mut Store) {
        store.finish_preload(page);
        let bytes = store.page(page).span_bytes();
        self.disks.entry(store.device(page)).and_modify(|disk| disk.bytes_in_flight -= bytes);
        self.in_flight -= 1;
        self.loaded_bytes += bytes;
    }

    /// The next page of the disk that has least to do, counted as in flight.
    fn next(&mut self, bytes_of: impl Fn(PageId) -> u64) -> Option<PageId> {
        let busy = self.disks.values_mut().filter(|disk| !disk.waiting.is_empty());
        let disk = busy.min_by_key(|disk| disk.bytes_in_flight)?;
        let page = disk.waiting.pop_front_if(|_| disk.bytes_in_flight < MAX_BYTES_IN_FLIGHT)?;
        disk.bytes_in_flight += bytes_of(page);
        Some(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_disk_is_kept_as_busy_as_one_alone_would_be() {
        let mut preload = Preload::default();
        for (device, pages) in [(1, 0..100), (2, 100..200), (3, 200..201)] {
            let queue = DiskQueue { waiting: pages.map(PageId).collect(), bytes_in_flight: 0 };
            preload.disks.insert(Some(device), queue);
        }
        let started = std::iter::from_fn(|| preload.next(|_| MAX_BYTES_IN_FLIGHT / 3));
        assert_eq!(Vec::from_iter(started.map(|page| page.0)), [0, 100, 200, 1, 101, 2, 102]);
    }
}
