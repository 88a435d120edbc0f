//! Places MoE experts: pinned, or on disk behind an expert cache.
//!
//! A token reads a few of them, and no plan can know which. So unless all fit on the device none is
//! pinned there: the room that the other weights leave becomes a cache, which the pager fills with
//! those that turn out to be used most.
//!
//! State that every token reads saves more reads for each byte than any expert, so it takes that
//! room first. The pager lends it back to the cache until a sequence needs it.

use forebay_shared::plan::{
    BLOCK_BYTES, ExecutionResidency, FrameRegion, PagePlacement, PlannedPage,
};

use crate::pinning::{Level, Ranking, Space};

/// Pins the experts, or takes a cache for them. The weights that every token reads have had their
/// turn.
pub(super) fn pin_or_cache(
    space: &mut Space,
    pages: &mut [PlannedPage],
    ranking: &Ranking,
    mode: ExecutionResidency,
) -> FrameRegion {
    let before = space.clone();
    space.place_first(Level::Device, pages, &ranking.experts, u64::MAX);
    let are_pinned =
        ranking.experts.last().is_none_or(|&last| pages[last].home != PagePlacement::Source);
    if are_pinned || mode == ExecutionResidency::FullyResident {
        return FrameRegion::EMPTY;
    }
    *space = before;
    ranking.experts.iter().for_each(|&page| pages[page].home = PagePlacement::Source);

    let room = cache_room(space, pages, ranking, mode);
    space.place_first(Level::Device, pages, &ranking.reread_state, room);
    let bytes = cache_room(space, pages, ranking, mode);
    space.allocate_region(bytes).unwrap_or(FrameRegion::EMPTY)
}

/// The largest cache that `space` has room for.
fn cache_room(
    space: &Space,
    pages: &[PlannedPage],
    ranking: &Ranking,
    mode: ExecutionResidency,
) -> u64 {
    let mut ram = space.ram;
    if mode == ExecutionResidency::LayerwiseHost {
        // The cache holds copies, and this mode has yet to place the originals.
        let unplaced = ranking
            .weights()
            .map(|page| &pages[page])
            .filter(|page| page.home == PagePlacement::Source);
        ram = ram.saturating_sub(unplaced.map(PlannedPage::span_bytes).sum());
    }
    let rooms = space.banks.iter().map(|free| free.end.saturating_sub(free.start));
    rooms.max().unwrap_or(0).min(ram) / BLOCK_BYTES * BLOCK_BYTES
}
