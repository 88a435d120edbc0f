//! Static buffer allocation: gives offsets to blocks whose live ranges are known, so that no two
//! that are live at once overlap.
//!
//! First fit, largest first, often reaches the lower bound. Where it does not, a backtracking
//! [`search`] takes over.

mod block;
mod effort;
mod overlaps;
mod search;
mod skyline;
#[cfg(test)]
mod tests;
mod valleys;

use std::cmp::Reverse;

pub use self::block::Block;
use self::overlaps::Overlaps;
use self::search::Search;

/// The layers of a model are alike, and a few attempts reach their bound.
const PLANNING_ATTEMPTS: u32 = 12;

/// The most blocks, and the most bytes, that are live at one time.
pub fn lower_bound(blocks: &[Block]) -> (u32, u64) {
    let mut events: Vec<_> = blocks
        .iter()
        .flat_map(|block| {
            [
                (block.live_range.start, true, block.bytes),
                (block.live_range.end, false, block.bytes),
            ]
        })
        .collect();
    events.sort_unstable();
    let mut live = (0, 0);
    let mut max = (0, 0);
    for (_, is_start, bytes) in events {
        live = if is_start { (live.0 + 1, live.1 + bytes) } else { (live.0 - 1, live.1 - bytes) };
        max = (max.0.max(live.0), max.1.max(live.1));
    }
    max
}

/// Takes the blocks in `order` and puts each as low as it can go. One that would end above
/// `capacity` gets no offset.
pub(super) fn first_fit(blocks: &[Block], order: &[usize], capacity: u64) -> Vec<Option<u64>> {
    let mut offsets: Vec<Option<u64>> = vec![None; blocks.len()];
    let overlaps = Overlaps::new(blocks);
    let mut taken = Vec::new();
    for &index in order {
        let block = &blocks[index];
        overlaps.for_each(block, |other| {
            taken.extend(offsets[other].map(|start| (start, start + blocks[other].bytes)));
        });
        taken.sort_unstable();
        let mut offset = 0;
        for (start, end) in taken.drain(..) {
            if offset + block.bytes <= start {
                break;
            }
            offset = offset.max(end);
        }
        offsets[index] = (offset + block.bytes <= capacity).then_some(offset);
    }
    offsets
}

/// An offset for each block.
#[derive(Clone, Debug, Default)]
pub struct Packing {
    /// In the order of the blocks.
    pub offsets: Vec<u64>,
    /// The memory that they take.
    pub height: u64,
}

impl Packing {
    pub(super) fn new(blocks: &[Block], offsets: Vec<u64>) -> Self {
        let ends = offsets.iter().zip(blocks).map(|(offset, block)| offset + block.bytes);
        Self { height: ends.max().unwrap_or(0), offsets }
    }
}

/// Packs towards the lower bound. Its effort is counted and not timed, so every run plans alike.
pub(super) fn pack(blocks: &[Block]) -> Packing {
    let mut attempts = 0..PLANNING_ATTEMPTS;
    pack_within(blocks, 0, || attempts.next().is_some())
}

/// The lowest packing found by the time that one is no higher than `goal` or the lower bound, or
/// `has_time` says no. It is asked before each attempt, which takes some milliseconds.
pub fn pack_within(blocks: &[Block], goal: u64, mut has_time: impl FnMut() -> bool) -> Packing {
    let mut best = largest_first(blocks);
    let goal = goal.max(lower_bound(blocks).1);
    let mut search = None;
    // The goal may be impossible, so every other attempt only tries to gain a share of the gap.
    for share in [1, 2, 1, 4, 1, 16].into_iter().cycle() {
        if best.height <= goal || !has_time() {
            break;
        }
        let capacity = best.height - (best.height - goal).div_ceil(share);
        if let Some(offsets) = search.get_or_insert_with(|| Search::new(blocks)).attempt(capacity) {
            best = Packing::new(blocks, offsets);
        }
    }
    best
}

fn largest_first(blocks: &[Block]) -> Packing {
    let mut order: Vec<_> = (0..blocks.len()).collect();
    order.sort_by_key(|&index| Reverse((blocks[index].bytes, blocks[index].live_range.len())));
    Packing::new(blocks, first_fit(blocks, &order, u64::MAX).into_iter().flatten().collect())
}
