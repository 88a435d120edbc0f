//! Shares a range out to cores as they come free. No two claims overlap.

use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering};

/// Claims are large while much is left and shrink towards the end, so that the cores finish
/// together without meeting at this counter often.
#[derive(Debug)]
#[repr(align(64))]
pub(super) struct Tiles {
    next: AtomicUsize,
    end: usize,
    multiple: usize,
    most: usize,
    fence: usize,
}

impl Tiles {
    /// Tiles of `0..end`, of any size.
    pub fn new(end: usize) -> Self {
        Self { next: AtomicUsize::new(0), end, multiple: 1, most: usize::MAX, fence: usize::MAX }
    }

    /// Tiles of `range`, of any size.
    pub fn of(range: Range<usize>) -> Self {
        Self { next: AtomicUsize::new(range.start), ..Self::new(range.end) }
    }

    /// Tiles are `most` long at most and, where that allows it, a multiple of `multiple`.
    pub fn sized(self, multiple: usize, most: usize) -> Self {
        let most = most.max(1);
        let multiple = multiple.clamp(1, most);
        Self { multiple, most: most / multiple * multiple, ..self }
    }

    /// No tile crosses a multiple of `fence`.
    pub fn fenced(self, fence: usize) -> Self {
        Self { fence, ..self }
    }

    /// Whether a second core could get a tile.
    pub fn can_be_shared(&self) -> bool {
        self.end > self.multiple.min(self.fence)
    }

    pub fn claim(&self, cores: usize) -> Option<Range<usize>> {
        let end_of = |start: usize| {
            let left = self.end - start;
            let share = (left / (2 * cores - 1)).max(1).next_multiple_of(self.multiple);
            start + share.min(self.most).min(left).min(self.fence - start % self.fence)
        };
        let advance = |start| (start < self.end).then(|| end_of(start));
        let start = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance).ok()?;
        Some(start..end_of(start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_cover_the_range_once_and_respect_every_bound() {
        for (end, multiple, most, fence, cores) in
            [(0, 1, 1, 1, 1), (1000, 8, 64, 100, 2), (77, 16, 5, 1000, 3), (960, 64, 192, 192, 8)]
        {
            let tiles = Tiles::new(end).sized(multiple, most).fenced(fence);
            let mut covered = 0;
            while let Some(tile) = tiles.claim(cores) {
                assert_eq!(tile.start, covered);
                assert!((1..=most).contains(&tile.len()));
                assert_eq!(tile.start / fence, (tile.end - 1) / fence);
                covered = tile.end;
            }
            assert_eq!(covered, end);
        }
    }
}
