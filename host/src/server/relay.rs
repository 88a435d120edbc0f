//! Relays an answer's events to its connection as a response's body, with keep-alives.
//!
//! hyper asks for the next frame only when it has room. So the events of a slow reader stay in
//! their channel, which pauses the request.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame};
use tokio::time::{Instant, Sleep, sleep_until};

use super::api_error::ApiError;
use super::completion::ResponseWriter;
use super::events::{Event, EventReceiver};
use super::request_log::Record;
use super::transport::{self, JSON, Response};

/// Events that are ready go out together, up to about this size.
const FRAME_BYTES: usize = 4 << 10;

pub(super) struct Relay {
    events: EventReceiver,
    writer: Box<dyn ResponseWriter>,
    keep_alive: Duration,
    next_keep_alive: Pin<Box<Sleep>>,
    unsent: Vec<u8>,
    is_finished: bool,
    record: Rc<Record>,
}

impl Relay {
    pub fn new(
        events: EventReceiver,
        mut writer: Box<dyn ResponseWriter>,
        prompt_tokens: usize,
        keep_alive: Duration,
        arrived: Instant,
        record: &Rc<Record>,
    ) -> Self {
        let mut unsent = Vec::new();
        writer.begin(prompt_tokens, &mut unsent);
        let next_keep_alive = Box::pin(sleep_until(arrived + keep_alive));
        record.submitted();
        let record = Rc::clone(record);
        Self { events, writer, keep_alive, next_keep_alive, unsent, is_finished: false, record }
    }

    /// A whole answer keeps its status open until the first keep-alive, for which the head serves.
    pub async fn into_response(mut self) -> Result<Response, ApiError> {
        if self.writer.is_streamed() {
            return Ok(transport::streamed("text/event-stream", self));
        }
        let bytes = poll_fn(|context| self.poll_bytes(context)).await?;
        if self.is_finished {
            return Ok(transport::whole(200, JSON, bytes));
        }
        Ok(transport::streamed(JSON, self))
    }

    /// More of the body, or a keep-alive.
    fn poll_bytes(&mut self, context: &mut Context<'_>) -> Poll<Result<Vec<u8>, ApiError>> {
        while !self.is_finished
            && self.unsent.len() < FRAME_BYTES
            && let Poll::Ready(event) = self.events.poll_next(context)
        {
            self.is_finished = !matches!(event, Event::Delta(_));
            self.record.observe(&event);
            match event {
                Event::Delta(delta) => self.writer.delta(0, delta, &mut self.unsent),
                Event::Done(outcome) => self.writer.finish(&outcome, &mut self.unsent),
                Event::Failed(error) if self.writer.is_streamed() => {
                    self.writer.fail(&error, &mut self.unsent)
                }
                Event::Failed(error) => return Poll::Ready(Err(error)),
            }
        }
        if self.unsent.is_empty() && !self.is_finished {
            ready!(self.next_keep_alive.as_mut().poll(context));
            // JSON may start with white space.
            let filler = if self.writer.is_streamed() { ": keep-alive\n\n" } else { "\n" };
            self.unsent.extend(filler.bytes());
        }
        self.next_keep_alive.as_mut().reset(Instant::now() + self.keep_alive);
        Poll::Ready(Ok(std::mem::take(&mut self.unsent)))
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = io::Error;

    /// A response that has begun cannot change its status. After an error it has no end, which its
    /// client sees.
    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.is_finished {
            return Poll::Ready(None);
        }
        let bytes = ready!(self.poll_bytes(context));
        let frame = bytes.map(|bytes| Frame::data(bytes.into()));
        Poll::Ready(Some(frame.map_err(|_| io::ErrorKind::ConnectionAborted.into())))
    }
}
