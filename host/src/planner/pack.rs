//! Gives offsets to blocks whose lives are known, so that no two that live at once overlap.

use std::cmp::Reverse;
use std::ops::Range;

/// A block that is live during `life`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Block {
    pub life: Range<u32>,
    pub bytes: u64,
}

impl Block {
    fn meets(&self, other: &Self) -> bool {
        self.life.start < other.life.end && other.life.start < self.life.end
    }
}

/// The most blocks, and the most bytes, that are live at one time.
pub(super) fn lower_bound(blocks: &[Block]) -> (u32, u64) {
    let mut events: Vec<_> = blocks
        .iter()
        .flat_map(|block| {
            [(block.life.start, true, block.bytes), (block.life.end, false, block.bytes)]
        })
        .collect();
    events.sort_unstable();
    let (mut live, mut most) = ((0, 0), (0, 0));
    for (_, is_birth, bytes) in events {
        live = if is_birth { (live.0 + 1, live.1 + bytes) } else { (live.0 - 1, live.1 - bytes) };
        most = (most.0.max(live.0), most.1.max(live.1));
    }
    most
}

/// Takes the blocks in `order` and puts each as low as it can go. One that would end above
/// `capacity` gets no offset.
pub(super) fn first_fit(blocks: &[Block], order: &[usize], capacity: u64) -> Vec<Option<u64>> {
    let mut offsets = vec![None; blocks.len()];
    let mut by_offset: Vec<(u64, &Block)> = Vec::with_capacity(order.len());
    for &index in order {
        let (block, mut offset) = (&blocks[index], 0);
        for (start, other) in by_offset.iter().filter(|(_, other)| other.meets(block)) {
            if offset + block.bytes <= *start {
                break;
            }
            offset = offset.max(start + other.bytes);
        }
        if offset + block.bytes <= capacity {
            by_offset
                .insert(by_offset.partition_point(|(start, _)| *start <= offset), (offset, block));
            offsets[index] = Some(offset);
        }
    }
    offsets
}

/// The offsets of all blocks, and the memory that they take.
pub(super) fn pack(blocks: &[Block]) -> (Vec<u64>, u64) {
    let by_size = |block: &Block| (block.bytes, block.life.len() as u64);
    let by_length = |block: &Block| (block.life.len() as u64, block.bytes);
    let packings = [by_size, by_length].map(|rank| {
        let mut order: Vec<_> = (0..blocks.len()).collect();
        order.sort_by_key(|&index| Reverse(rank(&blocks[index])));
        let offsets: Vec<_> = first_fit(blocks, &order, u64::MAX).into_iter().flatten().collect();
        let ends = offsets.iter().zip(blocks).map(|(offset, block)| offset + block.bytes);
        let height = ends.max().unwrap_or(0);
        (offsets, height)
    });
    packings.into_iter().min_by_key(|(_, height)| *height).unwrap_or_default()
}
