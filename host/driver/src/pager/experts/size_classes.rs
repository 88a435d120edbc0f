//! Divides the expert cache into cache slots, each for all the pages of one expert.
//!
//! A file may quantize its layers differently, so each size of expert is a size class with cache
//! slots of its own.

use forebay_shared::device::Frame;
use forebay_shared::plan::FrameRegion;

/// Cache slots that are kept for prefetch, so that a wrong one evicts nothing.
const MAX_PREFETCH_SLOTS: usize = 4;
/// A size class gives up one cache slot in this many for them.
const SLOTS_PER_PREFETCH_SLOT: usize = 16;

#[derive(Debug, Default)]
pub(super) struct SizeClass {
    /// How many of the chip's experts have this size.
    pub experts: usize,
    pub slot_bytes: u64,
    /// The cache slots that hold nothing. The last is taken first.
    pub free: Vec<Frame>,
    /// The experts that the device can see.
    pub held: Vec<usize>,
    /// How many cache slots it has, free or not.
    slots: usize,
}

impl SizeClass {
    /// The most experts that it holds, without its spare cache slots.
    pub fn capacity(&self) -> usize {
        if self.slots == self.experts {
            return self.slots;
        }
        self.slots - MAX_PREFETCH_SLOTS.min(self.slots / SLOTS_PER_PREFETCH_SLOT)
    }

    /// Whether a prefetch can have a cache slot without taking one from an expert that is chosen.
    pub fn has_prefetch_slot(&self) -> bool {
        self.free.len() > self.capacity().saturating_sub(self.held.len())
    }

    pub fn add_slot(&mut self, frame: Frame) {
        self.free.push(frame);
        self.slots += 1;
    }

    /// The cache slot must be free.
    pub fn remove_slot(&mut self, frame: Frame) {
        let index = self.free.iter().position(|&free| free == frame);
        self.free.remove(index.expect("a cache slot is vacated before it is removed"));
        self.slots -= 1;
    }
}

/// Where a cache slot lies, and whose it is.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlotExtent {
    pub frame: Frame,
    pub bytes: u64,
    pub size_class: usize,
}

/// Cuts `memory` into cache slots. Both are in the order of their addresses.
///
/// Sequences take KV blocks from the lowest address up. So the size classes take turns from the
/// highest down, and hold about the same share of their experts in whatever is left.
pub(super) fn divide(memory: &[FrameRegion], size_classes: &[SizeClass]) -> Vec<SlotExtent> {
    let mut counts = vec![0; size_classes.len()];
    let mut slots = Vec::new();
    for region in memory.iter().rev() {
        let mut room = region.bytes;
        while let Some(size_class) = neediest(size_classes, &counts, room) {
            let bytes = size_classes[size_class].slot_bytes;
            room -= bytes;
            counts[size_class] += 1;
            let frame = Frame { bank: region.bank, offset: region.offset + room };
            slots.push(SlotExtent { frame, bytes, size_class });
        }
    }
    slots.reverse();
    slots
}

/// Of the size classes whose next cache slot fits in `room`, the one with the least share.
fn neediest(size_classes: &[SizeClass], counts: &[usize], room: u64) -> Option<usize> {
    let share = |index: usize| (counts[index] + 1) as f64 / size_classes[index].experts as f64;
    (0..size_classes.len())
        .filter(|&index| size_classes[index].slot_bytes <= room && share(index) <= 1.0)
        .min_by(|&a, &b| share(a).total_cmp(&share(b)))
}

#[cfg(test)]
mod tests {
    use forebay_shared::program::Bank;

    use super::*;

    #[test]
    fn cache_slots_lie_apart_inside_the_cache_and_in_proportion() {
        let size_classes = [(100, 30), (300, 10), (2, 5000)]
            .map(|(experts, slot_bytes)| SizeClass { experts, slot_bytes, ..SizeClass::default() });
        let memory = [(64, 1205), (2000, 2400)].map(|(offset, bytes)| FrameRegion {
            bank: Bank::HBM,
            offset,
            bytes,
        });
        let slots = divide(&memory, &size_classes);
        let counts_from = |offset| {
            let above = slots.iter().filter(|slot| slot.frame.offset >= offset);
            [0, 1, 2].map(|index| above.clone().filter(|slot| slot.size_class == index).count())
        };
        assert_eq!([counts_from(0), counts_from(2000)], [[60, 180, 0], [40, 120, 0]]);
        let mut end = 0;
        for slot in &slots {
            let start = slot.frame.offset;
            assert!(end <= start);
            end = start + size_classes[slot.size_class].slot_bytes;
            assert!(memory.iter().any(|it| it.offset <= start && end <= it.offset + it.bytes));
        }
    }
}
