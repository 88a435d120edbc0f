//! Shares a range out to cores as they come free. No two claims overlap.

use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering};

/// On a larger chip, several cores start on each share.
const MOST_SHARES: usize = 8;

/// Claims are large while much is left and shrink towards the end, so that the cores finish
/// together without meeting at a counter often.
#[derive(Debug)]
pub(super) struct Tiles {
    /// How much of each share has been claimed.
    claimed: [Counter; MOST_SHARES],
    range: Range<usize>,
    shares: usize,
    share_length: usize,
    multiple: usize,
    most: usize,
    fence: usize,
}

#[derive(Debug, Default)]
#[repr(align(64))]
struct Counter(AtomicUsize);

impl Tiles {
    /// Tiles of `0..end`, of any size.
    pub fn new(end: usize) -> Self {
        Self::of(0..end)
    }

    /// Tiles of `range`, of any size.
    pub fn of(range: Range<usize>) -> Self {
        let (claimed, share_length, most) = (Default::default(), range.len(), usize::MAX);
        Self { claimed, range, shares: 1, share_length, multiple: 1, most, fence: usize::MAX }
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

    /// Each of `cores` starts on a share of its own, and helps with the others once that is done. Its
    /// tiles then follow each other, and its counter stays in its cache.
    pub fn in_shares(self, cores: usize) -> Self {
        let shares = cores.min(MOST_SHARES);
        let share_length = self.range.len().div_ceil(shares).next_multiple_of(self.multiple);
        Self { shares, share_length, ..self }
    }

    /// Whether a second core could get a tile.
    pub fn can_be_shared(&self) -> bool {
        self.range.len() > self.multiple.min(self.fence)
    }

    /// The next tile for number `core` of `cores`.
    pub fn claim(&self, core: usize, cores: usize) -> Option<Range<usize>> {
        let parts = if self.shares == 1 { 2 * cores - 1 } else { 2 * cores.div_ceil(self.shares) };
        (core..core + self.shares).find_map(|share| self.claim_from(share % self.shares, parts))
    }

    /// `tile`, and what follows it in its share and before a fence.
    pub fn with_sequel(&self, tile: &Range<usize>) -> Range<usize> {
        let share = self.share((tile.start - self.range.start) / self.share_length);
        tile.start..tile.start + (share.end - tile.start).min(self.fence - tile.start % self.fence)
    }

    fn share(&self, index: usize) -> Range<usize> {
        let edge = |index: usize| self.range.end.min(self.range.start + index * self.share_length);
        edge(index)..edge(index + 1)
    }

    /// Takes about one of `parts` of what is left of a share.
    fn claim_from(&self, index: usize, parts: usize) -> Option<Range<usize>> {
        let (share, counter, mut length) = (self.share(index), &self.claimed[index].0, 0);
        let advance = |claimed: usize| {
            let (start, left) = (share.start + claimed, share.len() - claimed);
            let part = (left / parts).max(1).next_multiple_of(self.multiple);
            length = part.min(self.most).min(left).min(self.fence - start % self.fence);
            (left > 0).then_some(claimed + length)
        };
        let claimed = counter.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance).ok()?;
        Some(share.start + claimed..share.start + claimed + length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_cover_the_range_once_and_respect_every_bound() {
        let cases =
            [(0, 1, 1, 1, 1), (1000, 8, 64, 100, 2), (77, 16, 5, 1000, 3), (960, 64, 192, 192, 11)];
        for (end, multiple, most, fence, cores) in cases {
            // In one share or in many, and with one core at work or all of them.
            for (shares, working) in [(1, cores), (cores, cores), (cores, 1)] {
                let tiles = Tiles::new(end).sized(multiple, most).fenced(fence).in_shares(shares);
                let (mut claims, mut turns) = ([0; 1000], (0..working).cycle());
                while let Some(tile) = tiles.claim(turns.next().unwrap(), cores) {
                    let sequel = tiles.with_sequel(&tile);
                    assert!((1..=most).contains(&tile.len()));
                    assert!(sequel.start == tile.start && (tile.end..=end).contains(&sequel.end));
                    assert_eq!(sequel.start / fence, (sequel.end - 1) / fence);
                    claims[tile].iter_mut().for_each(|count| *count += 1);
                }
                assert!((0..1000).all(|at| claims[at] == usize::from(at < end)));
            }
        }
    }
}
