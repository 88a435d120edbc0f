//! Guided self-scheduling with work stealing: hands a range out to cores, tile by tile, as they come
//! free. No two claims overlap, which the soundness of `parallel_for` rests on.

use core::ops::Range;
use core::sync::atomic::AtomicUsize;

use crate::atomics::fetch_update;

/// On a larger chip, several cores start on each partition.
const MAX_PARTITIONS: usize = if cfg!(target_has_atomic = "32") { 8 } else { 1 };

/// Claims are large while much is left and shrink towards the end, so that the cores finish
/// together without meeting at a counter often.
#[derive(Debug)]
pub(super) struct Tiles {
    /// How much of each partition has been claimed.
    claimed: [Counter; MAX_PARTITIONS],
    range: Range<usize>,
    partitions: usize,
    partition_length: usize,
    multiple: usize,
    max: usize,
    tile_boundary: usize,
}

#[derive(Debug, Default)]
#[cfg_attr(target_has_atomic = "32", repr(align(64)))]
struct Counter(AtomicUsize);

impl Tiles {
    /// Tiles of `0..end`, of any size.
    pub fn new(end: usize) -> Self {
        Self::of(0..end)
    }

    /// Tiles of `range`, of any size.
    pub fn of(range: Range<usize>) -> Self {
        let claimed = Default::default();
        let partition_length = range.len();
        let max = usize::MAX;
        Self {
            claimed,
            range,
            partitions: 1,
            partition_length,
            multiple: 1,
            max,
            tile_boundary: usize::MAX,
        }
    }

    /// Tiles are `max` long at most and, where that allows it, a multiple of `multiple`.
    pub fn sized(self, multiple: usize, max: usize) -> Self {
        let max = max.max(1);
        let multiple = multiple.clamp(1, max);
        Self { multiple, max: max / multiple * multiple, ..self }
    }

    /// No tile crosses a multiple of `tile_boundary`.
    pub fn with_boundary(self, tile_boundary: usize) -> Self {
        Self { tile_boundary, ..self }
    }

    /// Each of `cores` starts on a partition of its own, and steals from the others once that is
    /// done. Its tiles then follow each other, and its counter stays in its cache.
    pub fn partitioned(self, cores: usize) -> Self {
        let partitions = cores.min(MAX_PARTITIONS);
        let partition_length =
            self.range.len().div_ceil(partitions).next_multiple_of(self.multiple);
        Self { partitions, partition_length, ..self }
    }

    /// The start of its range.
    pub fn first_item(&self) -> usize {
        self.range.start
    }

    /// Whether a second core could get a tile.
    pub fn can_be_shared(&self) -> bool {
        self.range.len() > self.multiple.min(self.tile_boundary)
    }

    /// The next tile for number `core` of `cores`.
    pub fn claim(&self, core: usize, cores: usize) -> Option<Range<usize>> {
        let parts =
            if self.partitions == 1 { 2 * cores - 1 } else { 2 * cores.div_ceil(self.partitions) };
        (core..core + self.partitions)
            .find_map(|partition| self.claim_from(partition % self.partitions, parts))
    }

    /// `tile`, and what follows it in its partition and before a tile boundary.
    pub fn with_lookahead(&self, tile: &Range<usize>) -> Range<usize> {
        let partition = self.partition((tile.start - self.range.start) / self.partition_length);
        tile.start
            ..tile.start
                + (partition.end - tile.start)
                    .min(self.tile_boundary - tile.start % self.tile_boundary)
    }

    fn partition(&self, index: usize) -> Range<usize> {
        let edge =
            |index: usize| self.range.end.min(self.range.start + index * self.partition_length);
        edge(index)..edge(index + 1)
    }

    /// Takes about one of `parts` of what is left of a partition.
    fn claim_from(&self, index: usize, parts: usize) -> Option<Range<usize>> {
        let partition = self.partition(index);
        let counter = &self.claimed[index].0;
        let mut length = 0;
        let advance = |claimed: usize| {
            let start = partition.start + claimed;
            let left = partition.len() - claimed;
            let part = (left / parts).max(1).next_multiple_of(self.multiple);
            length =
                part.min(self.max).min(left).min(self.tile_boundary - start % self.tile_boundary);
            (left > 0).then_some(claimed + length)
        };
        let claimed = fetch_update(counter, advance)?;
        Some(partition.start + claimed..partition.start + claimed + length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_cover_the_range_once_and_respect_every_bound() {
        let cases =
            [(0, 1, 1, 1, 1), (1000, 8, 64, 100, 2), (77, 16, 5, 1000, 3), (960, 64, 192, 192, 11)];
        for (end, multiple, max, tile_boundary, cores) in cases {
            // In one partition or in many, and with one core at work or all of them.
            for (partitions, working) in [(1, cores), (cores, cores), (cores, 1)] {
                let tiles = Tiles::new(end)
                    .sized(multiple, max)
                    .with_boundary(tile_boundary)
                    .partitioned(partitions);
                let mut claims = [0; 1000];
                let mut turns = (0..working).cycle();
                while let Some(tile) = tiles.claim(turns.next().unwrap(), cores) {
                    let lookahead = tiles.with_lookahead(&tile);
                    assert!((1..=max).contains(&tile.len()));
                    assert!(
                        lookahead.start == tile.start && (tile.end..=end).contains(&lookahead.end)
                    );
                    assert_eq!(
                        lookahead.start / tile_boundary,
                        (lookahead.end - 1) / tile_boundary
                    );
                    claims[tile].iter_mut().for_each(|count| *count += 1);
                }
                assert!((0..1000).all(|at| claims[at] == usize::from(at < end)));
            }
        }
    }
}
