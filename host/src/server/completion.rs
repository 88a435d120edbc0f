//! The seam between an API's dialect and the rest of the server. A dialect is a list of
//! [`Route`]s, each of which says what to generate and how to write the answer.

use std::hash::{BuildHasher, RandomState};

use serde::Serialize;
use serde_json::Value;

use super::api_error::ApiError;
use super::encoded::EncodedPrompt;
use super::events::Outcome;
use super::settings::Settings;
use crate::chat::{Conversation, ReplyDelta};
use crate::{Grammar, Sampling, Token, Vocabulary};

/// A path that runs the model.
pub(super) struct Route {
    pub path: &'static str,
    /// Reads a request's body, on the parser's thread.
    pub parse: fn(&[u8], &Settings) -> Parsed,
    /// How many parsed forms of the body that holds at once. The heap is reserved for them first.
    pub json_trees: usize,
}

pub(super) type Parsed = Result<Task, ApiError>;

pub(super) enum Task {
    Generate(Completion, Box<dyn ResponseWriter>),
    /// Counts a prompt's tokens, however many the context holds. The function makes the response.
    Count(Prompt, fn(usize) -> Value),
}

/// For the fields that a request leaves out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Defaults {
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    pub thinking: Option<bool>,
}

/// What a request asks the model for, before it is tokenized.
pub(super) struct Completion {
    /// One chat, or any number of texts.
    pub prompts: Vec<Prompt>,
    /// The answers to each prompt.
    pub choices: usize,
    pub sampling: Sampling,
    pub max_tokens: usize,
    pub ignores_eos: bool,
    /// Beside the model's own.
    pub stop_tokens: Vec<u32>,
    pub stops: Vec<String>,
    pub logit_bias: Vec<(Biased, f32)>,
    /// The alternatives that each token lists, if tokens have logprobs.
    pub logprobs: Option<usize>,
    /// Whether a choice starts with its prompt, whose tokens then get logprobs too.
    pub echoes: bool,
    /// For texts. A chat's is in its conversation.
    pub grammar: Option<Grammar>,
    /// The field to name if the grammar cannot be enforced.
    pub grammar_field: Option<&'static str>,
    /// The most tokens of reasoning.
    pub thinking_budget: Option<usize>,
}

impl Completion {
    pub fn new(prompt: Prompt, defaults: &Defaults) -> Self {
        Self {
            prompts: vec![prompt],
            choices: 1,
            sampling: defaults.sampling,
            max_tokens: defaults.max_tokens.unwrap_or(usize::MAX),
            ignores_eos: false,
            stop_tokens: Vec::new(),
            stops: Vec::new(),
            logit_bias: Vec::new(),
            logprobs: None,
            echoes: false,
            grammar: None,
            grammar_field: None,
            thinking_budget: None,
        }
    }
}

pub(super) enum Biased {
    Token(u32),
    /// Each of its tokens.
    Text(String),
}

pub(super) enum Prompt {
    Chat(Conversation),
    Text(String),
    Tokens(Vec<u32>),
}

/// Turns the events of a request's choices into the body of its response, by appending to `body`.
///
/// In a stream the events of different choices are interleaved. Otherwise each choice ends before
/// the next begins.
pub(super) trait ResponseWriter: Send {
    /// Whether the body is server-sent events (SSE). Otherwise it is one JSON value, and white
    /// space may follow whatever a method has appended.
    fn is_streamed(&self) -> bool;

    /// How many times an answer's text is held at its end, for which the heap must have room.
    fn text_copies(&self) -> usize {
        usize::from(!self.is_streamed())
    }

    /// The form of an error that came before the response began.
    fn refuse(&mut self, error: ApiError) -> ApiError {
        error
    }

    fn begin(&mut self, _prompt_tokens: usize, _body: &mut Vec<u8>) {}

    fn begin_choice(
        &mut self,
        _choice: usize,
        _: &EncodedPrompt,
        _: &Vocabulary,
        _body: &mut Vec<u8>,
    ) {
    }

    /// Comes before the deltas that the token completes.
    fn logprobs(&mut self, _choice: usize, _: &Token, _body: &mut Vec<u8>) {}

    fn delta(&mut self, choice: usize, delta: ReplyDelta, body: &mut Vec<u8>);

    fn end_choice(&mut self, _choice: usize, _: &Outcome, _body: &mut Vec<u8>) {}

    /// The outcome is the last choice's, with the tokens of all.
    fn finish(&mut self, outcome: &Outcome, body: &mut Vec<u8>);

    /// Fills a silence in a stream.
    fn keep_alive(&mut self, body: &mut Vec<u8>) {
        body.extend(b": keep-alive\n\n");
    }

    /// Ends a stream with an error.
    fn fail(&mut self, _error: &ApiError, _body: &mut Vec<u8>) {}
}

pub(super) fn write_json(body: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(body, value).expect("a vector takes any value");
}

/// A server-sent event whose name is also the `type` of its data.
pub(super) fn write_named_event(body: &mut Vec<u8>, name: &str, mut data: Value) {
    data["type"] = name.into();
    body.extend(["event: ", name, "\ndata: "].concat().bytes());
    write_json(body, &data);
    body.extend(b"\n\n");
}

pub(super) fn random_id() -> u64 {
    RandomState::new().hash_one(())
}
