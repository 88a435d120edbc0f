//! What is packed: a size and a live range.

use std::ops::Range;

/// A buffer to be given an offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// When it is live. Never empty.
    pub live_range: Range<u32>,
    /// Its size.
    pub bytes: u64,
}

impl Block {
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.live_range.start < other.live_range.end && other.live_range.start < self.live_range.end
    }
}
