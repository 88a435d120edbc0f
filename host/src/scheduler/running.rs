//! The state of an admitted request.

use std::ops::Range;

use super::disk_tier::OnDisk;
use super::draft::DraftTree;
use super::mtp::Followed;
use super::ngram::NgramIndex;
use super::prefix_cache::KnownPrefix;
use super::request::{Finish, Request};
use super::slot::SequenceSlot;
use crate::sampler::Chain;

#[derive(Debug)]
pub(crate) struct Running {
    pub(super) slot: SequenceSlot,
    /// Its logit bias and processors have moved to the chain.
    pub(super) request: Request,
    pub(super) chain: Chain,
    /// The prompt, then the answer.
    pub(super) tokens: Vec<u32>,
    pub(super) highest_token: u32,
    /// What the target model's sequence holds of them.
    pub(super) in_target: KnownPrefix,
    /// The same for the draft model's.
    pub(super) in_draft: KnownPrefix,
    pub(super) in_mtp_head: Followed,
    pub(super) ngrams: NgramIndex,
    /// Prompt tokens that the prefix cache held.
    pub cached_tokens: usize,
    /// Another sequence, from which the next step copies them.
    pub(super) prefix_source: Option<SequenceSlot>,
    /// Where later requests are likely to diverge from it.
    pub(super) shared_tokens: usize,
    pub(super) on_disk: OnDisk,
    /// Whether a step has reached the end of the prompt.
    pub(super) is_prefilled: bool,
    /// The indices of the prompt's tokens whose scores are still to be handed out.
    pub(super) unscored: Range<usize>,
    /// The step's results that hold the logits for the first of those.
    pub(super) score_results: Range<usize>,
    /// Whether it sits out steps, since another request scores the same tokens or has done so.
    pub(super) is_waiting: bool,
    /// The tokens that it has handed out since the last step with no row of logits.
    pub(super) rowless_tokens: usize,
    /// The draft tokens of the last step. Each node has a row of logits.
    pub(super) tree: DraftTree,
    /// The step's result that holds the root's logits.
    pub(super) first_result: usize,
    /// The node of the request's last token, if its logits are still to be sampled.
    pub(super) node: Option<usize>,
    pub finish: Option<Finish>,
}

/// A request that has left the batch, to go on later.
#[derive(Debug)]
pub(crate) struct Preempted(pub(super) Box<Running>);

impl Preempted {
    pub fn state(&self) -> &Running {
        &self.0
    }
}

impl Running {
    /// The tokens that it has yielded so far.
    pub fn answer(&self) -> &[u32] {
        let stop_tokens = usize::from(self.finish == Some(Finish::StopToken));
        &self.tokens[self.request.prompt.len()..self.tokens.len() - stop_tokens]
    }

    pub(super) fn generated_tokens(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// How many more tokens it may generate. A prompt that fills the context still yields one.
    pub(super) fn tokens_left(&self, context: usize) -> usize {
        let max = (context - self.request.prompt.len()).max(1).min(self.request.max_tokens);
        max - self.generated_tokens()
    }

    pub(super) fn is_scoring(&self) -> bool {
        !self.unscored.is_empty()
    }

    /// Whether its next rows are prefill. Scores that were not taken bring it back into its prompt.
    pub(super) fn is_in_prompt(&self) -> bool {
        !self.is_prefilled || self.is_scoring()
    }

    /// Whether the next step computes any of its tokens.
    pub(super) fn is_active(&self) -> bool {
        self.finish.is_none() && !self.is_waiting
    }

    /// The tokens before the one that it hands out next. The last of them needs logits.
    pub(super) fn context(&self) -> &[u32] {
        if self.is_scoring() { &self.tokens[..self.unscored.start] } else { &self.tokens }
    }

    /// Ends it if it has nothing more to hand out.
    pub(super) fn update_finish(&mut self, context: usize) {
        self.finish = match self.tokens_left(context) {
            _ if self.is_scoring() => None,
            _ if self.chain.is_finished() => Some(Finish::Processor),
            0 if self.generated_tokens() == self.request.max_tokens => Some(Finish::MaxTokens),
            0 => Some(Finish::ContextFull),
            _ => None,
        };
    }

    /// Forgets the last step's logits and draft tokens.
    pub(super) fn discard_results(&mut self) {
        self.node = None;
        self.tree = DraftTree::default();
        self.score_results = 0..0;
        self.rowless_tokens = 0;
    }
}
