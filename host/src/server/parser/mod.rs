//! The parser thread: turns a request's body into tokens for the scheduler. It takes one request
//! at a time, and only after it has reserved the heap that this one needs.

mod encoding;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use forebay_os::platform;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use super::api_error::ApiError;
use super::choices::Choices;
use super::completion::{ResponseWriter, Route, Task};
use super::relay::Relay;
use super::request_log::Record;
use super::shared::Server;
use super::transport::{self, JSON, Response, Upload};
use crate::ModelLimits;
use crate::chat::{ChatCodec, encoding_bytes, parsed_bytes};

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
        let (mut choices, writer) = match self {
            Self::Generate(choices, writer) => (choices, writer),
            Self::Json(json) => return Ok(transport::whole(200, JSON, json.to_string())),
        };
        choices.submit(Arc::new(permit), arrived.into_std());
        Relay::new(*choices, writer, arrived, record).into_response().await
    }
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

        match task {
            Task::Generate(completion, mut writer) => {
                let (prompts, answers) =
                    self.encode_completion(completion).map_err(|error| writer.refuse(error))?;
                let server = Arc::clone(&self.server);
                let choices = Choices::new(server, prompts, answers, &*writer);
                Ok(Prepared::Generate(Box::new(choices), writer))
            }
            Task::Count(prompt, respond) => {
                let (tokens, _) = self.encode(prompt, usize::MAX)?;
                Ok(Prepared::Json(respond(tokens.len())))
            }
        }
    }

    /// The heap that is unused, and that uploads cannot take meanwhile.
    fn room(&self) -> usize {
        let Server { heap, upload_pool, .. } = &*self.server;
        (heap.unused() as usize).saturating_sub(upload_pool.available_permits())
    }

    /// 413 if the request had the server to itself, so that asking again would not help.
    fn no_room(&self) -> ApiError {
        let Server { permits, max_permits, upload_pool, settings, .. } = &*self.server;
        let uploaded = settings.upload_bytes() - upload_pool.available_permits() as u64;
        let is_alone =
            permits.available_permits() + 1 == *max_permits && uploaded <= settings.body_limit();
        match is_alone && self.room() as u64 >= settings.parsing_bytes() / 2 {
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
