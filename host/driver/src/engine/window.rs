//! Which KV blocks a sequence keeps in its sliding-window layers.
//!
//! Those layers draw on a *window pool*, in which each sequence has a quota of pages. Once that is
//! used up, a new block takes the page of one that has left the window. The blocks of a *snapshot*,
//! the window at a length that the sequence is likely to roll back to, go last. Nothing is copied.

use std::collections::BTreeMap;
use std::ops::Range;

use forebay_shared::kv::{WINDOW_ROLLBACK, window_blocks};
use forebay_shared::weight::KV_BLOCK_POSITIONS as BLOCK;

use super::block_pool::BlockPool;

/// The table entry of a block that is not held. The firmware would refuse it.
const NO_PAGE: u32 = u32::MAX;

/// What the sliding-window layers of one model share.
#[derive(Debug)]
pub(super) struct Windows {
    /// The longest of their windows.
    window: u32,
    /// The most blocks that a sequence holds.
    quota: usize,
    /// `None` if they have a page for every block, under the number that it has in other layers.
    pool: Option<BlockPool>,
}

/// One sequence's part of them.
#[derive(Clone, Debug, Default)]
pub(super) struct HeldBlocks {
    /// The page of each block that it holds.
    pages: BTreeMap<usize, u32>,
    /// The lengths of its snapshots. The first is kept longest.
    pub snapshots: Vec<usize>,
}

impl HeldBlocks {
    pub fn page(&self, block: usize) -> Option<u32> {
        self.pages.get(&block).copied()
    }

    pub fn blocks(&self) -> impl Iterator<Item = usize> {
        self.pages.keys().copied()
    }
}

impl Windows {
    /// `pool_pages` are those of each layer, if they are a window pool.
    pub fn new(window: u32, pool_pages: Option<u32>, sequences: u32) -> Self {
        let quota = pool_pages.map_or(usize::MAX, |pages| (pages / sequences) as usize);
        Self { window, quota, pool: pool_pages.map(BlockPool::new) }
    }

    pub fn has_pool(&self) -> bool {
        self.pool.is_some()
    }

    pub fn take_freed(&mut self) -> Vec<u32> {
        self.pool.as_mut().map(BlockPool::take_freed).unwrap_or_default()
    }

    /// The blocks that the token after `length` others finds in its window.
    pub fn needed_at(&self, length: usize) -> Range<usize> {
        (length + 1).saturating_sub(self.window as usize) / BLOCK..length.div_ceil(BLOCK)
    }

    /// The longest length within `length` whose window is held whole.
    pub fn rollback_length(&self, held: &HeldBlocks, mut length: usize) -> usize {
        while let Some(missing) = self.needed_at(length).find(|&block| held.page(block).is_none()) {
            length = missing * BLOCK;
        }
        length
    }

    /// The length up to which a sequence of `length` tokens grows before it loses a block that has
    /// any of the new ones. Earlier blocks go first, except those of snapshots.
    pub fn reach(&self, held: &HeldBlocks, length: usize) -> usize {
        let first = length / BLOCK;
        let earlier = held.blocks().take_while(|&block| block < first);
        let kept = earlier.filter(|&block| self.worth(held, block).is_some()).count();
        let room = (self.quota - kept).max(window_blocks(self.window) as usize);
        room.saturating_add(first).saturating_mul(BLOCK)
    }

    /// Drops the blocks from number `first` on.
    pub fn truncate(&mut self, held: &mut HeldBlocks, first: usize) {
        let dropped = held.pages.split_off(&first);
        if let Some(pool) = &mut self.pool {
            dropped.into_values().for_each(|page| pool.free(page));
        }
    }

    /// Makes an empty sequence, whose block table is `blocks`, hold the last of `wanted` that fit.
    pub fn hold(&mut self, held: &mut HeldBlocks, blocks: &[u32], wanted: &[usize]) {
        held.snapshots.clear();
        for &block in &wanted[wanted.len().saturating_sub(self.quota)..] {
            self.add(held, block, blocks[block]);
        }
    }

    /// Adds the blocks from number `first_new` on of a sequence whose block table is `blocks`.
    /// Returns the step's block table in the pool, in which a page may serve several blocks in turn.
    pub fn extend(&mut self, held: &mut HeldBlocks, blocks: &[u32], first_new: usize) -> Vec<u32> {
        let mut table = vec![NO_PAGE; blocks.len()];
        held.pages.iter().for_each(|(&block, &page)| table[block] = page);
        for block in first_new..blocks.len() {
            table[block] = self.add(held, block, blocks[block]);
        }
        table
    }

    /// Returns the page that `block` gets.
    fn add(&mut self, held: &mut HeldBlocks, block: usize, page_in_other_layers: u32) -> u32 {
        let page = if held.pages.len() < self.quota {
            self.pool.as_mut().map_or(page_in_other_layers, BlockPool::take)
        } else {
            self.evict(held, block)
        };
        held.pages.insert(block, page);
        page
    }

    /// `None` for a block that is in no snapshot. The higher it is, the longer the block is kept.
    fn worth(&self, held: &HeldBlocks, block: usize) -> Option<usize> {
        let in_snapshot = |length: usize| {
            let earliest = length.saturating_sub(WINDOW_ROLLBACK as usize);
            self.needed_at(earliest).start..length.div_ceil(BLOCK)
        };
        held.snapshots.iter().rev().rposition(|&length| in_snapshot(length).contains(&block))
    }

    /// Takes the page of a block that is well out of the window of block `new`.
    fn evict(&self, held: &mut HeldBlocks, new: usize) -> u32 {
        let worth = |&block: &usize| self.worth(held, block);
        let oldest_in_use = (new + 1).saturating_sub(window_blocks(self.window) as usize);
        let victim = held.blocks().take_while(|&block| block < oldest_in_use).min_by_key(worth);
        victim.and_then(|block| held.pages.remove(&block)).expect("a quota holds a whole window")
    }
}
