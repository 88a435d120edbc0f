//! The parser thread: turns a request's body into tokens for the scheduler. It takes one request
//! at a time, and only after it has reserved the heap that this one needs.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use forebay_os::platform;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use super::api_error::ApiError;
use super::completion::{Completion, Prompt, ResponseWriter, Route, Task};
use super::engine_loop::Submission;
use super::events;
use super::relay::Relay;
use super::request_log::Record;
use super::shared::Server;
use super::transport::{self, JSON, Response, Upload};
use crate::chat::{ChatCodec, Limits, ReplyParser, encoding_bytes, parsed_bytes};
use crate::{ErrorKind, ModelLimits, Request};

/// After a request that needed more, the heap's free pages go back to the system.
const TRIM_BYTES: usize = 128 << 10;

/// A request's body, on its way to the parser thread.
pub(super) struct Unparsed {
    pub route: &'static Route,
    pub body: Upload,
    pub permit: OwnedSemaphorePermit,
    pub reply_to: oneshot::Sender<Result<(Prepared, OwnedSemaphorePermit), ApiError>>,
}

pub(super) enum Prepared {
    Generate(Box<Choices>, Box<dyn ResponseWriter>),
    /// A response that needs no model.
    Json(Value),
}

impl Prepared {
    /// The request is cancelled as soon as this future or its response is dropped.
    pub async fn respond(
        self,
        permit: OwnedSemaphorePermit,
        arrived: Instant,
        record: &Rc<Record>,
    ) -> Result<Response, ApiError> {
        let (choices, writer) = match self {
            Self::Generate(choices, writer) => (choices, writer),
            Self::Json(json) => return Ok(transport::whole(200, JSON, json.to_string())),
        };
        let Choices { server, request, reply } = *choices;
        let prompt_tokens = request.prompt.len();
        let (events, received) = events::channel(server.engine_thread.clone());
        let _ = server.to_engine.send(Submission {
            request,
            reply,
            is_streamed: writer.is_streamed(),
            events,
            arrived: arrived.into_std(),
            permit,
        });
        server.engine_thread.unpark();
        let keep_alive = server.settings.keep_alive;
        Relay::new(received, writer, prompt_tokens, keep_alive, arrived, record)
            .into_response()
            .await
    }
}

pub(super) struct Choices {
    server: Arc<Server>,
    request: Request,
    reply: ReplyParser,
}

pub(super) struct Parser {
    pub server: Arc<Server>,
    pub codec: ChatCodec,
    pub limits: ModelLimits,
}

impl Parser {
    pub fn run(&self, requests: Receiver<Unparsed>) {
        for Unparsed { route, body, permit, reply_to } in requests {
            if reply_to.is_closed() {
                continue;
            }
            let tree_bytes = route.json_trees * parsed_bytes(body.bytes());
            let prepared = self.prepare(route, body, tree_bytes);
            let _ = reply_to.send(prepared.map(|prepared| (prepared, permit)));
            if tree_bytes > TRIM_BYTES {
                platform::trim_heap();
            }
        }
    }

    /// The JSON's trees are bounded before they are built. The template and the tokenizer then get
    /// all the room that is left, and stop at its end or at the context.
    fn prepare(
        &self,
        route: &Route,
        body: Upload,
        tree_bytes: usize,
    ) -> Result<Prepared, ApiError> {
        let Server { heap, settings, .. } = &*self.server;
        if tree_bytes as u64 > settings.parsing_bytes() {
            return Err(too_costly());
        }
        let needed = tree_bytes.max(encoding_bytes(body.bytes().len()));
        let reservation = heap.reserve(needed + self.server.upload_pool.available_permits());
        let _reservation = reservation.ok_or_else(|| self.no_room())?;
        let task = (route.parse)(body.bytes(), settings)?;
        drop(body);

        let (completion, writer) = match task {
            Task::Generate(completion, writer) => (completion, writer),
            Task::Count(prompt, respond) => {
                let (tokens, _) = self.encode(prompt, usize::MAX)?;
                return Ok(Prepared::Json(respond(tokens.len())));
            }
        };
        let Completion { prompt, sampling, max_tokens, ignores_eos, stops } = completion;
        let (prompt, reply) = self.encode(prompt, self.limits.context)?;
        let stop_tokens = if ignores_eos { Vec::new() } else { self.codec.stop_tokens().to_vec() };
        let request =
            Request::new(prompt).sampling(sampling).stop_at(&stop_tokens).max_tokens(max_tokens);
        request.check(self.limits).map_err(ApiError::refused)?;
        let server = Arc::clone(&self.server);
        let choices = Choices { server, request, reply: reply.stop_at(stops) };
        Ok(Prepared::Generate(Box::new(choices), writer))
    }

    fn encode(&self, prompt: Prompt, tokens: usize) -> Result<(Vec<u32>, ReplyParser), ApiError> {
        let limits = Limits { tokens, bytes: self.room() as usize };
        let raw = |tokens| (tokens, self.codec.raw_reply());
        let encoded = match prompt {
            Prompt::Chat(conversation) => {
                self.codec.encode(&conversation, limits).map(|it| (it.prompt, it.reply))
            }
            Prompt::Text(text) => self.codec.encode_raw(&text, limits).map(raw),
            Prompt::Tokens(tokens) => Ok(raw(tokens)),
        };
        encoded.map_err(|error| match error.kind() {
            ErrorKind::DoesNotFit => self.no_room(),
            _ => ApiError::refused(error),
        })
    }

    /// The heap that is unused, and that uploads cannot take meanwhile.
    fn room(&self) -> u64 {
        self.server.heap.unused().saturating_sub(self.server.upload_pool.available_permits() as u64)
    }

    /// 413 if the request had the server to itself, so that asking again would not help.
    fn no_room(&self) -> ApiError {
        let Server { permits, max_permits, settings, .. } = &*self.server;
        let is_alone = permits.available_permits() + 1 == *max_permits;
        match is_alone && self.room() >= settings.parsing_bytes() / 2 {
            true => too_costly(),
            false => ApiError::memory_full(),
        }
    }
}

fn too_costly() -> ApiError {
    let message = "the request's JSON, template and tokens need more memory than the server has \
                   for one request";
    ApiError::new(413, "request_too_large", message).advising("--max-request gives it more")
}
