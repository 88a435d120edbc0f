//! A limit on an answer's reasoning: a logits processor that closes it for the model, which then
//! goes on to its answer.

use crate::chat::{ReplyDelta, ReplyParser};
use crate::{LogitsProcessor, ProcessorError, Vocabulary};

pub(super) struct ThinkingBudget {
    /// Follows the answer until its reasoning is over.
    reply: Option<ReplyParser>,
    vocabulary: Vocabulary,
    tokens_left: usize,
    /// What is still to be written of the closing marker.
    closing: &'static [u8],
}

impl ThinkingBudget {
    pub fn new(tokens: usize, reply: ReplyParser, vocabulary: Vocabulary) -> Self {
        let mut budget = Self { reply: Some(reply), vocabulary, tokens_left: tokens, closing: b"" };
        budget.close_if_spent();
        budget
    }

    fn reasoning_end(&self) -> Option<&'static str> {
        self.reply.as_ref()?.reasoning_end()
    }

    fn close_if_spent(&mut self) {
        if self.tokens_left == 0 && self.closing.is_empty() {
            self.closing = self.reasoning_end().unwrap_or_default().as_bytes();
        }
    }

    /// The longest token that spells the marker's next bytes, of those that a grammar has left.
    fn closing_token(&self, logits: &[f32]) -> Option<usize> {
        let spelling = |token: usize| self.vocabulary.spelling(token as u32);
        let fits = |&token: &usize| {
            let bytes = spelling(token);
            !bytes.is_empty() && self.closing.starts_with(bytes) && logits[token].is_finite()
        };
        (0..logits.len()).filter(fits).max_by_key(|&token| spelling(token).len())
    }
}

impl LogitsProcessor for ThinkingBudget {
    fn process(&mut self, logits: &mut [f32]) -> Result<(), ProcessorError> {
        if !self.closing.is_empty()
            && let Some(token) = self.closing_token(logits)
        {
            logits.fill(f32::NEG_INFINITY);
            logits[token] = 0.0;
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), ProcessorError> {
        let was_reasoning = self.reasoning_end().is_some();
        let Some(reply) = &mut self.reply else { return Ok(()) };
        if reply.push(token).iter().any(|delta| !matches!(delta, ReplyDelta::Reasoning(_))) {
            self.reply = None;
        }
        self.tokens_left = self.tokens_left.saturating_sub(was_reasoning.into());
        self.closing =
            self.closing.strip_prefix(self.vocabulary.spelling(token)).unwrap_or_default();
        self.close_if_spent();
        Ok(())
    }
}
