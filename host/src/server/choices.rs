//! A request's choices: `n` answers to each of its prompts. To the engine loop each is a request of
//! its own, which is made only when its turn comes, so that their number costs no memory.
//!
//! A request runs one choice with its own permit, at the back of the queue. For more at once it
//! borrows the permits of idle sequence slots, but never that of the last. So the permits bound
//! choices as they bound requests, and another client finds a slot.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;

use super::api_error::ApiError;
use super::completion::ResponseWriter;
use super::encoded::{AnswerSettings, EncodedPrompt};
use super::engine_loop::Submission;
use super::events::{self, Event, EventReceiver, MAX_BACKLOG_BYTES, Outcome};
use super::request_log::Record;
use super::shared::Server;
use crate::{GrammarMatcher, Request};

pub(super) struct Choices {
    server: Arc<Server>,
    prompts: Vec<EncodedPrompt>,
    answers: AnswerSettings,
    is_streamed: bool,
    text_copies: usize,
    submitted: usize,
    /// Choices begin in their order, since OpenAI's clients append each new one to a list.
    begun: usize,
    /// Those whose end has not been written. They are in order, unless they are streamed.
    open: VecDeque<Choice>,
    total: Outcome,
}

struct Choice {
    index: usize,
    events: EventReceiver,
    permit: Arc<OwnedSemaphorePermit>,
    is_prefilled: bool,
}

impl Choices {
    pub fn new(
        server: Arc<Server>,
        prompts: Vec<EncodedPrompt>,
        answers: AnswerSettings,
        writer: &dyn ResponseWriter,
    ) -> Self {
        let prompt_tokens = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let total = Outcome { prompt_tokens, ..Outcome::default() };
        Self {
            server,
            prompts,
            answers,
            is_streamed: writer.is_streamed(),
            text_copies: writer.text_copies(),
            submitted: 0,
            begun: 0,
            open: VecDeque::new(),
            total,
        }
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    /// Each prompt counts once, however many answers it gets.
    pub fn prompt_tokens(&self) -> usize {
        self.total.prompt_tokens
    }

    /// Submits the next choice. Dropping `self` cancels those that have not ended.
    pub fn submit(&mut self, permit: Arc<OwnedSemaphorePermit>, arrived: Instant) {
        let index = self.submitted;
        let prompt = &self.prompts[index / self.answers.per_prompt];
        let request = self.answers.request(prompt, index % self.answers.per_prompt);
        // Only an echo reads a prompt after its last answer has begun.
        if !self.answers.echoes && (index + 1).is_multiple_of(self.answers.per_prompt) {
            self.prompts[index / self.answers.per_prompt].tokens = Vec::new();
        }
        let is_last = index + 1 == self.count();
        let matcher = &mut self.answers.matcher;
        let matcher = if is_last { matcher.take() } else { matcher.clone() };
        let request = matcher.into_iter().fold(request, Request::processor);
        let request = self.answers.budget().into_iter().fold(request, Request::processor);
        // A whole response is written in order, so a choice may have to run ahead of its reader.
        let runs_ahead = !self.is_streamed && !self.open.is_empty();
        let lead_bytes = if runs_ahead { self.server.settings.lead_bytes() } else { 0 };
        let engine_thread = &self.server.engine_thread;
        let (sender, events) =
            events::channel(engine_thread.clone(), MAX_BACKLOG_BYTES.max(lead_bytes));
        let _ = self.server.to_engine.send(Submission {
            request,
            reply: self.answers.reply.clone(),
            text_copies: self.text_copies,
            events: sender,
            arrived,
            permit: Arc::clone(&permit),
        });
        engine_thread.unpark();
        self.open.push_back(Choice { index, events, permit, is_prefilled: false });
        self.submitted += 1;
    }

    /// Writes one event of one choice. After the last it gives the sum of their outcomes.
    pub fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        writer: &mut dyn ResponseWriter,
        record: &Record,
        body: &mut Vec<u8>,
    ) -> Poll<Result<Option<&Outcome>, ApiError>> {
        while let Some(permit) = self.borrow_permit() {
            self.submit(Arc::new(permit), Instant::now());
        }
        if self.is_streamed && self.begun < self.submitted {
            self.begin_next(writer, body);
            return Poll::Ready(Ok(None));
        }
        let Some(event) = self.next_event(context) else { return Poll::Pending };
        let index = self.open[0].index;
        record.observe(&event);
        if index == self.begun {
            self.begin_next(writer, body);
        }
        match event {
            Event::Prefilled => self.open[0].is_prefilled = true,
            Event::Logprobs(token) => writer.logprobs(index, &token, body),
            Event::Delta(delta) => writer.delta(index, delta, body),
            Event::Failed(error) => {
                self.open.clear();
                return Poll::Ready(Err(error));
            }
            Event::Done(outcome) => {
                writer.end_choice(index, &outcome, body);
                self.end_first(outcome);
            }
        }
        Poll::Ready(Ok(self.open.is_empty().then_some(&self.total)))
    }

    fn begin_next(&mut self, writer: &mut dyn ResponseWriter, body: &mut Vec<u8>) {
        let prompt = &self.prompts[self.begun / self.answers.per_prompt];
        writer.begin_choice(self.begun, prompt, &self.answers.vocabulary, body);
        self.begun += 1;
    }

    /// The event is that of the first open choice. The choices of a stream take turns to be that.
    fn next_event(&mut self, context: &mut Context<'_>) -> Option<Event> {
        let readable = if self.is_streamed { self.open.len() } else { 1 };
        (0..readable).find_map(|_| {
            self.open.rotate_left(usize::from(self.is_streamed));
            match self.open[0].events.poll_next(context) {
                Poll::Ready(event) => Some(event),
                Poll::Pending => None,
            }
        })
    }

    fn end_first(&mut self, outcome: Outcome) {
        let Some(Choice { index, permit, .. }) = self.open.pop_front() else { return };
        let is_first_answer = index % self.answers.per_prompt == 0;
        let Outcome { prompt_tokens, cached_tokens, completion_tokens, .. } = self.total;
        self.total = Outcome {
            prompt_tokens,
            cached_tokens: cached_tokens + if is_first_answer { outcome.cached_tokens } else { 0 },
            completion_tokens: completion_tokens + outcome.completion_tokens,
            ..outcome
        };
        if self.open.is_empty() && self.submitted < self.count() {
            self.submit(permit, Instant::now());
        }
    }

    fn count(&self) -> usize {
        self.prompts.len() * self.answers.per_prompt
    }

    /// A permit for the next choice, if that should start beside the open ones.
    fn borrow_permit(&self) -> Option<OwnedSemaphorePermit> {
        if self.submitted == self.count() {
            return None;
        }
        // A prompt's other answers wait for its first, and then find it in the prefix cache.
        let first_answer = self.submitted - self.submitted % self.answers.per_prompt;
        let waits = self.open.iter().any(|it| it.index == first_answer && !it.is_prefilled);
        let Server { permits, max_permits, sequences, heap, settings, .. } = &*self.server;
        let taken = max_permits - permits.available_permits();
        let leaves_a_slot = taken + 1 < *sequences.min(max_permits);
        let matcher_bytes = self.answers.matcher.as_ref().map_or(0, GrammarMatcher::heap_bytes);
        let has_heap = heap.unused() >= settings.heap_bytes() / 2 + matcher_bytes as u64;
        (!waits && leaves_a_slot && has_heap)
            .then(|| Arc::clone(permits).try_acquire_owned().ok())?
    }
}
