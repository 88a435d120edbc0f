//! Pins each page in the fastest tier that still has room.
//!
//! A dense model reads all its weights in the same order for every token, so there is nothing to
//! learn while it runs: an LRU cache would only evict what is needed soonest. What fits is pinned
//! for good, and the rest is spread evenly through the step, so that the disk and the cores are
//! both always busy.

use std::cmp::Reverse;
use std::ops::Range;

use forebay_shared::plan::{FrameRegion, PagePlacement, PlannedPage};
use forebay_shared::program::{Bank, Op};
use forebay_shared::size::KIB;
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use crate::graph::PageSetKind;
use crate::liveness::Analysis;
use crate::paging::{Inventory, SetSizes};

/// A page this small costs a whole read for next to nothing, so it is pinned before any other.
const SMALL_PAGE_BYTES: u64 = 32 * KIB;

/// The page numbers of a chip, by how much each byte gains from a fast tier.
#[derive(Debug, Default)]
pub(super) struct Ranking {
    /// By the bytes that a step moves for each byte held.
    pub state: Vec<usize>,
    /// The part of `state` that one sequence reads for every token, once it has grown that far.
    pub reread_state: Vec<usize>,
    /// Trained weights and their gradients. They are also at the end of `state`, since they too are
    /// written back.
    pub mutable: Vec<usize>,
    /// Read by every step of a draft model.
    pub draft: Vec<usize>,
    pub small: Vec<usize>,
    /// Read once by every step, in this order.
    pub large: Vec<usize>,
    /// Read when a token chooses them.
    pub experts: Vec<usize>,
    /// Read a row at a time.
    pub tables: Vec<usize>,
}

impl Ranking {
    pub fn new(models: &[Analysis<'_>], inventory: &Inventory, sizes: SetSizes) -> Self {
        let mut ranking = Self::default();
        let mut state = Vec::new();
        for (model, pages) in models.iter().zip(&inventory.models) {
            let streamed = model.streamed.iter();
            for (id, page) in
                streamed.flat_map(|&id| pages.of_weight(id).map(move |page| (id, page)))
            {
                let is_small = u64::from(inventory.pages[page].bytes) <= SMALL_PAGE_BYTES
                    || id.index() < model.spine_weights;
                let rank = if is_small { &mut ranking.small } else { &mut ranking.large };
                if model.workload.is_draft { &mut ranking.draft } else { rank }.push(page);
            }
            let pins_experts = model.workload.is_draft && !model.workload.is_mtp_head();
            let experts = if pins_experts { &mut ranking.draft } else { &mut ranking.experts };
            experts.extend(model.experts.iter().flat_map(|&id| pages.of_weight(id)));
            ranking.mutable.extend(model.mutable.iter().flat_map(|&id| pages.of_weight(id)));
            let tables = model.looked_up.iter().filter(|id| !pages.shared.contains(id));
            ranking.tables.extend(tables.flat_map(|&id| pages.of_weight(id)));
            // What the head reads whole is pinned for it, and so leaves the model's lists.
            for &id in pages.shared.iter().filter(|id| model.streamed.contains(id)) {
                let pinned = pages.of_weight(id);
                for list in [&mut ranking.small, &mut ranking.large, &mut ranking.tables] {
                    list.retain(|page| !pinned.contains(page));
                }
            }
            let mut blocks_read = vec![u32::MAX; pages.sets.len()];
            for op in &model.graph().ops {
                if let Op::SparseAttention(op) = op
                    && op.chosen.width > 0
                {
                    blocks_read[op.cache.index()] = op.chosen.width;
                }
            }
            let sets = model.graph().page_sets.iter().zip(&pages.sets);
            for ((set, record), blocks_read) in sets.zip(blocks_read) {
                // Sparse attention reads only so many blocks for a token, and its indexer all.
                let all_blocks = u64::from(sizes.context_blocks()).max(1);
                let blocks_read = all_blocks.min(blocks_read.into());
                let blocks = record.pages / sizes.sequences.max(1);
                state.extend((0..record.pages).filter_map(|index| {
                    let moves = moves_of_state(set.kind, index, blocks, sizes)?;
                    let moves = moves * blocks_read / all_blocks;
                    let page = (record.first_page.0 + index) as usize;
                    Some((Reverse(moves), index, page, is_reread(set.kind, index, blocks, sizes)))
                }));
            }
        }
        state.sort_unstable();
        for (.., page, is_reread) in state {
            ranking.state.push(page);
            ranking.reread_state.extend(is_reread.then_some(page));
        }
        ranking.state.extend(&ranking.mutable);
        ranking
    }

    pub fn weights(&self) -> impl Iterator<Item = usize> + Clone {
        self.draft
            .iter()
            .chain(&self.small)
            .chain(&self.large)
            .chain(&self.experts)
            .chain(&self.tables)
            .copied()
    }
}

/// How often page `index` of a set is read or written while a sequence grows to the whole context.
/// `None` if the set is not state. A KV cache has `blocks` for each sequence.
fn moves_of_state(kind: PageSetKind, index: u32, blocks: u32, sizes: SetSizes) -> Option<u64> {
    const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;
    match kind {
        PageSetKind::Recurrent if index < sizes.sequences => Some(2 * u64::from(sizes.context)),
        // A snapshot, which only some steps write.
        PageSetKind::Recurrent => Some(sizes.context.into()),
        // Sequences take the lowest free block. Every later token reads it, until a sliding window
        // leaves it. A page that is reused for later blocks stays in the window.
        PageSetKind::KvCache { sliding_window } => {
            let later = sizes.context - index / sizes.sequences * BLOCK;
            Some(
                sliding_window
                    .filter(|_| blocks == sizes.context_blocks())
                    .map_or(later, |sliding_window| later.min(sliding_window.saturating_add(BLOCK)))
                    .into(),
            )
        }
        PageSetKind::Lookup { .. } | PageSetKind::Ngram { .. } | PageSetKind::Input => None,
    }
}

/// Whether a sequence that runs alone reads page `index` of a set for every token after the first
/// that writes it. The pages of further sequences may lie idle in a prefix cache.
fn is_reread(kind: PageSetKind, index: u32, blocks: u32, sizes: SetSizes) -> bool {
    match kind {
        PageSetKind::Recurrent => index == 0,
        PageSetKind::KvCache { sliding_window } => {
            let is_left_behind = blocks == sizes.context_blocks()
                && sliding_window.is_some_and(|sliding_window| sliding_window < sizes.context);
            !is_left_behind && index < blocks
        }
        PageSetKind::Lookup { .. } | PageSetKind::Ngram { .. } | PageSetKind::Input => false,
    }
}

/// The memories that pages can be placed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Device,
    Host,
}

/// What is left of each memory. All of them draw on the machine's RAM, but for a card's banks.
#[derive(Clone, Debug)]
pub(super) struct Space {
    /// SRAM, then HBM.
    pub banks: [Range<u64>; 2],
    pub host: Range<u64>,
    pub ram: u64,
    pub has_own_banks: bool,
}

impl Space {
    pub fn room(&self, level: Level) -> u64 {
        let size = |free: &Range<u64>| free.end.saturating_sub(free.start);
        let room = match level {
            Level::Device => size(&self.banks[0]).saturating_add(size(&self.banks[1])),
            Level::Host => size(&self.host),
        };
        if self.takes_ram(level) { room.min(self.ram) } else { room }
    }

    /// The room in both levels together.
    pub fn whole_room(&self) -> u64 {
        let both = self.room(Level::Device).saturating_add(self.room(Level::Host));
        if self.has_own_banks { both } else { both.min(self.ram) }
    }

    pub fn takes_ram(&self, level: Level) -> bool {
        level == Level::Host || !self.has_own_banks
    }

    pub fn allocate(&mut self, level: Level, bytes: u64) -> Option<PagePlacement> {
        let ram = self.ram.checked_sub(if self.takes_ram(level) { bytes } else { 0 })?;
        let take = |free: &mut Range<u64>| {
            let end = Some(free.start + bytes).filter(|&end| end <= free.end)?;
            Some(std::mem::replace(&mut free.start, end))
        };
        let placement = match level {
            Level::Host => PagePlacement::Host(take(&mut self.host)?),
            Level::Device => Bank::ALL.into_iter().find_map(|bank| {
                Some(PagePlacement::Device(bank, take(&mut self.banks[bank.index()])?))
            })?,
        };
        self.ram = ram;
        Some(placement)
    }

    pub fn allocate_region(&mut self, bytes: u64) -> Option<FrameRegion> {
        match self.allocate(Level::Device, bytes)? {
            PagePlacement::Device(bank, offset) => Some(FrameRegion { bank, offset, bytes }),
            _ => None,
        }
    }

    /// Places the pages of `order` that are not placed yet, up to `share` bytes, until one does not
    /// fit.
    pub fn place_first(
        &mut self,
        level: Level,
        pages: &mut [PlannedPage],
        order: &[usize],
        share: u64,
    ) {
        let mut left = share;
        for &page in order {
            let bytes = pages[page].span_bytes();
            let page = &mut pages[page];
            if page.home != PagePlacement::Source {
                continue;
            }
            let Some(placement) = (bytes <= left).then(|| self.allocate(level, bytes)).flatten()
            else {
                return;
            };
            page.home = placement;
            left -= bytes;
        }
    }

    /// Places as many of the weights as fit, one list after the other.
    pub fn place_weights(&mut self, level: Level, pages: &mut [PlannedPage], orders: &[&[usize]]) {
        for order in orders {
            self.place_evenly(level, pages, order);
        }
    }

    /// Places pages so that those left over lie evenly through `order`.
    fn place_evenly(&mut self, level: Level, pages: &mut [PlannedPage], order: &[usize]) {
        let unplaced =
            |page: &PlannedPage| (page.home == PagePlacement::Source).then(|| page.span_bytes());
        let total: u64 = order.iter().filter_map(|&page| unplaced(&pages[page])).sum();
        let share = self.room(level) as f64 / total as f64;
        let mut seen = 0;
        let mut placed_bytes = 0;
        for fill_gaps in [false, true] {
            for &page in order {
                let Some(bytes) = unplaced(&pages[page]) else { continue };
                seen += bytes;
                let is_due = (placed_bytes + bytes / 2) as f64 <= share * seen as f64;
                if let Some(placement) =
                    (is_due || fill_gaps).then(|| self.allocate(level, bytes)).flatten()
                {
                    pages[page].home = placement;
                    placed_bytes += bytes;
                }
            }
        }
    }
}
