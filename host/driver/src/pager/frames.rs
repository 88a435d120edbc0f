//! Allocates the frames of a staging ring, first in, first out.
//!
//! A frame is as large as its page, so that a ring holds a few large pages or many small ones.

use std::collections::VecDeque;
use std::ops::Range;

use forebay_shared::plan::FrameRegion;

/// The same memory in the order of its addresses, with neighbours joined.
pub(super) fn merged(mut regions: Vec<FrameRegion>) -> Vec<FrameRegion> {
    regions.retain(|region| region.bytes > 0);
    regions.sort_unstable_by_key(|region| (region.bank.index(), region.offset));
    regions.dedup_by(|next, last| {
        let follows = next.bank == last.bank && next.offset == last.offset + last.bytes;
        last.bytes += if follows { next.bytes } else { 0 };
        follows
    });
    regions
}

#[derive(Debug)]
pub(super) struct FrameAllocator {
    capacity: u64,
    taken: VecDeque<Range<u64>>,
}

impl FrameAllocator {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, taken: VecDeque::new() }
    }

    /// The offset of a new frame, if there is room after the newest.
    pub fn allocate(&mut self, bytes: u64) -> Option<u64> {
        let free = match (self.taken.front(), self.taken.back()) {
            (Some(oldest), Some(newest)) if oldest.start < newest.end => {
                [newest.end..self.capacity, 0..oldest.start]
            }
            (Some(oldest), Some(newest)) => [newest.end..oldest.start, 0..0],
            _ => [0..self.capacity, 0..0],
        };
        let start = free.into_iter().find(|free| free.end - free.start >= bytes)?.start;
        self.taken.push_back(start..start + bytes);
        Some(start)
    }

    pub fn free_oldest(&mut self) {
        self.taken.pop_front();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn frames_never_overlap_and_two_always_fit_in_room_for_three(sizes in prop::collection::vec(1..=10u64, 1..200)) {
            let mut ring = FrameAllocator::new(30);
            let mut live = VecDeque::<Range<u64>>::new();
            for bytes in sizes {
                let start = loop {
                    match ring.allocate(bytes) {
                        Some(start) => break start,
                        None => {
                            prop_assert!(live.len() >= 2);
                            ring.free_oldest();
                            live.pop_front();
                        }
                    }
                };
                prop_assert!(start + bytes <= 30);
                prop_assert!(live.iter().all(|other| other.end <= start || start + bytes <= other.start));
                live.push_back(start..start + bytes);
            }
        }
    }
}
