//! Scoring prompts that share a prefix, such as one context with several endings.
//!
//! The KV cache does not hold a prefix's scores, so the last prompt's are kept beside it. A request
//! that wants the same scores or the same context as an earlier one waits for that one, and then
//! copies its KV cache.

use forebay_driver::engine::Engine;

use super::request::Scoring;
use super::running::Running;
use super::slot::TARGET_MODEL;
use crate::sampler::{Token, TokenKind};

/// The heap of a session's [`ScoreCache`]. It holds 6,553 tokens with one alternative each.
pub(crate) const SCORE_CACHE_BYTES: usize = 128 << 10;
/// A shared context that is shorter than this is not worth a step's wait.
const MIN_AWAITED_TOKENS: usize = 16;

/// The scores of the last prompt that was scored from its start, as far as they fit.
#[derive(Debug, Default)]
pub(super) struct ScoreCache {
    max_bytes: usize,
    top_k: usize,
    tokens: Vec<u32>,
    /// For each token but the first: its own logprob, then its `top_k` alternatives.
    scores: Vec<(u32, f32)>,
}

impl ScoreCache {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, ..Self::default() }
    }

    /// The index of the first token, of those that `scoring` asks for, whose score it lacks.
    pub fn first_missing(&self, prompt: &[u32], scoring: Scoring) -> usize {
        let known = if scoring.top_k == self.top_k { shared(&self.tokens, prompt) } else { 0 };
        known.max(scoring.first)
    }

    /// The scored token at `index` of `prompt`, which is not 0.
    pub fn get(&self, prompt: &[u32], index: usize, top_k: usize) -> Option<Token> {
        if !self.holds(&prompt[..=index], top_k) {
            return None;
        }
        let (&(id, logprob), top) = self.scores.chunks(1 + top_k).nth(index - 1)?.split_first()?;
        Some(Token { id, kind: TokenKind::Prompt, logprob: Some(logprob), top: top.to_vec() })
    }

    /// Keeps the score of the token after `context`, if it has those before it.
    pub fn insert(&mut self, context: &[u32], token: &Token) {
        let top_k = token.top.len();
        let capacity = self.capacity(top_k);
        if context.len() >= capacity {
            return;
        }
        if let &[first] = context {
            *self = Self { top_k, ..Self::new(self.max_bytes) };
            self.tokens.reserve_exact(capacity);
            self.scores.reserve_exact(capacity * (1 + top_k));
            self.tokens.push(first);
        }
        if let Some(logprob) = token.logprob.filter(|_| self.holds(context, top_k)) {
            self.tokens.truncate(context.len());
            self.scores.truncate((context.len() - 1) * (1 + top_k));
            self.tokens.push(token.id);
            self.scores.push((token.id, logprob));
            self.scores.extend(&token.top);
        }
    }

    /// Whether `running` had better sit out the next step. `earlier` were admitted before it.
    pub fn should_wait(&self, engine: &Engine, running: &Running, earlier: &[Running]) -> bool {
        let Some(Scoring { top_k, .. }) = running.request.scoring.filter(|_| running.is_scoring())
        else {
            return false;
        };
        let next = running.unscored.start;
        let is_ahead = |other: &Running| {
            let shared = shared(&other.tokens, &running.tokens);
            let will_score = other.request.scoring.is_some_and(|it| it.top_k == top_k)
                && self.is_filled_by(other)
                && (other.unscored.start..shared.min(self.capacity(top_k))).contains(&next);
            let held = engine.tokens(other.slot.sequence()).len();
            let will_compute = shared.min(next - 1) >= held + MIN_AWAITED_TOKENS;
            will_score || (will_compute && engine.can_copy_prefixes(TARGET_MODEL))
        };
        self.holds(&running.tokens[..=next], top_k)
            || earlier.iter().filter(|it| it.is_active() && it.is_scoring()).any(is_ahead)
    }

    /// Whether it would keep the next score of `running`.
    fn is_filled_by(&self, running: &Running) -> bool {
        let context = running.context();
        let is_held = |scoring: Scoring| self.holds(context, scoring.top_k);
        context.len() == 1 || running.request.scoring.is_some_and(is_held)
    }

    fn holds(&self, tokens: &[u32], top_k: usize) -> bool {
        top_k == self.top_k && self.tokens.starts_with(tokens)
    }

    fn capacity(&self, top_k: usize) -> usize {
        self.max_bytes / (size_of::<u32>() + (1 + top_k) * size_of::<(u32, f32)>())
    }
}

fn shared(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
