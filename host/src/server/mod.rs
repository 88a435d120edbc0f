//! An OpenAI-compatible HTTP server on plain threads, whose memory is bounded before it starts.
//!
//! ```text
//! a thread pool of connections ─► the parser ─► the engine loop ─► events, back to each connection
//! ```
//!
//! One parser thread tokenizes requests one at a time, since that takes a hundred times their size.
//! The engine loop owns the session, and runs the scheduler's continuous batching. A request holds
//! a [permit](permits) from before its body is read until the engine loop is done with it, which
//! bounds the queue.

mod api_error;
mod connection;
mod engine_loop;
mod http;
mod metrics;
mod permits;
mod request;
mod response;
mod settings;
mod shared;
mod submission;

use std::net::TcpListener;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use self::permits::Permits;
pub(crate) use self::request::Defaults;
use self::request::RequestParser;
pub(crate) use self::settings::Settings;
use self::shared::{Server, Unparsed};
use crate::conversation::ChatCodec;
use crate::{Error, Options, Session};

/// Serves until a signal asks to stop, or the session fails for good. `options` are the session's.
pub(crate) fn serve(
    listener: TcpListener,
    session: Session,
    options: &Options,
    codec: ChatCodec,
    settings: Settings,
) -> Result<(), Error> {
    let (to_parser, unparsed) = mpsc::channel();
    let (to_engine, submissions) = mpsc::channel();
    let limits = session.scheduler.limits();
    let parser = RequestParser { codec, limits, defaults: settings.defaults };
    let server = Arc::new(Server {
        permits: Permits::new(settings.permits),
        settings,
        context: limits.context,
        started: response::now(),
        to_parser,
        to_engine,
        is_healthy: true.into(),
        metrics: Mutex::default(),
    });

    spawn("parser", move || {
        for Unparsed { endpoint, body, reply_to } in unparsed {
            let _ = reply_to.send(parser.parse(endpoint, &body));
        }
    })?;
    let listener = Arc::new(listener);
    for _ in 0..server.settings.connections() {
        let server = Arc::clone(&server);
        let listener = Arc::clone(&listener);
        spawn("connection", move || connection::accept_loop(&server, &listener))?;
    }
    engine_loop::run(&server, session, options, submissions)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    spawned.map(drop).map_err(Error::file("start", "a thread of the server"))
}
