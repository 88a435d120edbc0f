//! An HTTP server with OpenAI's API, on plain threads, whose memory is bounded before it starts.
//!
//! ```text
//! a fixed pool of connections ─► the reader ─► the worker ─► events, back to each connection
//! ```
//!
//! The reader turns bodies into prompts one at a time, since that takes a hundred times their size.
//! The worker owns the session. A request holds a [`Permit`] from before its body is read until the
//! worker is done with it, and there are only so many tickets.

mod api_error;
mod connection;
mod http;
mod metrics;
mod request;
mod response;
mod worker;

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use forebay_shared::size::KIB;

use self::api_error::ApiError;
use self::metrics::Metrics;
pub(crate) use self::request::Defaults;
use self::request::{Endpoint, Prepared, Reader};
use self::worker::Submission;
use crate::conversation::ChatCodec;
use crate::{Error, Options, Session};

/// Connections beyond the tickets: for refusals, health checks and metrics.
const SPARE_CONNECTIONS: usize = 16;
/// A connection's stacks, its buffers and its socket's.
const CONNECTION_BYTES: u64 = 96 * KIB;
/// What parsing, rendering and encoding take for each byte of a request.
const READING_BYTES: u64 = 128;
/// What a request holds for each of its bytes until it ends: the body, then tokens and tools.
const WAITING_BYTES: u64 = 4;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub model_name: String,
    pub api_key: Option<String>,
    /// The requests that run or wait at one time.
    pub permits: usize,
    pub max_request_bytes: u64,
    pub keep_alive: Duration,
    pub defaults: Defaults,
}

impl Settings {
    /// What the server holds beside the session, at most.
    pub fn reserved_bytes(&self) -> u64 {
        let for_each_byte = READING_BYTES + WAITING_BYTES * self.permits as u64;
        (self.permits + SPARE_CONNECTIONS) as u64 * CONNECTION_BYTES
            + self.max_request_bytes * for_each_byte
    }
}

type Reading = (Endpoint, Vec<u8>, Sender<Result<Prepared, ApiError>>);

/// What all threads share.
struct Server {
    settings: Settings,
    context: usize,
    /// When it started, in seconds since 1970.
    started: u64,
    readings: Sender<Reading>,
    submissions: Sender<Submission>,
    permits_out: Arc<AtomicUsize>,
    is_healthy: AtomicBool,
    metrics: Mutex<Metrics>,
}

/// The right to run or wait.
struct Permit(Arc<AtomicUsize>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Server {
    fn permit(&self) -> Option<Permit> {
        let take = |out| (out < self.settings.permits).then_some(out + 1);
        let taken = self.permits_out.try_update(Ordering::Relaxed, Ordering::Relaxed, take);
        taken.ok().map(|_| Permit(Arc::clone(&self.permits_out)))
    }

    fn metrics(&self) -> MutexGuard<'_, Metrics> {
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Serves until a signal asks to stop, or the session fails for good. `options` are the session's.
pub(crate) fn serve(
    listener: TcpListener,
    (session, options): (Session, &Options),
    codec: ChatCodec,
    settings: Settings,
    log: fn(std::fmt::Arguments<'_>),
) -> Result<(), Error> {
    let ((readings, to_read), (submissions, to_run)) =
        (mpsc::channel::<Reading>(), mpsc::channel());
    let limits = session.scheduler.limits();
    let reader = Reader { codec, limits, defaults: settings.defaults };
    let server = Arc::new(Server {
        settings,
        context: limits.context,
        started: response::now(),
        readings,
        submissions,
        permits_out: Arc::default(),
        is_healthy: true.into(),
        metrics: Mutex::default(),
    });

    spawn("reader", move || {
        for (endpoint, body, answer) in to_read {
            let _ = answer.send(reader.read(endpoint, &body));
        }
    })?;
    let listener = Arc::new(listener);
    for _ in 0..server.settings.permits + SPARE_CONNECTIONS {
        let (server, listener) = (Arc::clone(&server), Arc::clone(&listener));
        spawn("connection", move || connection::accept_for_ever(&server, &listener))?;
    }
    worker::work(&server, session, options, to_run, log)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    spawned.map(drop).map_err(Error::file("start", "a thread of the server"))
}
