//! The channel that takes one answer from the engine loop to its connection, with back-pressure.
//!
//! Sending never blocks, since the engine loop serves other requests too. Instead that loop pauses
//! a request whose backlog is full, so the channel holds that much and two steps' tokens at most.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::thread::Thread;

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::api_error::ApiError;
use crate::Token;
use crate::chat::ReplyDelta;

pub(super) const MAX_BACKLOG_BYTES: usize = 16 << 10;

pub(super) enum Event {
    /// The prompt is in the prefix cache.
    Prefilled,
    Logprobs(Token),
    Delta(ReplyDelta),
    Done(Outcome),
    Failed(ApiError),
}

#[derive(Default)]
pub(super) struct Outcome {
    /// It reached its token limit, the end of the context, or the end of the server's memory.
    pub is_truncated: bool,
    /// The stop string that ended it.
    pub stop_string: Option<String>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of the completion that are reasoning.
    pub reasoning_tokens: usize,
}

/// An event, and the bytes that it adds to the backlog.
type Queued = (Event, usize);

pub(super) struct EventSender {
    queue: UnboundedSender<Queued>,
    backlog_bytes: Arc<AtomicUsize>,
    max_backlog_bytes: usize,
}

/// Dropping it cancels the request.
pub(super) struct EventReceiver {
    queue: UnboundedReceiver<Queued>,
    backlog_bytes: Arc<AtomicUsize>,
    engine_thread: Thread,
}

/// `engine_thread` is unparked when a paused request can go on, or has lost its client.
pub(super) fn channel(
    engine_thread: Thread,
    max_backlog_bytes: usize,
) -> (EventSender, EventReceiver) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let backlog_bytes = Arc::new(AtomicUsize::new(0));
    (
        EventSender { queue: sender, backlog_bytes: Arc::clone(&backlog_bytes), max_backlog_bytes },
        EventReceiver { queue: receiver, backlog_bytes, engine_thread },
    )
}

/// A bound on the length of a delta as a JSON string, where a byte may become six.
pub(super) fn escaped_bytes(delta: &ReplyDelta) -> usize {
    let escaped = |text: &str| {
        let width = |byte| match byte {
            b'"' | b'\\' | b'\n' | b'\t' => 2,
            ..b' ' => 6,
            _ => 1,
        };
        text.bytes().map(width).sum::<usize>()
    };
    match delta {
        ReplyDelta::Content(text) | ReplyDelta::Reasoning(text) => escaped(text),
        ReplyDelta::ToolCall(call) => call.name.len() + escaped(&call.arguments),
        _ => 0,
    }
}

impl EventSender {
    pub fn send(&self, event: Event) {
        let heap_bytes = match &event {
            Event::Delta(delta) => escaped_bytes(delta),
            Event::Logprobs(token) => size_of_val(token.top.as_slice()),
            _ => 0,
        };
        let bytes = size_of::<Queued>() + heap_bytes;
        self.backlog_bytes.fetch_add(bytes, Relaxed);
        let _ = self.queue.send((event, bytes));
    }

    pub fn is_full(&self) -> bool {
        self.backlog_bytes.load(Relaxed) > self.max_backlog_bytes
    }

    /// A paused request waits for this, so that it is not paused again after one token.
    pub fn is_drained(&self) -> bool {
        self.backlog_bytes.load(Relaxed) == 0
    }

    pub fn has_client(&self) -> bool {
        !self.queue.is_closed()
    }
}

impl EventReceiver {
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        let Some((event, bytes)) = ready!(self.queue.poll_recv(context)) else {
            return Poll::Ready(Event::Failed(ApiError::stopping()));
        };
        if self.backlog_bytes.fetch_sub(bytes, Relaxed) == bytes {
            self.engine_thread.unpark();
        }
        Poll::Ready(event)
    }
}

impl Drop for EventReceiver {
    fn drop(&mut self) {
        self.queue.close();
        self.engine_thread.unpark();
    }
}
