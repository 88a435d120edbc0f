//! A completion once it is tokenized and its grammar is compiled: all that it takes to make each
//! choice's request, away from the parser's thread.

use std::sync::Arc;

use super::thinking_budget::ThinkingBudget;
use crate::chat::ReplyParser;
use crate::{GrammarMatcher, Request, Sampling, Vocabulary};

pub(super) struct EncodedPrompt {
    pub tokens: Vec<u32>,
    /// The text that the client gave, if it is to be echoed.
    pub text: Option<Arc<str>>,
}

impl EncodedPrompt {
    /// The client's text, or else what the tokens spell.
    pub fn echo(&self, vocabulary: &Vocabulary) -> Arc<str> {
        self.text.clone().unwrap_or_else(|| {
            let spelled = self.tokens.iter().flat_map(|&token| vocabulary.spelling(token));
            String::from_utf8_lossy(&spelled.copied().collect::<Vec<_>>()).into()
        })
    }
}

/// What all the answers to a request have in common.
pub(super) struct AnswerSettings {
    pub per_prompt: usize,
    pub sampling: Sampling,
    pub max_tokens: usize,
    pub thinking_budget: Option<usize>,
    pub stop_tokens: Vec<u32>,
    pub logit_bias: Vec<(u32, f32)>,
    pub logprobs: Option<usize>,
    pub echoes: bool,
    /// Each answer gets a copy of these two, which have seen no token.
    pub reply: ReplyParser,
    pub matcher: Option<GrammarMatcher>,
    pub vocabulary: Vocabulary,
}

impl AnswerSettings {
    pub fn budget(&self) -> Option<ThinkingBudget> {
        let new = |tokens| ThinkingBudget::new(tokens, self.reply.clone(), self.vocabulary.clone());
        self.thinking_budget.map(new)
    }

    /// The request for a prompt's answer of this number, without its grammar. The numbers are added
    /// to the seed, so the first answer is that of a request for one.
    pub fn request(&self, prompt: &EncodedPrompt, number: usize) -> Request {
        let seed = self.sampling.seed.map(|seed| seed.wrapping_add(number as u64));
        let request = Request::new(prompt.tokens.clone())
            .sampling(seed.map_or(self.sampling, |seed| self.sampling.seed(seed)))
            .max_tokens(self.max_tokens)
            .stop_at(&self.stop_tokens)
            .logit_bias(self.logit_bias.iter().copied());
        match self.logprobs {
            Some(top_k) if self.echoes => request.logprobs(top_k).score_prompt(0, top_k),
            Some(top_k) => request.logprobs(top_k),
            None => request,
        }
    }
}
