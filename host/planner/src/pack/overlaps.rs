//! An interval tree: finds the blocks that are live together with a given one.

use std::ops::Range;

use super::block::Block;
use super::effort;

/// The root of each subtree is the middle of its range.
pub(super) struct Overlaps<'a> {
    blocks: &'a [Block],
    /// The blocks' indices, by the start of their live ranges.
    by_start: Vec<usize>,
    /// For each of those, the latest end of a live range in its subtree.
    latest_ends: Vec<u32>,
}

impl<'a> Overlaps<'a> {
    pub fn new(blocks: &'a [Block]) -> Self {
        let mut by_start = Vec::from_iter(0..blocks.len());
        by_start.sort_by_key(|&index| blocks[index].live_range.start);
        let mut tree = Self { blocks, by_start, latest_ends: vec![0; blocks.len()] };
        tree.build(0..blocks.len());
        tree
    }

    /// Calls `visit` with the index of each block that overlaps `block`.
    pub fn for_each(&self, block: &Block, mut visit: impl FnMut(usize)) {
        self.search(0..self.blocks.len(), block, &mut visit);
    }

    fn build(&mut self, subtree: Range<usize>) -> u32 {
        if subtree.is_empty() {
            return 0;
        }
        let root = subtree.start.midpoint(subtree.end);
        let below = self.build(subtree.start..root).max(self.build(root + 1..subtree.end));
        self.latest_ends[root] = below.max(self.blocks[self.by_start[root]].live_range.end);
        self.latest_ends[root]
    }

    fn search(&self, subtree: Range<usize>, block: &Block, visit: &mut impl FnMut(usize)) {
        let root = subtree.start.midpoint(subtree.end);
        if subtree.is_empty() || self.latest_ends[root] <= block.live_range.start {
            return;
        }
        effort::count(1);
        self.search(subtree.start..root, block, visit);
        let other = &self.blocks[self.by_start[root]];
        if other.overlaps(block) {
            visit(self.by_start[root]);
        }
        if other.live_range.start < block.live_range.end {
            self.search(root + 1..subtree.end, block, visit);
        }
    }
}
