//! Caches streamed weights in unused KV blocks.
//!
//! The plan reserves a KV cache for a full context, and most sequences stay far shorter. Until a
//! step first names a block, the weights that are cached there cost no read. Then they are evicted
//! for good, and stream as planned.

use std::collections::{BTreeMap, HashSet};

use forebay_shared::plan::PagePlacement;
use forebay_shared::program::PageId;

use super::frames;
use super::preload::Preload;
use super::store::Store;

/// 2^32 over the golden ratio. Sorted by multiples of it, any first few of a list are evenly
/// spread.
const SCATTER: u32 = 0x9e37_79b9;

/// A bank's index, and an offset in it.
type Address = (usize, u64);

#[derive(Debug, Default)]
pub(super) struct KvWeightCache {
    /// By where they start.
    by_address: BTreeMap<Address, PageId>,
    pages: HashSet<PageId>,
    bytes: u64,
}

impl KvWeightCache {
    /// Caches what fits of `weights`, which are in the order of their use. The state that sequences
    /// reach last lies last, so that is filled first.
    pub fn new(weights: &[PageId], store: &mut Store) -> Self {
        let on_disk =
            weights.iter().filter(|&&page| store.page(page).home == PagePlacement::Source);
        let mut waiting: Vec<_> = (0u32..).zip(on_disk.copied()).collect();
        waiting.sort_by_key(|(index, _)| index.wrapping_mul(SCATTER));

        let mut kv_weight_cache = Self::default();
        let state = store.page_ids().filter_map(|page| store.state_region(page));
        for mut region in frames::merged(state.collect()).into_iter().rev() {
            for &(_, page) in &waiting {
                let bytes = store.page(page).span_bytes();
                if bytes <= region.bytes && kv_weight_cache.pages.insert(page) {
                    region.bytes -= bytes;
                    let offset = region.offset + region.bytes;
                    store.set_placement(page, PagePlacement::Device(region.bank, offset));
                    kv_weight_cache.by_address.insert((region.bank.index(), offset), page);
                    kv_weight_cache.bytes += u64::from(store.page(page).bytes);
                }
            }
        }
        kv_weight_cache
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn contains(&self, page: PageId) -> bool {
        self.pages.contains(&page)
    }

    /// A page of weights that is cached in the memory of a page of state.
    pub fn occupant_of(&self, state: PageId, store: &Store) -> Option<(Address, PageId)> {
        let region = store.state_region(state).filter(|_| !self.by_address.is_empty())?;
        let bank = region.bank.index();
        let before_end = (bank, 0)..(bank, region.offset + region.bytes);
        let (&address, &page) = self.by_address.range(before_end).next_back()?;
        (address.1 + store.page(page).span_bytes() > region.offset).then_some((address, page))
    }

    /// Evicts all such pages, while the device is idle. Returns false if the disk has yet
    /// to finish with one.
    pub fn evict(&mut self, state: PageId, store: &mut Store, preload: &mut Preload) -> bool {
        while let Some((address, page)) = self.occupant_of(state, store) {
            if store.awaits_preload(page) && !preload.cancel(page) {
                return false;
            }
            store.set_placement(page, PagePlacement::Source);
            self.by_address.remove(&address);
            self.pages.remove(&page);
            self.bytes -= u64::from(store.page(page).bytes);
        }
        true
    }
}
