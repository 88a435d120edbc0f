//! An HTTP server with OpenAI's API, on plain threads, whose memory is bounded before it starts.
//!
//! ```text
//! a fixed pool of connections ─► the reader ─► the worker ─► events, back to each connection
//! ```
//!
//! The reader turns bodies into prompts one at a time, since that takes a hundred times their size.
//! The worker owns the session. A request holds a [`Ticket`] from before its body is read until the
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
use self::worker::Order;
use crate::conversation::Scribe;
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
    pub tickets: usize,
    pub most_request_bytes: u64,
    pub keep_alive: Duration,
    pub defaults: Defaults,
}

impl Settings {
    /// What the server holds beside the session, at most.
    pub fn reserved_bytes(&self) -> u64 {
        let for_each_byte = READING_BYTES + WAITING_BYTES * self.tickets as u64;
        (self.tickets + SPARE_CONNECTIONS) as u64 * CONNECTION_BYTES
            + self.most_request_bytes * for_each_byte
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
    orders: Sender<Order>,
    tickets_out: Arc<AtomicUsize>,
    is_healthy: AtomicBool,
    metrics: Mutex<Metrics>,
}

/// The right to run or wait.
struct Ticket(Arc<AtomicUsize>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Server {
    fn ticket(&self) -> Option<Ticket> {
        let take = |out| (out < self.settings.tickets).then_some(out + 1);
        let taken = self.tickets_out.try_update(Ordering::Relaxed, Ordering::Relaxed, take);
        taken.ok().map(|_| Ticket(Arc::clone(&self.tickets_out)))
    }

    fn metrics(&self) -> MutexGuard<'_, Metrics> {
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Serves until a signal asks to stop, or the session fails for good. `options` are the session's.
pub(crate) fn serve(
    listener: TcpListener,
    (session, options): (Session, &Options),
    scribe: Scribe,
    settings: Settings,
    log: fn(std::fmt::Arguments<'_>),
) -> Result<(), Error> {
    let ((readings, to_read), (orders, to_run)) = (mpsc::channel::<Reading>(), mpsc::channel());
    let bounds = session.scheduler.bounds();
    let reader = Reader { scribe, bounds, defaults: settings.defaults };
    let server = Arc::new(Server {
        settings,
        context: bounds.context,
        started: response::now(),
        readings,
        orders,
        tickets_out: Arc::default(),
        is_healthy: true.into(),
        metrics: Mutex::default(),
    });

    spawn("reader", move || {
        for (endpoint, body, answer) in to_read {
            let _ = answer.send(reader.read(endpoint, &body));
        }
    })?;
    let listener = Arc::new(listener);
    for _ in 0..server.settings.tickets + SPARE_CONNECTIONS {
        let (server, listener) = (Arc::clone(&server), Arc::clone(&listener));
        spawn("connection", move || connection::accept_for_ever(&server, &listener))?;
    }
    worker::work(&server, session, options, to_run, log)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    spawned.map(drop).map_err(Error::file("start", "a thread of the server"))
}
