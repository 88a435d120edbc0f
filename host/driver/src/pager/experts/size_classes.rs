//! Divides the expert cache into cache slots, each for all the pages of one expert.
//!
//! A file may quantize its layers differently, so each size of expert is a size class with cache
//! slots of its own.

use std::ops::Range;

/// Cache slots that are kept for prefetch, so that a wrong one evicts nothing.
const MAX_PREFETCH_SLOTS: usize = 4;
/// A size class gives up one cache slot in this many for them.
const SLOTS_PER_PREFETCH_SLOT: usize = 16;

#[derive(Debug)]
pub(super) struct SizeClass {
    /// The offsets of the cache slots that hold nothing, the lowest last.
    pub free: Vec<u64>,
    /// The experts that the device can see.
    pub held: Vec<usize>,
    /// The most of those.
    pub capacity: usize,
}

impl SizeClass {
    /// Whether a prefetch can have a cache slot without taking one from an expert that is chosen.
    pub fn has_prefetch_slot(&self) -> bool {
        self.free.len() > self.capacity.saturating_sub(self.held.len())
    }
}

/// A size class for each of `kinds`: so many experts, of so many bytes each. All hold about the
/// same share of their experts.
pub(super) fn divide(mut cache: Range<u64>, kinds: &[(usize, u64)]) -> Vec<SizeClass> {
    let mut wanted: u128 =
        kinds.iter().map(|&(experts, bytes)| experts as u128 * u128::from(bytes)).sum();
    let size_class = |&(experts, bytes): &(usize, u64)| {
        let share = u128::from(cache.end - cache.start) * experts as u128 / wanted;
        let cache_slots = (share as usize).min(experts);
        let free = (0..cache_slots as u64)
            .rev()
            .map(|cache_slot| cache.start + cache_slot * bytes)
            .collect();
        cache.start += cache_slots as u64 * bytes;
        wanted -= experts as u128 * u128::from(bytes);
        let prefetch_slots = if cache_slots == experts {
            0
        } else {
            MAX_PREFETCH_SLOTS.min(cache_slots / SLOTS_PER_PREFETCH_SLOT)
        };
        SizeClass { free, held: Vec::new(), capacity: cache_slots - prefetch_slots }
    };
    kinds.iter().map(size_class).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cache_slots_lie_apart_inside_the_cache_and_in_proportion() {
        let kinds = [(100, 30), (300, 10), (2, 5000)];
        let size_classes = divide(64..4064, &kinds);
        assert_eq!(
            size_classes.iter().map(|size_class| size_class.free.len()).collect::<Vec<_>>(),
            [25, 75, 0]
        );
        let mut end = 64;
        for (size_class, (_, bytes)) in size_classes.iter().zip(kinds) {
            for &cache_slot in size_class.free.iter().rev() {
                assert!(end <= cache_slot && cache_slot + bytes <= 4064);
                end = cache_slot + bytes;
            }
        }
    }
}
