//! Tokenizes a completion's prompts and compiles its grammar, within the heap that is unused.

use std::sync::Arc;

use super::{Parser, too_costly};
use crate::chat::{Encoded, Limits, ReplyParser};
use crate::server::api_error::ApiError;
use crate::server::completion::{Biased, Completion, Prompt};
use crate::server::encoded::{AnswerSettings, EncodedPrompt};
use crate::server::fields::invalid;
use crate::{Error, ErrorKind, Grammar, GrammarMatcher, GrammarOptions, Request};

/// The echo that token ids spell may be one part in this many of the parser's heap.
const ECHO_SHARE: u64 = 32;

/// How an answer is read and held.
pub(super) struct Turn {
    reply: ReplyParser,
    grammar: Option<Grammar>,
    continues_text: bool,
}

impl Parser {
    /// Checks every prompt, so that no choice is refused after the response has begun.
    pub(super) fn encode_completion(
        &self,
        completion: Completion,
    ) -> Result<(Vec<EncodedPrompt>, AnswerSettings), ApiError> {
        let Completion { mut stop_tokens, grammar, echoes, .. } = completion;
        let mut turn = Turn { reply: self.codec.raw_reply(), grammar, continues_text: true };
        let mut prompts = Vec::with_capacity(completion.prompts.len());
        for prompt in completion.prompts {
            let mut text = None;
            match &prompt {
                Prompt::Text(given) => text = echoes.then(|| given.as_str().into()),
                Prompt::Tokens(tokens) if echoes => self.check_echo(tokens)?,
                Prompt::Tokens(_) | Prompt::Chat(_) => {}
            }
            let (mut tokens, chat_turn) = self.encode(prompt, self.limits.context)?;
            Request::new(&tokens[..]).check(self.limits).map_err(ApiError::refused)?;
            tokens.shrink_to_fit();
            prompts.push(EncodedPrompt { tokens, text });
            turn = chat_turn.unwrap_or(turn);
        }
        let Turn { reply, grammar, continues_text } = turn;
        self.check_tokens("stop_token_ids", stop_tokens.iter().copied())?;
        if !completion.ignores_eos {
            stop_tokens.extend(self.codec.stop_tokens());
        }
        let logit_bias = self.encode_bias(completion.logit_bias)?;
        let compile = |grammar| {
            self.compile(&grammar, &stop_tokens, continues_text, completion.grammar_field)
        };
        let answers = AnswerSettings {
            per_prompt: completion.choices,
            sampling: completion.sampling,
            max_tokens: completion.max_tokens,
            thinking_budget: completion.thinking_budget,
            logprobs: completion.logprobs,
            reply: reply.stop_at(completion.stops),
            matcher: grammar.map(compile).transpose()?,
            vocabulary: self.codec.tokenizer().vocabulary(),
            stop_tokens,
            logit_bias,
            echoes,
        };
        let is_copied = prompts.len() * answers.per_prompt > 1;
        if is_copied && answers.matcher.as_ref().is_some_and(|it| it.heap_bytes() > self.room()) {
            return Err(self.no_room());
        }
        Ok((prompts, answers))
    }

    pub(super) fn encode(
        &self,
        prompt: Prompt,
        tokens: usize,
    ) -> Result<(Vec<u32>, Option<Turn>), ApiError> {
        let limits = Limits::new(tokens, self.room());
        let encoded = match prompt {
            Prompt::Chat(conversation) => {
                // An agent shortens its history by the excess, so that is counted if there is room.
                let encoded = self.codec.encode(&conversation, limits).or_else(|error| {
                    let whole = Limits::new(usize::MAX, limits.bytes);
                    let count = |_| self.codec.encode(&conversation, whole).ok();
                    error.context_overflow().and_then(count).ok_or(error)
                });
                encoded.map(|Encoded { prompt, reply, grammar, continues_text, .. }| {
                    (prompt, Some(Turn { reply, grammar, continues_text }))
                })
            }
            Prompt::Text(text) => self.codec.encode_raw(&text, limits).map(|tokens| (tokens, None)),
            Prompt::Tokens(tokens) => Ok((tokens, None)),
        };
        encoded.map_err(|error| self.refusal(error, None))
    }

    fn encode_bias(&self, entries: Vec<(Biased, f32)>) -> Result<Vec<(u32, f32)>, ApiError> {
        let mut encoded = Vec::new();
        for (biased, bias) in entries {
            match biased {
                Biased::Token(token) => encoded.push((token, bias)),
                Biased::Text(text) => {
                    let limits = Limits::new(usize::MAX, self.room());
                    let tokens = self.codec.encode_bare(&text, limits);
                    let tokens = tokens.map_err(|error| self.refusal(error, Some("logit_bias")))?;
                    encoded.extend(tokens.into_iter().map(|token| (token, bias)));
                }
            }
        }
        self.check_tokens("logit_bias", encoded.iter().map(|&(token, _)| token))?;
        Ok(encoded)
    }

    /// The matcher grows as it runs, for as long as the server's heap has room.
    fn compile(
        &self,
        grammar: &Grammar,
        stop_tokens: &[u32],
        continues_text: bool,
        field: Option<&'static str>,
    ) -> Result<GrammarMatcher, ApiError> {
        let mut options = GrammarOptions::default();
        options.stop_tokens = stop_tokens.to_vec();
        options.max_bytes = self.room();
        options.continues_text = continues_text;
        let matcher = grammar.compile(self.codec.tokenizer(), &options);
        let matcher = matcher.map_err(|error| self.refusal(error, field))?;
        let heap = Arc::clone(&self.server.heap);
        Ok(matcher.within(move || heap.unused() as usize))
    }

    fn check_tokens(
        &self,
        field: &'static str,
        mut tokens: impl Iterator<Item = u32>,
    ) -> Result<(), ApiError> {
        let count = self.limits.vocabulary;
        match tokens.find(|&token| token as usize >= count) {
            Some(token) => {
                Err(invalid(field, format_args!("token {token} is not in a vocabulary of {count}")))
            }
            None => Ok(()),
        }
    }

    fn check_echo(&self, tokens: &[u32]) -> Result<(), ApiError> {
        let vocabulary = self.codec.tokenizer().vocabulary();
        let bytes: usize = tokens.iter().map(|&token| vocabulary.spelling(token).len()).sum();
        let fits = bytes as u64 <= self.server.settings.parsing_bytes() / ECHO_SHARE;
        if fits { Ok(()) } else { Err(too_costly()) }
    }

    fn refusal(&self, error: Error, field: Option<&'static str>) -> ApiError {
        match (error.kind(), field) {
            (ErrorKind::DoesNotFit, _) => self.no_room(),
            (_, Some(field)) => invalid(field, error.public_message()),
            (_, None) => ApiError::refused(error),
        }
    }
}
