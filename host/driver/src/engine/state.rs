//! Finds the pages that hold a sequence's KV cache and recurrent state, so that they can be copied.

use forebay_planner::graph::PageSetKind;
use forebay_shared::plan::{Chip, Program};
use forebay_shared::program::{PageId, PageSetId, PageSetRecord, PageUse, Tables, WeightId};

/// The page sets of one model that hold its KV caches and recurrent state.
pub(super) struct StateSets {
    kv_caches: Vec<PageSetRecord>,
    recurrent: Vec<PageSetRecord>,
}

/// One page of a sequence's KV cache or recurrent state, or of a mutable weight.
#[derive(Clone, Copy, Debug)]
pub struct StatePage {
    pub(super) chip: usize,
    pub(super) page: PageId,
    /// Its size.
    pub bytes: usize,
}

impl StateSets {
    pub fn new(kinds: &[PageSetKind], program: &Program<'_, [u32]>) -> Self {
        let sets = |is_wanted: fn(PageSetKind) -> bool| {
            let wanted = (0..).zip(kinds).filter(|(_, kind)| is_wanted(**kind));
            wanted.filter_map(|(id, _)| program.page_set(PageSetId(id))).collect()
        };
        Self {
            kv_caches: sets(|kind| matches!(kind, PageSetKind::KvCache { .. })),
            recurrent: sets(|kind| kind == PageSetKind::Recurrent),
        }
    }

    pub fn is_recurrent(&self) -> bool {
        !self.recurrent.is_empty()
    }

    /// Every page of the KV caches.
    pub fn into_kv_pages(self) -> impl Iterator<Item = PageId> {
        let pages = |set: PageSetRecord| set.first_page.0..set.first_page.0 + set.pages;
        self.kv_caches.into_iter().flat_map(pages).map(PageId)
    }

    /// Whether the recurrent sets have pages beyond one for each of `sequences`.
    pub fn has_snapshots(&self, sequences: u32) -> bool {
        self.recurrent.iter().any(|set| set.pages > sequences)
    }
}

/// Page number `index` of each such set, on each chip.
fn across(
    chips: &[StateSets],
    sets: fn(&StateSets) -> &[PageSetRecord],
    index: u32,
) -> impl Iterator<Item = StatePage> {
    chips.iter().enumerate().flat_map(move |(chip, state)| {
        sets(state).iter().map(move |set| StatePage {
            chip,
            page: PageId(set.first_page.0 + index),
            bytes: set.page_bytes as usize,
        })
    })
}

/// A sequence's pages on all `chips`: its recurrent state, then its KV blocks in order.
pub(super) fn pages(chips: &[StateSets], recurrent_page: u32, kv_blocks: &[u32]) -> Vec<StatePage> {
    let recurrent =
        across(chips, |it| &it.recurrent, recurrent_page).filter(|_| !kv_blocks.is_empty());
    let kv = kv_blocks.iter().flat_map(|&block| across(chips, |it| &it.kv_caches, block));
    recurrent.chain(kv).collect()
}

/// The pages of a mutable weight of a plan's only chip, in the order of its rows.
pub(super) fn weight_pages(chip: &Chip, id: WeightId) -> Vec<StatePage> {
    let weight = chip.program(0).weight(id).filter(|weight| chip.pages.is_mutable(weight));
    let pages = PageUse::Weight(id, weight.expect("the weight is mutable")).pages().map(PageId);
    let bytes = |page: PageId| chip.pages.pages[page.index()].bytes as usize;
    pages.map(|page| StatePage { chip: 0, page, bytes: bytes(page) }).collect()
}
