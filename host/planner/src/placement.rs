//! Sizes the staging rings, and assigns each page a tier as the residency mode allows.

use forebay_shared::plan::ExecutionResidency::{
    self, DenseDiskStream, FullyResident, LayerwiseHost,
};
use forebay_shared::plan::{
    BLOCK_BYTES, Content, FrameRegion, PagePlacement, PagePlan, PlannedPage,
};

use crate::experts;
use crate::pinning::{Level, Ranking, Space};
use crate::request::{Limit, PlanRequest};

/// Half are in flight while the cores use the others. Fewer leave a fast disk idle.
pub(super) const STAGING_RING_PAGES: u64 = 16;
/// With less, the second page of an operation might find no room beside its first.
pub(super) const MIN_STAGING_RING_PAGES: u64 = 3;

pub(super) struct Placer<'a> {
    pub request: &'a PlanRequest,
    pub mode: ExecutionResidency,
    pub ranking: Ranking,
    pub pages: Vec<PlannedPage>,
    pub space: Space,
    /// The cap on the bank that holds most frames.
    pub main_limit: Limit,
    /// State is placed before any weight up to this much.
    pub state_share: u64,
    /// The preferred sizes of the staging rings. They get more if their pages need it.
    pub weight_ring: u64,
    pub demand_ring: u64,
}

impl Placer<'_> {
    /// Returns the pages, and the space that they left.
    pub fn place(mut self) -> Result<(PagePlan, Space), Limit> {
        let Self { request, mode, state_share, .. } = self;
        let span = |page: usize| self.pages[page].span_bytes();
        let state_bytes: u64 = self.ranking.state.iter().copied().map(span).sum();
        let weight_bytes: u64 = self.ranking.weights().map(span).sum();
        let [largest_weights, largest_other] = [true, false].map(|weights| {
            let pages = self.pages.iter().filter(|page| page.is_weights() == weights);
            pages.map(PlannedPage::span_bytes).max().unwrap_or(0)
        });

        // Where only experts will be left to stream, their cache makes better use of the room.
        let Ranking { draft, small, large, .. } = &self.ranking;
        let dense_bytes: u64 = [draft, small, large].into_iter().flatten().copied().map(span).sum();
        let before_experts = dense_bytes + state_bytes.min(state_share) + 2 * self.weight_ring;
        let is_unused = mode == DenseDiskStream
            && !self.ranking.experts.is_empty()
            && before_experts <= self.space.room(Level::Device);
        let weight_ring =
            if is_unused { 0 } else { self.weight_ring.min(STAGING_RING_PAGES * largest_weights) };
        let demand_ring = self.demand_ring / if state_bytes > state_share { 1 } else { 8 };
        let demand_ring = self
            .mutable_ring(state_bytes + weight_bytes, largest_other)
            .unwrap_or(demand_ring.max(MIN_STAGING_RING_PAGES * largest_other));
        let largest_expert = self.ranking.experts.iter().copied().map(span).max().unwrap_or(0);
        let expert_ring = self
            .weight_ring
            .clamp(MIN_STAGING_RING_PAGES * largest_expert, STAGING_RING_PAGES * largest_expert);
        let rings = [
            if mode == FullyResident {
                0
            } else {
                weight_ring.max(MIN_STAGING_RING_PAGES * largest_weights)
            },
            demand_ring,
            if mode == FullyResident { 0 } else { expert_ring },
        ];
        let [weight_ring, demand_ring, expert_ring] = rings.map(|bytes| {
            let bytes = bytes.next_multiple_of(BLOCK_BYTES);
            self.space.allocate_region(bytes).ok_or(self.limit(Level::Device, bytes))
        });
        let weight_ring = weight_ring?;
        let demand_ring = demand_ring?;
        let expert_ring = expert_ring?;

        let draft_bytes: u64 =
            self.ranking.draft.iter().map(|&page| self.pages[page].span_bytes()).sum();
        let no_room = self.limit(Level::Device, draft_bytes);
        self.space.place_first(Level::Device, &mut self.pages, &self.ranking.draft, u64::MAX);
        if self.ranking.draft.iter().any(|&page| self.pages[page].home == PagePlacement::Source) {
            return Err(no_room);
        }

        // State goes first, but not at the cost of weights that the mode says must be placed.
        let slack = weight_bytes - draft_bytes + 2 * largest_weights;
        let spare = match mode {
            FullyResident => self.space.room(Level::Device).saturating_sub(slack),
            LayerwiseHost => self.space.whole_room().saturating_sub(slack),
            _ => u64::MAX,
        };
        let space = &mut self.space;
        let pages = &mut self.pages;
        let ranking = &self.ranking;
        space.place_first(Level::Device, pages, &ranking.state, state_share.min(spare));
        let Ranking { small, large, experts, tables, .. } = ranking;
        let mut expert_cache = FrameRegion::EMPTY;
        // Left to itself `layerwise-host` pins nothing, or it would be `fully-resident`.
        if mode != LayerwiseHost || request.hbm.is_some() {
            space.place_weights(Level::Device, pages, &[small, large]);
            expert_cache = experts::pin_or_cache(space, pages, ranking, mode);
            space.place_weights(Level::Device, pages, &[tables]);
        }
        if mode != FullyResident {
            space.place_weights(Level::Host, pages, &[small, large, experts, tables]);
        }
        let unplaced = ranking.weights().filter(|&page| pages[page].home == PagePlacement::Source);
        let missing: u64 = unplaced.map(|page| pages[page].span_bytes()).sum();
        if missing > 0 && mode != DenseDiskStream {
            return Err(self
                .limit(if mode == FullyResident { Level::Device } else { Level::Host }, missing));
        }

        for level in [Level::Device, Level::Host] {
            space.place_first(level, pages, &ranking.state, u64::MAX);
        }
        let is_off_device = |&page: &usize| !matches!(pages[page].home, PagePlacement::Device(..));
        if mode == FullyResident && ranking.mutable.iter().any(is_off_device) {
            return Err(self.main_limit);
        }
        let mut spill_bytes = 0;
        for &page in &ranking.state {
            if pages[page].home == PagePlacement::Source {
                pages[page].home = PagePlacement::Spill(spill_bytes);
                spill_bytes += pages[page].span_bytes();
            }
        }
        let host_cache_bytes = space.host.start;
        Ok((
            PagePlan {
                pages: self.pages,
                weight_window: weight_ring,
                demand_window: demand_ring,
                expert_window: expert_ring,
                expert_cache,
                host_cache_bytes,
                spill_bytes,
            },
            self.space,
        ))
    }

    /// The size of the demand ring, if mutable weights pass through it. They stream like other
    /// weights, and need no ring if all `page_bytes` fit on the device.
    fn mutable_ring(&self, page_bytes: u64, largest_page: u64) -> Option<u64> {
        if self.ranking.mutable.is_empty() {
            return None;
        }
        let has_rows = self.pages.iter().any(|page| page.content == Content::Row);
        if self.mode == FullyResident && !has_rows && page_bytes <= self.space.room(Level::Device) {
            return Some(0);
        }
        Some(
            self.weight_ring
                .clamp(MIN_STAGING_RING_PAGES * largest_page, STAGING_RING_PAGES * largest_page),
        )
    }

    /// The cap that keeps `bytes` more out of a level.
    fn limit(&self, level: Level, bytes: u64) -> Limit {
        match level {
            _ if self.space.takes_ram(level) && self.space.ram < bytes => Limit::Memory,
            Level::Device => self.main_limit,
            Level::Host => Limit::HostCache,
        }
    }
}
