//! The paged KV cache of one model, as in PagedAttention: each sequence's tokens and block table,
//! and the free blocks.

use std::collections::BTreeSet;

use forebay_shared::device::SequenceRun;
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use super::error::EngineError;
use super::snapshots::Snapshots;
use super::step::{BatchEntry, SequenceId};

#[derive(Clone, Debug, Default)]
struct Sequence {
    tokens: Vec<u32>,
    blocks: Vec<u32>,
    snapshots: Snapshots,
}

#[derive(Debug)]
pub(super) struct Sequences {
    /// Indexed by sequence slot.
    slots: Vec<Sequence>,
    /// The lowest is taken first, because the plan gives low blocks the fastest placement.
    free_blocks: BTreeSet<u32>,
    /// Those that were freed since the last step. Some may have been taken again.
    freed_blocks: BTreeSet<u32>,
    context: u32,
    is_recurrent: bool,
    has_snapshots: bool,
}

impl Sequences {
    pub fn new(count: u32, context: u32, is_recurrent: bool, has_snapshots: bool) -> Self {
        let free_blocks = (0..count * context.div_ceil(KV_BLOCK_POSITIONS as u32)).collect();
        Self {
            slots: vec![Sequence::default(); count as usize],
            free_blocks,
            freed_blocks: BTreeSet::new(),
            context,
            is_recurrent,
            has_snapshots,
        }
    }

    pub fn tokens(&self, slot: u32) -> &[u32] {
        &self.slots[slot as usize].tokens
    }

    pub fn roll_back(&mut self, slot: u32, length: usize) -> usize {
        let Sequence { tokens, blocks, snapshots } = &mut self.slots[slot as usize];
        let needs_snapshot = self.is_recurrent && length < tokens.len();
        tokens.truncate(if needs_snapshot { snapshots.roll_back(length) } else { length });
        if tokens.is_empty() {
            tokens.shrink_to_fit();
        }
        for block in blocks.drain(tokens.len().div_ceil(KV_BLOCK_POSITIONS)..) {
            self.free_blocks.insert(block);
            self.freed_blocks.insert(block);
        }
        tokens.len()
    }

    /// The blocks that have been freed since the last call, and are still free.
    pub fn take_freed_blocks(&mut self) -> Vec<u32> {
        let freed = std::mem::take(&mut self.freed_blocks);
        freed.into_iter().filter(|block| self.free_blocks.contains(block)).collect()
    }

    /// The length that `roll_back` would leave.
    pub fn rollback_length(&self, slot: u32, length: usize) -> usize {
        let Sequence { tokens, snapshots, .. } = &self.slots[slot as usize];
        let needs_snapshot = self.is_recurrent && length < tokens.len();
        if needs_snapshot { snapshots.rollback_length(length) } else { length.min(tokens.len()) }
    }

    /// Where a sequence's state is: its page in each recurrent set, and its KV blocks.
    pub fn pages(&self, slot: u32) -> (u32, &[u32]) {
        let Sequence { blocks, snapshots, .. } = &self.slots[slot as usize];
        let copy = snapshots.source().map_or(0, |snapshot| 1 + snapshot as u32);
        (slot + copy * self.slots.len() as u32, blocks)
    }

    /// Replaces a sequence's tokens with no step, and so with no snapshot.
    pub fn set_tokens(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<(), EngineError> {
        self.roll_back(sequence.slot, 0);
        self.check_room(sequence.slot, tokens.len())?;
        self.extend(&BatchEntry::new(sequence, tokens, 0), &mut Vec::new());
        self.slots[sequence.slot as usize].snapshots = Snapshots::default();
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

    /// Appends tokens for which there is room, and the sequence's block table to `table`.
    pub fn extend(&mut self, entry: &BatchEntry<'_>, table: &mut Vec<u32>) -> SequenceRun {
        let slot = entry.sequence.slot;
        let count = self.slots.len() as u32;
        let Sequence { tokens, blocks, snapshots } = &mut self.slots[slot as usize];
        let page = |snapshot: Option<usize>| {
            snapshot.map_or(slot, |snapshot| slot + count * (1 + snapshot as u32))
        };
        let source = page(snapshots.take_source());
        let taken = if self.has_snapshots { snapshots.record(tokens.len(), entry) } else { None };
        let snapshot = page(taken.map(|it| it.index));
        let snapshot_rows = taken.map_or(0, |it| it.after_rows as u32);
        let first_position = tokens.len() as u32;
        let block_table = table.len() as u32;
        tokens.extend_from_slice(entry.trunk());
        let take =
            || self.free_blocks.pop_first().expect("there are blocks for every full context");
        blocks.resize_with(tokens.len().div_ceil(KV_BLOCK_POSITIONS), take);
        table.extend_from_slice(blocks);
        let rows = entry.trunk().len() as u32;
        SequenceRun { rows, first_position, slot, source, snapshot, snapshot_rows, block_table }
    }
}
