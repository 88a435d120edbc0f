//! A sequence's state part by part, for a prefix cache that stores and loads single blocks.

use std::ops::Range;

use super::state::{self, StatePage, StatePart};
use super::{Engine, EngineError, SequenceId};

impl Engine {
    /// The pages of one part of a sequence's state, on all of this machine's chips. `None` if the
    /// sequence does not hold that part.
    pub fn part_pages(&self, sequence: SequenceId, part: StatePart) -> Option<Vec<StatePage>> {
        let model = &self.models[sequence.model];
        let index = model.sequences.page_of(sequence.slot, part)?;
        Some(state::part_pages(&model.state, part, index))
    }

    /// The sizes of those pages, which are alike for every sequence and block.
    pub fn part_sizes(&self, model: usize, part: StatePart) -> Vec<usize> {
        state::part_pages(&self.models[model].state, part, 0).iter().map(|it| it.bytes).collect()
    }

    /// The blocks in the sliding window of the token that follows `length` others. Empty for a model
    /// without one.
    pub fn window_at(&self, model: usize, length: usize) -> Range<usize> {
        self.models[model].sequences.window_at(length)
    }

    /// The length up to which one step can extend a sequence, and leave all of the blocks that it
    /// writes in the window pool.
    pub fn window_pool_reach(&self, sequence: SequenceId) -> usize {
        self.models[sequence.model].sequences.window_pool_reach(sequence.slot)
    }

    /// Appends `tokens` to a sequence with no step. The caller then writes its recurrent state and,
    /// from the block of the first new token on, its full-attention blocks and those of its
    /// [window](Self::window_at). If it cannot, it rolls back to before that block.
    pub fn append_tokens(
        &mut self,
        sequence: SequenceId,
        tokens: &[u32],
    ) -> Result<(), EngineError> {
        self.models[sequence.model].sequences.append_tokens(sequence.slot, tokens)
    }
}
