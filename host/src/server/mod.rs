//! An HTTP server for OpenAI's and Anthropic's APIs, whose memory is bounded before it starts.
//!
//! ```text
//! transport ─► routes ─► parser ─► choices ─► engine loop ─► events ─► relay ─► transport
//! ```
//!
//! | thread | modules | does |
//! |---|---|---|
//! | `http` | [`transport`], [`routes`], [`cors`], [`choices`], [`relay`], [`request_log`] | every connection, with hyper on a current-thread runtime |
//! | `parser` | [`parser`] | parses, templates and tokenizes one request at a time |
//! | main | [`engine_loop`], [`answer`] | owns the session, and runs the scheduler's continuous batching |
//!
//! Only the dialects ([`openai`], [`responses`], [`anthropic`]) know an API's fields. The rest sees
//! the types of [`completion`] and [`events`].
//!
//! It uses only the crate's public interface, which `examples/server_outside.rs` proves.
//!
//! A request holds a permit from when its body is complete until its answer has ended,
//! which bounds the queues between the threads. [`settings`] divides the server's memory.

mod answer;
mod anthropic;
mod api_error;
mod choices;
mod completion;
mod cors;
mod encoded;
mod engine_loop;
mod events;
mod fields;
mod metrics;
mod object;
mod openai;
mod parser;
mod reasoning;
mod relay;
mod request_log;
mod responses;
mod routes;
mod settings;
mod shared;
mod thinking_budget;
mod transcript;
mod transport;

use std::io;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use forebay_os::heap::HeapShare;
use tokio::sync::Semaphore;

pub(crate) use self::completion::Defaults;
pub(crate) use self::cors::Origin;
use self::engine_loop::Submission;
use self::parser::Parser;
pub(crate) use self::settings::Settings;
use self::shared::Server;
use self::transport::{ConnectionLimits, Transport};
use crate::chat::ChatCodec;
use crate::{Error, Session};

/// A server that takes connections, and whose requests wait for [`run`](Self::run).
pub(crate) struct Listening {
    server: Arc<Server>,
    session: Session,
    submissions: mpsc::Receiver<Submission>,
}

/// Why the server could not start.
#[derive(Debug)]
pub(crate) enum StartError {
    /// `RLIMIT_NOFILE` leaves it no connections.
    OpenFiles { limit: usize, needed: usize },
    /// The system refused it one of its parts.
    System { part: &'static str, source: io::Error },
}

/// Starts the server's threads. The calling thread must be the one that runs the engine loop.
pub(crate) fn start(
    listener: TcpListener,
    session: Session,
    codec: ChatCodec,
    settings: Settings,
) -> Result<Listening, StartError> {
    let connections = ConnectionLimits::within_descriptors(&settings)?;
    let (to_parser, unparsed) = mpsc::channel();
    let (to_engine, submissions) = mpsc::channel();
    let limits = session.limits();
    let server = Arc::new(Server {
        context: limits.context,
        sequences: session.sequences(),
        started: shared::unix_seconds(),
        to_parser,
        to_engine,
        engine_thread: thread::current(),
        permits: Arc::new(Semaphore::new(connections.permits)),
        max_permits: connections.permits,
        upload_pool: Arc::new(Semaphore::new(settings.upload_bytes() as usize)),
        heap: HeapShare::new(settings.heap_bytes()),
        open_responses: 0.into(),
        is_healthy: true.into(),
        metrics: Mutex::default(),
        settings,
    });
    let transport = Transport::new(Arc::clone(&server), listener, connections)
        .map_err(|source| StartError::System { part: "the server's event loop", source })?;
    let parser = Parser { server: Arc::clone(&server), codec, limits };
    spawn("parser", move || parser.run(unparsed))?;
    spawn("http", move || transport.run())?;
    Ok(Listening { server, session, submissions })
}

impl Listening {
    /// Serves until a signal asks to stop, or the session fails for good.
    pub fn run(self) -> Result<(), Error> {
        engine_loop::run(&self.server, self.session, self.submissions)
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), StartError> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    spawned
        .map(drop)
        .map_err(|source| StartError::System { part: "a thread of the server", source })
}
