//! A request as a connection hands it to the engine loop, and the events that come back.

use std::sync::Weak;
use std::sync::mpsc::Sender;
use std::time::Instant;

use super::api_error::ApiError;
use super::permits::Permit;
use crate::conversation::{ReplyDelta, ReplyParser};
use crate::scheduler::Request;

pub(super) struct Submission {
    pub request: Request,
    pub reply: ReplyParser,
    pub events: Sender<Event>,
    /// Lives for as long as somebody waits for the events.
    pub client: Weak<()>,
    pub arrived: Instant,
    pub permit: Permit,
}

pub(super) enum Event {
    Delta(ReplyDelta),
    Done(Outcome),
    Failed(ApiError),
}

pub(super) struct Outcome {
    /// It reached its token limit or the end of the context.
    pub is_truncated: bool,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

impl Submission {
    /// The permit goes first, so that the client's next request finds it free.
    pub fn end(self, last: Event) {
        drop(self.permit);
        let _ = self.events.send(last);
    }

    pub fn send(&self, deltas: Vec<ReplyDelta>) {
        let _ = deltas.into_iter().try_for_each(|delta| self.events.send(Event::Delta(delta)));
    }
}
