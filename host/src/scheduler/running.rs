//! The state of an admitted request.

use super::draft::DraftTree;
use super::ngram::NgramIndex;
use super::prefix_cache::KnownPrefix;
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
    pub highest_token: u32,
    /// What the target model's sequence holds of them.
    pub in_target: KnownPrefix,
    /// The same for the draft model's.
    pub in_draft: KnownPrefix,
    pub ngrams: NgramIndex,
    /// Prompt tokens that the prefix cache held.
    pub cached_tokens: usize,
    /// Another sequence, from which the next step copies them.
    pub prefix_source: Option<SequenceSlot>,
    /// Prompt tokens that an earlier request had too.
    pub shared_tokens: usize,
    /// The draft tokens of the last step. Each node has a row of logits.
    pub tree: DraftTree,
    /// The step's result that holds the root's logits.
    pub first_result: usize,
    /// The node of the request's last token, if its logits are still to be sampled.
    pub node: Option<usize>,
    pub finish: Option<Finish>,
}

/// A request that has left the batch, to go on later.
#[derive(Debug)]
pub(crate) struct Preempted(pub(super) Running);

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
