//! One request's answer as the engine loop sees it: turns each step's tokens into events, for as
//! long as the heap has room to finish it.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;

use super::api_error::ApiError;
use super::engine_loop::Submission;
use super::events::{self, Event, EventSender, Outcome};
use super::shared::Server;
use crate::chat::{ReplyDelta, ReplyParser};
use crate::{Error, Finish, Request, RequestId, Session, Token, TokenKind};

/// The scheduler and the driver each keep a sequence's tokens in a vector, which may double.
pub(super) const TOKEN_BYTES: usize = 8;
/// For each byte of a whole answer: the buffer of its JSON, which may be half empty.
const RENDERING_BYTES: usize = 2;
/// For each byte that is held back, which may be a tool call whose JSON becomes a tree.
const HELD_BYTES: usize = 64;
/// For each token with logprobs, in a whole answer: its name, its logprob and its offset.
const COLUMN_BYTES: usize = 48;

pub(super) struct Answer {
    pub events: EventSender,
    reply: ReplyParser,
    text_copies: usize,
    arrived: Instant,
    permit: Arc<OwnedSemaphorePermit>,
    prompt_tokens: usize,
    cached_tokens: usize,
    tokens: usize,
    reasoning_tokens: usize,
    stage: Stage,
    /// Whether the last token was a scored one of the prompt.
    is_scoring: bool,
    /// What the connection keeps until the end. Nothing of most streams.
    buffered_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No step has run. Any token so far was forced by a grammar.
    Admitted,
    Prefilling,
    Decoding,
}

impl Answer {
    pub fn new(submission: Submission) -> (Self, Request) {
        let Submission { request, reply, text_copies, events, arrived, permit } = submission;
        let answer = Self {
            events,
            reply,
            text_copies,
            arrived,
            permit,
            prompt_tokens: request.prompt().len(),
            cached_tokens: 0,
            tokens: 0,
            reasoning_tokens: 0,
            stage: Stage::Admitted,
            is_scoring: false,
            buffered_bytes: 0,
        };
        (answer, request)
    }

    /// Sends what the last step yielded, and says how the request ended if it has.
    pub fn advance(
        &mut self,
        server: &Server,
        session: &mut Session,
        id: RequestId,
    ) -> Result<Option<Outcome>, ApiError> {
        // Forced tokens may come before the prompt's prefix is looked up.
        let cached_tokens = session.cached_tokens(id).map_err(failure)?;
        if self.tokens > 0 {
            server.metrics().cached_tokens += cached_tokens.saturating_sub(self.cached_tokens);
        }
        self.cached_tokens = cached_tokens;
        while !self.reply.is_stopped()
            && let Some(token) = session.next_token(id).map_err(failure)?
        {
            self.take(server, token);
        }
        if self.stage == Stage::Admitted {
            self.stage = Stage::Prefilling;
        }
        let finish = session.finish(id).map_err(failure)?;
        if finish.is_none() && !self.reply.is_stopped() {
            server.heap.set_exempt(session.index_bytes());
            if self.has_room(server) {
                return Ok(None);
            }
            // Half a prompt's scores would pass for all of them.
            if self.is_scoring {
                return Err(ApiError::memory_full());
            }
            (server.settings.log)(format_args!(
                "an answer was cut after {} tokens, since the server's memory is full\n\
                 a larger --max-request gives it more",
                self.tokens
            ));
        }
        let deltas = self.reply.finish();
        self.send(deltas);
        Ok(Some(Outcome {
            is_truncated: !self.reply.is_stopped()
                && !matches!(finish, Some(Finish::StopToken | Finish::Processor)),
            stop_string: self.reply.stop_string().map(str::to_owned),
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
            completion_tokens: self.tokens,
            reasoning_tokens: self.reasoning_tokens,
        }))
    }

    /// The permit goes first, so that the client's next request finds it free.
    pub fn end(self, last: Event) {
        drop(self.permit);
        self.events.send(last);
    }

    fn take(&mut self, server: &Server, token: Token) {
        let Token { id, kind, .. } = token;
        self.is_scoring = kind == TokenKind::Prompt;
        if !self.is_scoring && self.stage == Stage::Prefilling {
            self.stage = Stage::Decoding;
            self.events.send(Event::Prefilled);
        }
        if token.logprob.is_some() {
            self.buffered_bytes += self.text_copies * COLUMN_BYTES;
            self.events.send(Event::Logprobs(token));
        }
        if kind == TokenKind::Answer {
            self.count_token(server);
            self.reasoning_tokens += usize::from(self.reply.reasoning_end().is_some());
            let deltas = self.reply.push(id);
            self.send(deltas);
        }
    }

    /// Room that the parser has taken does not count against an answer, since it comes back soon.
    fn has_room(&self, server: &Server) -> bool {
        let needed = TOKEN_BYTES * (self.prompt_tokens + self.tokens)
            + RENDERING_BYTES * self.buffered_bytes
            + HELD_BYTES * self.reply.held_bytes();
        let fits = || needed as u64 <= server.heap.unused();
        // The second look is for a parser that ended between the first two.
        fits() || server.heap.has_reservations() || fits()
    }

    fn count_token(&mut self, server: &Server) {
        let mut metrics = server.metrics();
        if self.tokens == 0 {
            metrics.first_tokens += 1;
            metrics.first_token_seconds += self.arrived.elapsed().as_secs_f64();
            metrics.cached_tokens += self.cached_tokens;
        }
        metrics.generated_tokens += 1;
        self.tokens += 1;
    }

    fn send(&mut self, deltas: Vec<ReplyDelta>) {
        for delta in deltas {
            self.buffered_bytes += self.text_copies * events::escaped_bytes(&delta);
            self.events.send(Event::Delta(delta));
        }
    }
}

/// A request fails by its own fault if its bias or its grammar leaves no token.
fn failure(error: Error) -> ApiError {
    match error.is_from_processor() {
        true => ApiError::refused(error),
        false => ApiError::failed(&error),
    }
}
