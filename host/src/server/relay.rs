//! Relays a request's events to its connection as a response's body, with keep-alives.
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
use super::choices::Choices;
use super::completion::ResponseWriter;
use super::request_log::Record;
use super::transport::{self, EVENT_STREAM, JSON, Response};

/// Events that are ready go out together, up to about this size.
const FRAME_BYTES: usize = 4 << 10;
/// A whole response that grows past this before its end starts to go out.
const WHOLE_BYTES: usize = 32 << 10;

pub(super) struct Relay {
    choices: Choices,
    writer: Box<dyn ResponseWriter>,
    keep_alive: Duration,
    next_keep_alive: Pin<Box<Sleep>>,
    unsent: Vec<u8>,
    is_finished: bool,
    record: Rc<Record>,
}

impl Relay {
    pub fn new(
        choices: Choices,
        mut writer: Box<dyn ResponseWriter>,
        arrived: Instant,
        record: &Rc<Record>,
    ) -> Self {
        let mut unsent = Vec::new();
        writer.begin(choices.prompt_tokens(), &mut unsent);
        let keep_alive = choices.server().settings.keep_alive;
        let next_keep_alive = Box::pin(sleep_until(arrived + keep_alive));
        record.submitted();
        let record = Rc::clone(record);
        Self { choices, writer, keep_alive, next_keep_alive, unsent, is_finished: false, record }
    }

    /// A whole response keeps its status open until its first bytes are due.
    pub async fn into_response(mut self) -> Result<Response, ApiError> {
        if self.writer.is_streamed() {
            return Ok(transport::streamed(EVENT_STREAM, self));
        }
        let bytes = poll_fn(|context| self.poll_bytes(context)).await?;
        if self.is_finished {
            return Ok(transport::whole(200, JSON, bytes));
        }
        self.unsent = bytes;
        Ok(transport::streamed(JSON, self))
    }

    /// More of the body, or a keep-alive.
    fn poll_bytes(&mut self, context: &mut Context<'_>) -> Poll<Result<Vec<u8>, ApiError>> {
        let is_streamed = self.writer.is_streamed();
        let max_bytes = if is_streamed { FRAME_BYTES } else { WHOLE_BYTES };
        let Self { choices, writer, unsent, record, .. } = self;
        while !self.is_finished
            && unsent.len() < max_bytes
            && let Poll::Ready(written) = choices.poll_write(context, &mut **writer, record, unsent)
        {
            self.is_finished = !matches!(written, Ok(None));
            match written {
                Ok(None) => {}
                Ok(Some(outcome)) => {
                    record.answered(outcome);
                    writer.finish(outcome, unsent);
                }
                Err(error) if is_streamed => writer.fail(&error, unsent),
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        let due_bytes = if is_streamed { 1 } else { WHOLE_BYTES };
        if self.unsent.len() < due_bytes && !self.is_finished {
            ready!(self.next_keep_alive.as_mut().poll(context));
            match is_streamed {
                true => self.writer.keep_alive(&mut self.unsent),
                // JSON may have white space between any two of its tokens.
                false => self.unsent.push(b'\n'),
            }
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
