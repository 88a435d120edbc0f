//! Chooses where a sequence takes snapshots of its recurrent state (DeltaNet, convolutions), which
//! cannot be truncated as a KV cache can.
//!
//! A sequence rolls back for two reasons, and each has a snapshot: speculative decoding has rejected
//! a draft token, or the next prompt diverges from this one near its end.

use forebay_planner::graph::RECURRENT_SNAPSHOTS;

use super::step::BatchEntry;

const BEFORE_DRAFT_TOKENS: usize = 0;
const IN_PROMPT: usize = 1;

/// Chat templates end a prompt with a few tokens that they write otherwise in the next turn.
const PROMPT_TAIL: usize = 16;

/// A snapshot that a step takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Snapshot {
    /// Which of the sequence's snapshots it overwrites.
    pub index: usize,
    /// How many of the sequence's rows in the step it has seen.
    pub after_rows: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Snapshots {
    /// The tokens that each snapshot has seen; 0 if it is unused.
    lengths: [usize; RECURRENT_SNAPSHOTS],
    /// The snapshot that holds the state, from a rollback until the next step.
    source: Option<usize>,
}

impl Snapshots {
    /// Goes back to the last snapshot within `length` tokens, or to the start. Returns its length.
    pub fn roll_back(&mut self, length: usize) -> usize {
        self.lengths = self.lengths.map(|seen| if seen <= length { seen } else { 0 });
        let used = (0..RECURRENT_SNAPSHOTS).filter(|&snapshot| self.lengths[snapshot] > 0);
        self.source = used.max_by_key(|&snapshot| self.lengths[snapshot]);
        self.source.map_or(0, |snapshot| self.lengths[snapshot])
    }

    /// The length that `roll_back` would return.
    pub fn rollback_length(&self, length: usize) -> usize {
        self.clone().roll_back(length)
    }

    pub fn source(&self) -> Option<usize> {
        self.source
    }

    pub fn take_source(&mut self) -> Option<usize> {
        self.source.take()
    }

    /// The snapshot that `entry` takes in a sequence of `length` tokens.
    pub fn record(&mut self, length: usize, entry: &BatchEntry<'_>) -> Option<Snapshot> {
        let (snapshot, rows_after) = match entry.outputs {
            // With chunks this short, the chunk that follows has to serve as the tail.
            0 if entry.tokens.len() <= PROMPT_TAIL => (IN_PROMPT, 0),
            0 | 1 => (IN_PROMPT, PROMPT_TAIL),
            outputs => (BEFORE_DRAFT_TOKENS, outputs - 1),
        };
        let rows = entry.tokens.len().checked_sub(rows_after).filter(|&rows| rows > 0)?;
        self.lengths[snapshot] = length + rows;
        Some(Snapshot { index: snapshot, after_rows: rows })
    }
}
