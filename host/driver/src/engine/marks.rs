//! Chooses where a sequence keeps copies of its recurrent state, which cannot be wound back.
//!
//! Sequences are cut back for two reasons, and each has a mark: a guess was wrong, or the next
//! prompt parts from this one near its end.

use forebay_planner::graph::RECURRENT_MARKS;

use super::Feed;

const BEFORE_GUESSES: usize = 0;
const IN_PROMPT: usize = 1;

/// Chat templates end a prompt with a few tokens that they write otherwise in the next turn.
const PROMPT_TAIL: usize = 16;

#[derive(Clone, Debug, Default)]
pub(super) struct Marks {
    /// The tokens that each mark has seen; 0 if it is unused.
    lengths: [usize; RECURRENT_MARKS],
    /// The mark that holds the state, from a cut until the next step.
    source: Option<usize>,
}

impl Marks {
    /// Goes back to the last mark within `length` tokens, or to the start. Returns its length.
    pub fn go_back(&mut self, length: usize) -> usize {
        self.lengths = self.lengths.map(|marked| if marked <= length { marked } else { 0 });
        let used = (0..RECURRENT_MARKS).filter(|&mark| self.lengths[mark] > 0);
        self.source = used.max_by_key(|&mark| self.lengths[mark]);
        self.source.map_or(0, |mark| self.lengths[mark])
    }

    /// The length that `go_back` would return.
    pub fn reach(&self, length: usize) -> usize {
        self.clone().go_back(length)
    }

    pub fn source(&self) -> Option<usize> {
        self.source
    }

    pub fn take_source(&mut self) -> Option<usize> {
        self.source.take()
    }

    /// The mark that a feed after `length` tokens leaves, and after how many of its rows.
    pub fn leave(&mut self, length: usize, feed: &Feed<'_>) -> Option<(usize, usize)> {
        let (mark, unmarked) = match feed.outputs {
            // With chunks this short, the chunk that follows has to serve as the tail.
            0 if feed.tokens.len() <= PROMPT_TAIL => (IN_PROMPT, 0),
            0 | 1 => (IN_PROMPT, PROMPT_TAIL),
            outputs => (BEFORE_GUESSES, outputs - 1),
        };
        let rows = feed.tokens.len().checked_sub(unmarked).filter(|&rows| rows > 0)?;
        self.lengths[mark] = length + rows;
        Some((mark, rows))
    }
}
