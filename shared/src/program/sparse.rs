//! What the firmware and the host agree on in sparse attention: where a cache's entries lie, and
//! which of its blocks are fetched only on demand.

use core::ops::Range;

use serde::{Deserialize, Serialize};

use super::{IndexTopK, SparseAttention};
use crate::weight::KV_BLOCK_POSITIONS;

const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;

/// The positions that share one entry of a cache: its compression ratio, at least 1.
///
/// An entry is written by its last position, and lies in that position's block. So a sequence that
/// rolls back, or is a prefix-cache source, treats these blocks like any others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ratio(pub u32);

impl Ratio {
    /// The entries that a row at `position` sees: those that are complete.
    pub const fn visible(self, position: u32) -> u32 {
        (position + 1) / self.0
    }

    /// The entries that the rows at `positions` write.
    pub const fn written_by(self, positions: Range<u32>) -> Range<u32> {
        positions.start / self.0..positions.end / self.0
    }

    /// The position that writes `entry`.
    pub const fn writer(self, entry: u32) -> u32 {
        entry * self.0 + (self.0 - 1)
    }

    /// The entries in some blocks.
    pub const fn in_blocks(self, blocks: Range<u32>) -> Range<u32> {
        self.written_by(blocks.start * BLOCK..blocks.end.saturating_mul(BLOCK))
    }

    /// The block of `entry`, and its place in there.
    pub const fn locate(self, entry: u32) -> (u32, usize) {
        let writer = self.writer(entry);
        (writer / BLOCK, (writer % BLOCK / self.0) as usize)
    }

    /// The entries that a block has room for.
    pub const fn per_block(self) -> usize {
        BLOCK.div_ceil(self.0) as usize
    }

    /// The bytes of a block of F16 entries of `width` values.
    pub const fn block_bytes(self, width: usize) -> usize {
        2 * width * self.per_block()
    }
}

/// Some of [`CAPACITY`](Self::CAPACITY) consecutive blocks of a sequence, counted from the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockSet([[u8; 16]; 7]);

impl BlockSet {
    /// As many as an event has room for.
    pub const CAPACITY: u32 = 8 * size_of::<Self>() as u32;

    /// Adds a block, which is below [`CAPACITY`](Self::CAPACITY).
    pub fn insert(&mut self, block: u32) {
        self.0.as_flattened_mut()[block as usize / 8] |= 1 << (block % 8);
    }

    /// Whether the set has this block.
    pub fn contains(&self, block: u32) -> bool {
        let byte = self.0.as_flattened().get(block as usize / 8);
        byte.is_some_and(|byte| byte >> (block % 8) & 1 == 1)
    }
}

impl IndexTopK {
    /// Fills the rest of a row that has fewer entries than it may choose. In place of its last
    /// choice, it says that a score was not finite.
    pub const NO_ENTRY: u32 = u32::MAX;

    /// The keys that are scored together.
    pub const PANEL: usize = KV_BLOCK_POSITIONS;
}

impl SparseAttention {
    /// The most entries that a core gathers at a time.
    pub const GATHERED: usize = KV_BLOCK_POSITIONS;

    /// Whether a run that starts at `position` may do without some of the blocks before its own. The
    /// host then awaits [`BlocksChosen`](crate::device::Event::BlocksChosen) before it reads any.
    pub const fn skips_blocks(&self, position: u32) -> bool {
        let groups = Ratio(self.ratio).visible(position) / self.group;
        self.ratio > BLOCK || (self.chosen.width > 0 && groups > self.chosen.width)
    }

    /// The number of query heads.
    pub const fn heads(&self) -> u32 {
        self.softmax.width / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_entries_of_a_block_fill_its_first_places_in_order() {
        for ratio in [1, 3, 4, 32, 48, 128].map(Ratio) {
            let mut next = 0;
            for block in 0..20 {
                for (place, entry) in ratio.in_blocks(block..block + 1).enumerate() {
                    assert_eq!((entry, ratio.locate(entry)), (next, (block, place)));
                    assert!(place < ratio.per_block());
                    next += 1;
                }
            }
            assert_eq!(next, 20 * BLOCK / ratio.0);
        }
    }
}
