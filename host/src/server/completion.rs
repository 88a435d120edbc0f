//! The seam between an API's dialect and the rest of the server. A dialect is a list of
//! [`Route`]s, each of which says what to generate and how to write the answer.

use std::hash::{BuildHasher, RandomState};

use serde::Serialize;
use serde_json::Value;

use super::api_error::ApiError;
use super::events::Outcome;
use super::settings::Settings;
use crate::Sampling;
use crate::chat::{Conversation, ReplyDelta};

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
    #[expect(dead_code, reason = "OpenAI's dialect counts no tokens")]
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
    pub prompt: Prompt,
    pub sampling: Sampling,
    pub max_tokens: usize,
    pub ignores_eos: bool,
    pub stops: Vec<String>,
}

impl Completion {
    pub fn new(prompt: Prompt, defaults: &Defaults) -> Self {
        Self {
            prompt,
            sampling: defaults.sampling,
            max_tokens: defaults.max_tokens.unwrap_or(usize::MAX),
            ignores_eos: false,
            stops: Vec::new(),
        }
    }
}

pub(super) enum Prompt {
    Chat(Conversation),
    Text(String),
    Tokens(Vec<u32>),
}

/// Turns the events of one answer into the body of its response, by appending to `body`.
pub(super) trait ResponseWriter: Send {
    /// Whether the body is server-sent events (SSE). Otherwise it is one JSON value, of which
    /// nothing is written before [`finish`](Self::finish).
    fn is_streamed(&self) -> bool;

    fn begin(&mut self, _prompt_tokens: usize, _body: &mut Vec<u8>) {}

    fn delta(&mut self, choice: usize, delta: ReplyDelta, body: &mut Vec<u8>);

    fn finish(&mut self, outcome: &Outcome, body: &mut Vec<u8>);

    /// Ends a stream with an error.
    fn fail(&mut self, _error: &ApiError, _body: &mut Vec<u8>) {}
}

pub(super) fn write_json(body: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(body, value).expect("a vector takes any value");
}

pub(super) fn random_id() -> u64 {
    RandomState::new().hash_one(())
}
