//! Finds the pages that hold a sequence's KV cache and recurrent state, so that they can be copied.

use forebay_planner::graph::PageSetKind;
use forebay_shared::plan::{Chip, Program};
use forebay_shared::program::{PageId, PageSetId, PageSetRecord, PageUse, Tables, WeightId};

/// The page sets of one model that hold its KV caches and recurrent state.
pub(super) struct StateSets {
    /// Each with its sliding window.
    kv_caches: Vec<(Option<u32>, PageSetRecord)>,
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

impl StatePage {
    fn of(chip: usize, set: &PageSetRecord, index: u32) -> Self {
        Self { chip, page: PageId(set.first_page.0 + index), bytes: set.page_bytes as usize }
    }
}

/// One page of a sequence's state as it was saved, and where it goes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SavedPage {
    /// Its size.
    pub bytes: usize,
    /// `None` for a block that has left the sliding window, and that this plan has no room for.
    pub page: Option<StatePage>,
}

/// A part of a sequence's state that can be stored by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatePart {
    /// One KV block of the layers with full attention.
    FullAttention {
        /// Its number in the sequence.
        block: usize,
    },
    /// One KV block of the layers with a sliding window.
    SlidingWindow {
        /// Its number in the sequence.
        block: usize,
    },
    /// The recurrent state after the sequence's last token.
    Recurrent,
}

impl StatePart {
    /// Its KV block, if it is one.
    pub fn block(self) -> Option<usize> {
        match self {
            Self::FullAttention { block } | Self::SlidingWindow { block } => Some(block),
            Self::Recurrent => None,
        }
    }
}

/// A KV block's page in each layer with full attention, and in each with a sliding window.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockPages {
    pub full: u32,
    pub window: Option<u32>,
}

impl StateSets {
    pub fn new(kinds: &[PageSetKind], program: &Program<'_, [u32]>) -> Self {
        let sets = |is_wanted: fn(PageSetKind) -> bool| {
            let wanted = (0..).zip(kinds).filter(move |(_, kind)| is_wanted(**kind));
            wanted.filter_map(|(id, kind)| {
                Some((kind.sliding_window(), program.page_set(PageSetId(id))?))
            })
        };
        Self {
            kv_caches: sets(|kind| matches!(kind, PageSetKind::KvCache { .. })).collect(),
            recurrent: sets(|kind| kind == PageSetKind::Recurrent).map(|(_, set)| set).collect(),
        }
    }

    /// The longest sliding window, and the KV cache of a layer that has it.
    pub fn longest_window(&self) -> Option<(u32, PageSetRecord)> {
        let windows = self.kv_caches.iter().filter_map(|&(window, set)| Some((window?, set)));
        windows.max_by_key(|&(window, _)| window)
    }

    pub fn is_recurrent(&self) -> bool {
        !self.recurrent.is_empty()
    }

    /// Every page of the KV caches.
    pub fn into_kv_pages(self) -> impl Iterator<Item = PageId> {
        let pages = |set: PageSetRecord| set.first_page.0..set.first_page.0 + set.pages;
        self.kv_caches.into_iter().flat_map(move |(_, set)| pages(set)).map(PageId)
    }

    fn sets_of(&self, part: StatePart) -> Vec<&PageSetRecord> {
        let slides = match part {
            StatePart::FullAttention { .. } => false,
            StatePart::SlidingWindow { .. } => true,
            StatePart::Recurrent => return self.recurrent.iter().collect(),
        };
        let caches = self.kv_caches.iter().filter(|(window, _)| window.is_some() == slides);
        caches.map(|(_, set)| set).collect()
    }

    /// Whether the recurrent sets have pages beyond one for each of `sequences`.
    pub fn has_snapshots(&self, sequences: u32) -> bool {
        self.recurrent.iter().any(|set| set.pages > sequences)
    }
}

/// A sequence's pages on all `chips`: its recurrent state, then its KV blocks in order. Sliding-window
/// layers are listed for the blocks that are `in_window`.
pub(super) fn pages(
    chips: &[StateSets],
    recurrent_page: u32,
    kv_blocks: impl Iterator<Item = BlockPages>,
    in_window: impl Fn(&usize) -> bool,
) -> Vec<SavedPage> {
    let mut pages = Vec::new();
    let mut add = |chip: usize, set: &PageSetRecord, index: Option<u32>| {
        let page = index.map(|index| StatePage::of(chip, set, index));
        pages.push(SavedPage { bytes: set.page_bytes as usize, page });
    };
    let mut kv_blocks = kv_blocks.enumerate().peekable();
    if kv_blocks.peek().is_some() {
        for (chip, state) in chips.iter().enumerate() {
            state.recurrent.iter().for_each(|set| add(chip, set, Some(recurrent_page)));
        }
    }
    for (block, BlockPages { full, window }) in kv_blocks {
        let is_listed = in_window(&block);
        for (chip, state) in chips.iter().enumerate() {
            for (sliding_window, set) in &state.kv_caches {
                match sliding_window {
                    None => add(chip, set, Some(full)),
                    Some(_) if is_listed => add(chip, set, window),
                    Some(_) => {}
                }
            }
        }
    }
    pages
}

/// Page `index` of each set that holds such a part, on all `chips`.
pub(super) fn part_pages(chips: &[StateSets], part: StatePart, index: u32) -> Vec<StatePage> {
    let pages = chips.iter().enumerate().flat_map(|(chip, state)| {
        state.sets_of(part).into_iter().map(move |set| StatePage::of(chip, set, index))
    });
    pages.collect()
}

/// The pages of a mutable weight of a plan's only chip, in the order of its rows.
pub(super) fn weight_pages(chip: &Chip, id: WeightId) -> Vec<StatePage> {
    let weight = chip.program(0).weight(id).filter(|weight| chip.pages.is_mutable(weight));
    let pages = PageUse::Weight(id, weight.expect("the weight is mutable")).pages().map(PageId);
    let bytes = |page: PageId| chip.pages.pages[page.index()].bytes as usize;
    pages.map(|page| StatePage { chip: 0, page, bytes: bytes(page) }).collect()
}
