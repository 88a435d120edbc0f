//! Divides the expert cache into places, each for all the pages of one expert.
//!
//! A file may quantize its layers differently, so each size of expert has a shelf of its own.

use std::ops::Range;

/// Places that are kept for guesses, so that a wrong one evicts nothing.
const MOST_SPARES: usize = 4;
/// A shelf gives up one place in this many for them.
const PLACES_PER_SPARE: usize = 16;

#[derive(Debug)]
pub(super) struct Shelf {
    /// The offsets of the places that hold nothing, the lowest last.
    pub free: Vec<u64>,
    /// The experts that the device can see.
    pub held: Vec<usize>,
    /// The most of those.
    pub capacity: usize,
}

impl Shelf {
    /// Whether a guess can have a place without taking one from an expert that is chosen.
    pub fn has_spare(&self) -> bool {
        self.free.len() > self.capacity.saturating_sub(self.held.len())
    }
}

/// A shelf for each of `kinds`: so many experts, of so many bytes each. All hold about the same share
/// of their experts.
pub(super) fn divide(mut cache: Range<u64>, kinds: &[(usize, u64)]) -> Vec<Shelf> {
    let mut wanted: u128 =
        kinds.iter().map(|&(experts, bytes)| experts as u128 * u128::from(bytes)).sum();
    let shelf = |&(experts, bytes): &(usize, u64)| {
        let share = u128::from(cache.end - cache.start) * experts as u128 / wanted;
        let places = (share as usize).min(experts);
        let free = (0..places as u64).rev().map(|place| cache.start + place * bytes).collect();
        cache.start += places as u64 * bytes;
        wanted -= experts as u128 * u128::from(bytes);
        let spares = if places == experts { 0 } else { MOST_SPARES.min(places / PLACES_PER_SPARE) };
        Shelf { free, held: Vec::new(), capacity: places - spares }
    };
    kinds.iter().map(shelf).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_lie_apart_inside_the_cache_and_in_proportion() {
        let kinds = [(100, 30), (300, 10), (2, 5000)];
        let shelves = divide(64..4064, &kinds);
        assert_eq!(shelves.iter().map(|shelf| shelf.free.len()).collect::<Vec<_>>(), [25, 75, 0]);
        let mut end = 64;
        for (shelf, (_, bytes)) in shelves.iter().zip(kinds) {
            for &place in shelf.free.iter().rev() {
                assert!(end <= place && place + bytes <= 4064);
                end = place + bytes;
            }
        }
    }
}
