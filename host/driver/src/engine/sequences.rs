//! The paged KV cache of one model, as in PagedAttention: each sequence's tokens and block tables,
//! and the free blocks.

use std::collections::BTreeSet;
use std::ops::Range;

use forebay_shared::device::SequenceRun;
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use super::block_pool::BlockPool;
use super::error::EngineError;
use super::snapshots::Snapshots;
use super::state::{BlockPages, StatePart};
use super::step::{BatchEntry, StepInput};
use super::window::{HeldBlocks, Windows};

#[derive(Clone, Debug, Default)]
struct Sequence {
    tokens: Vec<u32>,
    blocks: Vec<u32>,
    /// In the layers with a sliding window.
    window_blocks: HeldBlocks,
    snapshots: Snapshots,
}

#[derive(Debug)]
pub(super) struct Sequences {
    /// Indexed by sequence slot.
    slots: Vec<Sequence>,
    pool: BlockPool,
    /// `None` if no layer has a sliding window.
    windows: Option<Windows>,
    context: u32,
    is_recurrent: bool,
    has_snapshots: bool,
}

impl Sequences {
    pub fn new(
        count: u32,
        context: u32,
        windows: Option<Windows>,
        is_recurrent: bool,
        has_snapshots: bool,
    ) -> Self {
        Self {
            slots: vec![Sequence::default(); count as usize],
            pool: BlockPool::new(count * context.div_ceil(KV_BLOCK_POSITIONS as u32)),
            windows,
            context,
            is_recurrent,
            has_snapshots,
        }
    }

    pub fn tokens(&self, slot: u32) -> &[u32] {
        &self.slots[slot as usize].tokens
    }

    pub fn roll_back(&mut self, slot: u32, length: usize) -> usize {
        let length = self.rollback_length(slot, length);
        let Sequence { tokens, blocks, window_blocks, snapshots } = &mut self.slots[slot as usize];
        if self.is_recurrent && length < tokens.len() {
            snapshots.roll_back(length);
        }
        tokens.truncate(length);
        if tokens.is_empty() {
            tokens.shrink_to_fit();
        }
        let kept = length.div_ceil(KV_BLOCK_POSITIONS);
        blocks.drain(kept..).for_each(|block| self.pool.free(block));
        self.windows.iter_mut().for_each(|windows| windows.truncate(window_blocks, kept));
        length
    }

    /// Tells a step of the blocks that have been freed since the last one, and are still free.
    pub fn report_freed(&mut self, input: &mut StepInput) {
        input.freed_blocks = self.pool.take_freed();
        input.freed_window_blocks = self.windows.iter_mut().flat_map(Windows::take_freed).collect();
    }

    /// The length that `roll_back` would leave: the longest that has both its recurrent state and
    /// its sliding window.
    pub fn rollback_length(&self, slot: u32, length: usize) -> usize {
        let Sequence { tokens, window_blocks, snapshots, .. } = &self.slots[slot as usize];
        let mut length = length.min(tokens.len());
        loop {
            if self.is_recurrent && length < tokens.len() {
                length = snapshots.rollback_length(length);
            }
            match self.windows.as_ref().map(|it| it.rollback_length(window_blocks, length)) {
                Some(shorter) if shorter < length => length = shorter,
                _ => return length,
            }
        }
    }

    pub fn snapshot_windows_at(&mut self, slot: u32, lengths: &[usize]) {
        lengths.clone_into(&mut self.slots[slot as usize].window_blocks.snapshots);
    }

    pub fn window_snapshots(&self, slot: u32) -> &[usize] {
        &self.slots[slot as usize].window_blocks.snapshots
    }

    pub fn window_at(&self, length: usize) -> Range<usize> {
        self.windows.as_ref().map_or(0..0, |windows| windows.needed_at(length))
    }

    pub fn window_pool_reach(&self, slot: u32) -> usize {
        let Sequence { tokens, window_blocks, .. } = &self.slots[slot as usize];
        self.windows.as_ref().map_or(usize::MAX, |it| it.reach(window_blocks, tokens.len()))
    }

    /// The blocks that its sliding-window layers hold, unless that is all of them.
    pub fn window_blocks(&self, slot: u32) -> Option<BTreeSet<usize>> {
        let Sequence { blocks, window_blocks, .. } = &self.slots[slot as usize];
        let held: BTreeSet<_> = window_blocks.blocks().collect();
        (self.windows.is_some() && held.len() < blocks.len()).then_some(held)
    }

    /// Where a sequence's state is: its page in each recurrent set, and its KV blocks.
    pub fn pages(&self, slot: u32) -> (u32, impl Iterator<Item = BlockPages>) {
        let Sequence { blocks, window_blocks, snapshots, .. } = &self.slots[slot as usize];
        let copy = snapshots.source().map_or(0, |snapshot| 1 + snapshot as u32);
        let pages = |(block, &full)| BlockPages { full, window: window_blocks.page(block) };
        (slot + copy * self.slots.len() as u32, blocks.iter().enumerate().map(pages))
    }

    /// The number of a part's page in each of its sets, if the sequence holds it.
    pub fn page_of(&self, slot: u32, part: StatePart) -> Option<u32> {
        let Sequence { blocks, window_blocks, .. } = &self.slots[slot as usize];
        match part {
            StatePart::FullAttention { block } => blocks.get(block).copied(),
            StatePart::SlidingWindow { block } => window_blocks.page(block),
            StatePart::Recurrent => Some(self.pages(slot).0),
        }
    }

    /// Appends tokens with no step. Of their blocks, the sliding-window layers get only the last
    /// window's. Earlier snapshots stay valid.
    pub fn append_tokens(&mut self, slot: u32, new_tokens: &[u32]) -> Result<(), EngineError> {
        self.check_room(slot, new_tokens.len())?;
        let Sequence { tokens, blocks, window_blocks, snapshots } = &mut self.slots[slot as usize];
        snapshots.take_source();
        let first = tokens.len() / KV_BLOCK_POSITIONS;
        tokens.extend_from_slice(new_tokens);
        blocks.resize_with(tokens.len().div_ceil(KV_BLOCK_POSITIONS), || self.pool.take());
        if let Some(windows) = &mut self.windows {
            windows.truncate(window_blocks, first);
            windows.extend(window_blocks, blocks, first.max(windows.needed_at(tokens.len()).start));
        }
        Ok(())
    }

    /// Replaces a sequence's tokens with no step, and so with no snapshot. Its sliding-window layers
    /// get the last of the blocks that are `in_window`, as many as they have room for.
    pub fn set_tokens(
        &mut self,
        slot: u32,
        new_tokens: &[u32],
        in_window: impl Fn(&usize) -> bool,
    ) -> Result<(), EngineError> {
        self.roll_back(slot, 0);
        self.check_room(slot, new_tokens.len())?;
        let Sequence { tokens, blocks, window_blocks, snapshots } = &mut self.slots[slot as usize];
        *snapshots = Snapshots::default();
        tokens.extend_from_slice(new_tokens);
        blocks.resize_with(tokens.len().div_ceil(KV_BLOCK_POSITIONS), || self.pool.take());
        if let Some(windows) = &mut self.windows {
            windows.hold(
                window_blocks,
                blocks,
                &Vec::from_iter((0..blocks.len()).filter(in_window)),
            );
        }
        Ok(())
    }

    pub fn check_room(&self, slot: u32, more: usize) -> Result<(), EngineError> {
        let tokens = self.tokens(slot).len() + more;
        let context = self.context;
        if tokens > context as usize {
            Err(EngineError::ContextFull { tokens, context })
        } else {
            Ok(())
        }
    }

    /// Appends tokens for which there is room, and the sequence's block tables to the step's.
    pub fn extend(&mut self, entry: &BatchEntry<'_>, input: &mut StepInput) -> SequenceRun {
        let slot = entry.sequence.slot;
        let count = self.slots.len() as u32;
        let Sequence { tokens, blocks, window_blocks, snapshots } = &mut self.slots[slot as usize];
        let page = |snapshot: Option<usize>| {
            snapshot.map_or(slot, |snapshot| slot + count * (1 + snapshot as u32))
        };
        let source = page(snapshots.take_source());
        let taken = if self.has_snapshots { snapshots.record(tokens.len(), entry) } else { None };
        let snapshot = page(taken.map(|it| it.index));
        let snapshot_rows = taken.map_or(0, |it| it.after_rows as u32);
        let first_position = tokens.len() as u32;
        let block_table = input.blocks.len() as u32;
        tokens.extend_from_slice(entry.trunk());
        let first_new = blocks.len();
        blocks.resize_with(tokens.len().div_ceil(KV_BLOCK_POSITIONS), || self.pool.take());
        input.blocks.extend_from_slice(blocks);
        if let Some(windows) = &mut self.windows {
            let table = windows.extend(window_blocks, blocks, first_new);
            input.window_blocks.extend(table.into_iter().filter(|_| windows.has_pool()));
        }
        let rows = entry.trunk().len() as u32;
        SequenceRun { rows, first_position, slot, source, snapshot, snapshot_rows, block_table }
    }
}
