//! One request's answer as the engine loop sees it: turns each step's tokens into events, for as
//! long as the heap has room to finish it.

use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;

use super::engine_loop::Submission;
use super::events::{self, Event, EventSender, Outcome};
use super::shared::Server;
use crate::chat::{ReplyDelta, ReplyParser};
use crate::{Error, Finish, Request, RequestId, Session, TokenKind};

/// The scheduler and the driver each keep a sequence's tokens in a vector, which may double.
pub(super) const TOKEN_BYTES: usize = 8;
/// For each byte of a whole answer: the buffer of its JSON, which may be half empty.
const RENDERING_BYTES: usize = 2;
/// For each byte that is held back, which may be a tool call whose JSON becomes a tree.
const HELD_BYTES: usize = 64;

pub(super) struct Answer {
    pub events: EventSender,
    reply: ReplyParser,
    is_streamed: bool,
    arrived: Instant,
    permit: OwnedSemaphorePermit,
    prompt_tokens: usize,
    cached_tokens: usize,
    tokens: usize,
    /// What the connection keeps until the end. Nothing of a stream.
    buffered_bytes: usize,
}

impl Answer {
    pub fn new(submission: Submission) -> (Self, Request) {
        let Submission { request, reply, is_streamed, events, arrived, permit } = submission;
        let answer = Self {
            events,
            reply,
            is_streamed,
            arrived,
            permit,
            prompt_tokens: request.prompt().len(),
            cached_tokens: 0,
            tokens: 0,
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
    ) -> Result<Option<Outcome>, Error> {
        // Forced tokens may come before the prompt's prefix is looked up.
        let cached_tokens = session.cached_tokens(id)?;
        if self.tokens > 0 {
            server.metrics().cached_tokens += cached_tokens.saturating_sub(self.cached_tokens);
        }
        self.cached_tokens = cached_tokens;
        while !self.reply.is_stopped()
            && let Some(token) = session.next_token(id)?
        {
            if token.kind != TokenKind::Answer {
                continue;
            }
            self.count_token(server);
            let deltas = self.reply.push(token.id);
            self.send(deltas);
        }
        let finish = session.finish(id)?;
        if finish.is_none() && !self.reply.is_stopped() {
            server.heap.set_exempt(session.index_bytes());
            if self.has_room(server) {
                return Ok(None);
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
        }))
    }

    /// The permit goes first, so that the client's next request finds it free.
    pub fn end(self, last: Event) {
        drop(self.permit);
        self.events.send(last);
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
            if !self.is_streamed {
                self.buffered_bytes += events::escaped_bytes(&delta);
            }
            self.events.send(Event::Delta(delta));
        }
    }
}
