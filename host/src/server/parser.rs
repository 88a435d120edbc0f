//! The parser thread: turns a request's body into tokens for the scheduler. It takes one request
//! at a time, and only after it has reserved the heap that this one needs.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use forebay_os::heap::Reservation;
use forebay_os::platform;
use forebay_shared::size::{KIB, Size};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::api_error::ApiError;
use super::completion::{Completion, ParseRequest, Prompt, ResponseWriter};
use super::json_cost;
use super::shared::Server;
use super::transport::Upload;
use crate::conversation::{ChatCodec, Limits, ReplyParser, encoding_bytes};
use crate::scheduler::{ModelLimits, Request};

/// After a request that needed more, the heap's free pages go back to the system.
const TRIM_BYTES: u64 = 256 * KIB;

/// A request's body, on its way to the parser thread.
pub(super) struct Unparsed {
    pub parse: ParseRequest,
    pub body: Upload,
    pub permit: OwnedSemaphorePermit,
    pub reply_to: oneshot::Sender<Result<(Prepared, OwnedSemaphorePermit), ApiError>>,
}

pub(super) struct Prepared {
    pub request: Request,
    pub reply: ReplyParser,
    pub writer: Box<dyn ResponseWriter>,
}

pub(super) struct Parser {
    pub server: Arc<Server>,
    pub codec: ChatCodec,
    pub limits: ModelLimits,
}

impl Parser {
    pub fn run(&self, requests: Receiver<Unparsed>) {
        for Unparsed { parse, body, permit, reply_to } in requests {
            if reply_to.is_closed() {
                continue;
            }
            let tree_bytes = json_cost::tree_bytes(body.bytes());
            let prepared = self.prepare(parse, body, tree_bytes);
            let _ = reply_to.send(prepared.map(|prepared| (prepared, permit)));
            if tree_bytes > TRIM_BYTES {
                platform::trim_heap();
            }
        }
    }

    fn prepare(
        &self,
        parse: ParseRequest,
        body: Upload,
        tree_bytes: u64,
    ) -> Result<Prepared, ApiError> {
        let limits = Limits { tokens: usize::MAX, bytes: encoding_bytes(body.bytes().len()) };
        let _room = self.reserve(tree_bytes + limits.bytes as u64)?;
        let (completion, writer) = parse(body.bytes(), &self.server.settings)?;
        drop(body);
        let Completion { prompt, sampling, max_tokens, ignores_eos, stops } = completion;
        let (prompt, reply) = self.encode(prompt, limits).map_err(ApiError::refused)?;
        let stop_tokens = if ignores_eos { Vec::new() } else { self.codec.stop_tokens.clone() };
        let request = Request { prompt, sampling, stop_tokens, max_tokens };
        request.check(self.limits).map_err(ApiError::refused)?;
        Ok(Prepared { request, reply: reply.stop_at(stops), writer })
    }

    fn encode(
        &self,
        prompt: Prompt,
        limits: Limits,
    ) -> Result<(Vec<u32>, ReplyParser), crate::Error> {
        match prompt {
            Prompt::Chat(conversation) => self.codec.encode(&conversation, limits),
            Prompt::Text(text) => {
                Ok((self.codec.encode_raw(&text, limits)?, self.codec.raw_reply()))
            }
            Prompt::Tokens(tokens) => Ok((tokens, self.codec.raw_reply())),
        }
    }

    /// 413 for a request that an idle server could not take either, and otherwise 429.
    fn reserve(&self, bytes: u64) -> Result<Reservation, ApiError> {
        let max = self.server.settings.parsing_bytes();
        if bytes > max {
            let message = format!(
                "parsing the request takes up to {}, and the server has {} for that; \
                 send fewer JSON values, or raise --max-request",
                Size(bytes),
                Size(max)
            );
            return Err(ApiError::new(413, "request_too_large", message));
        }
        self.server.heap.reserve(bytes as usize).ok_or_else(ApiError::memory_full)
    }
}
