//! A connection's thread: routes one request, checks its API key, and relays the engine loop's
//! events as one JSON body or as server-sent events (SSE).

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::api_error::ApiError;
use super::http::{Connection, Head};
use super::request::{Endpoint, Prepared};
use super::response::Response;
use super::shared::{Server, Unparsed};
use super::submission::{Event, Submission};

const JSON: &str = "application/json";
/// How often a waiting connection looks whether its client is still there.
const POLL: Duration = Duration::from_millis(100);

/// Why a request did not get its answer.
enum Failure {
    Api(ApiError),
    ClientLeft,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::ClientLeft
    }
}

pub(super) fn accept_loop(server: &Server, listener: &TcpListener) {
    loop {
        let Ok(mut connection) = listener.accept().and_then(|(stream, _)| Connection::new(stream))
        else {
            // Out of descriptors, most likely, until another connection ends.
            std::thread::sleep(POLL);
            continue;
        };
        // A response that has begun cannot change its status. Its client sees that it has no end.
        if let (Err(Failure::Api(error)), None) =
            (route(server, &mut connection), connection.status)
        {
            let _ = connection.respond(error.status, JSON, &error.json().to_string());
        }
        if let Some(status) = connection.status {
            *server.metrics().responses.entry(status).or_default() += 1;
        }
        connection.close();
    }
}

fn route(server: &Server, connection: &mut Connection) -> Result<(), Failure> {
    let head = connection.read_head()?;
    let path = head.path.trim_end_matches('/');
    let name = &server.settings.model_name;
    let only = |connection: &mut Connection, methods: &'static str| {
        connection.allowed_methods = methods;
        match methods.split(", ").any(|method| method == head.method) {
            true => Ok(()),
            false => {
                Err(ApiError::new(405, "method_not_allowed", format!("{path} takes {methods}")))
            }
        }
    };
    let model = || json!({"id": name, "object": "model", "created": server.started, "owned_by": "forebay", "max_model_len": server.context});
    if path != "/health" {
        authorize(server, &head)?;
    }
    let body = match path {
        "/v1/chat/completions" | "/v1/completions" => {
            only(connection, "POST")?;
            let endpoint = if path == "/v1/completions" { Endpoint::Text } else { Endpoint::Chat };
            return complete(server, connection, &head, endpoint);
        }
        "/metrics" => {
            only(connection, "GET, HEAD")?;
            let text = server.metrics().to_string();
            return Ok(connection.respond(200, "text/plain; version=0.0.4", &text)?);
        }
        "/health" if server.is_healthy.load(Ordering::Relaxed) => json!({"status": "ok"}),
        "/health" => Err(ApiError::new(503, "restarting", "the board is restarting"))?,
        "/v1/models" => json!({"object": "list", "data": [model()]}),
        _ => match path.strip_prefix("/v1/models/") {
            Some(id) if id == name || percent_decoded(id) == name.as_bytes() => model(),
            Some(_) => {
                Err(ApiError::new(404, "model_not_found", format!("the only model is {name}")))?
            }
            None => Err(ApiError::new(
                404,
                "unknown_url",
                format!("there is nothing at {}", head.path),
            ))?,
        },
    };
    only(connection, "GET, HEAD")?;
    Ok(connection.respond(200, JSON, &body.to_string())?)
}

fn percent_decoded(path: &str) -> Vec<u8> {
    let mut parts = path.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let byte = part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        bytes.push(byte.unwrap_or(b'%'));
        bytes.extend(part.bytes().skip(if byte.is_some() { 2 } else { 0 }));
    }
    bytes
}

fn authorize(server: &Server, head: &Head) -> Result<(), ApiError> {
    // Comparing digests takes a time that says nothing of the key.
    let hash = |key: &[u8]| digest(&SHA256, key).as_ref().to_vec();
    match &server.settings.api_key {
        Some(key) if head.bearer.as_deref().map(hash) != Some(hash(key.as_bytes())) => {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            Err(ApiError::new(401, "invalid_api_key", message))
        }
        // Any page that the user opens can reach loopback.
        None if head.has_origin => {
            Err(ApiError::new(403, "origin_not_allowed", "requests from web pages need --api-key"))
        }
        _ => Ok(()),
    }
}

fn complete(
    server: &Server,
    connection: &mut Connection,
    head: &Head,
    endpoint: Endpoint,
) -> Result<(), Failure> {
    let permit = server.permits.try_acquire().ok_or_else(|| {
        ApiError::new(429, "queue_full", "the queue is full; try again, or raise --queue")
    })?;
    let body = connection.read_body(head, server.settings.max_request_bytes)?;
    let arrived = Instant::now();
    let (reply_to, prepared) = mpsc::channel();
    let _ = server.to_parser.send(Unparsed { endpoint, body, reply_to });
    let Prepared { request, reply, format } =
        prepared.recv().map_err(|_| ApiError::stopping())??;

    // The request is cancelled as soon as this is dropped, however this function ends.
    let presence = Arc::new(());
    let (events, received) = mpsc::channel();
    let client = Arc::downgrade(&presence);
    let _ = server.to_engine.send(Submission { request, reply, events, client, arrived, permit });
    let response = Response::new(format, &server.settings.model_name);
    let mut relay =
        Relay { connection, received, keep_alive: server.settings.keep_alive, last_write: arrived };
    if format.is_streamed { relay.stream(response) } else { relay.whole(response) }
}

struct Relay<'a> {
    connection: &'a mut Connection,
    received: Receiver<Event>,
    keep_alive: Duration,
    last_write: Instant,
}

impl Relay<'_> {
    fn stream(&mut self, mut response: Response) -> Result<(), Failure> {
        self.connection.begin("text/event-stream")?;
        self.send_events(response.opening())?;
        loop {
            match self.next_event()? {
                None => self.send(": keep-alive\n\n")?,
                Some(Event::Delta(delta)) => self.send_events([response.chunk(delta)])?,
                Some(Event::Done(outcome)) => {
                    self.send_events(response.closing(&outcome))?;
                    self.send("data: [DONE]\n\n")?;
                    return Ok(self.send("")?);
                }
                Some(Event::Failed(error)) => {
                    self.send_events([error.json()])?;
                    return Ok(self.send("")?);
                }
            }
        }
    }

    /// JSON may start with white space, and so that is what keeps a slow answer alive.
    fn whole(&mut self, response: Response) -> Result<(), Failure> {
        let mut deltas = Vec::new();
        let body = loop {
            match self.next_event()? {
                None if self.connection.status.is_none() => self.connection.begin(JSON)?,
                None => self.send("\n")?,
                Some(Event::Delta(delta)) => deltas.push(delta),
                Some(Event::Done(outcome)) => break response.whole(deltas, &outcome).to_string(),
                Some(Event::Failed(error)) => return Err(error.into()),
            }
        };
        if self.connection.status.is_none() {
            return Ok(self.connection.respond(200, JSON, &body)?);
        }
        self.send(&body)?;
        Ok(self.send("")?)
    }

    /// `None` when it is time for a keep-alive.
    fn next_event(&mut self) -> Result<Option<Event>, Failure> {
        loop {
            if self.connection.is_closed() {
                return Err(Failure::ClientLeft);
            }
            let Some(left) = self.keep_alive.checked_sub(self.last_write.elapsed()) else {
                self.last_write = Instant::now();
                return Ok(None);
            };
            match self.received.recv_timeout(left.min(POLL)) {
                Err(RecvTimeoutError::Timeout) => {}
                received => {
                    return Ok(Some(received.unwrap_or(Event::Failed(ApiError::stopping()))));
                }
            }
        }
    }

    fn send_events(&mut self, events: impl IntoIterator<Item = Value>) -> io::Result<()> {
        events.into_iter().try_for_each(|event| self.send(&format!("data: {event}\n\n")))
    }

    fn send(&mut self, text: &str) -> io::Result<()> {
        self.last_write = Instant::now();
        self.connection.send(text)
    }
}
