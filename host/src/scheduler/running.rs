//! The state of an admitted request.

use std::collections::VecDeque;
use std::ops::Range;

use super::draft::DraftToken;
use super::request::{Finish, Request};
use super::slot::SequenceSlot;
use crate::sampler::Sampler;

#[derive(Debug)]
pub(super) struct Running {
    pub slot: SequenceSlot,
    pub request: Request,
    pub sampler: Sampler,
    /// The prompt, then the answer.
    pub tokens: Vec<u32>,
    /// Prompt tokens that the prefix cache held.
    pub cached_tokens: usize,
    /// Another sequence, from which the next step copies them.
    pub prefix_source: Option<SequenceSlot>,
    /// This request's rows of logits from the last step that are still to be sampled.
    pub results: Range<usize>,
    /// Each of those rows but the first is valid only if its draft token is accepted.
    pub draft_tokens: VecDeque<DraftToken>,
    pub finish: Option<Finish>,
}

impl Running {
    pub fn generated_tokens(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// How many more tokens it may generate. A prompt that fills the context still yields one.
    pub fn tokens_left(&self, context: usize) -> usize {
        let max = (context - self.request.prompt.len()).max(1).min(self.request.max_tokens);
        max - self.generated_tokens()
    }
}
