//! The server's limits, and the memory that they let it take.

use std::fmt;
use std::time::Duration;

use forebay_shared::size::KIB;

use super::request::Defaults;

/// Connections beyond the permits: for refusals, health checks and metrics.
const SPARE_CONNECTIONS: usize = 16;
/// A connection's stacks, its buffers and its socket's.
const CONNECTION_BYTES: u64 = 96 * KIB;
/// What parsing, templating and tokenizing take for each byte of a request.
const PARSING_BYTES: u64 = 128;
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
    /// Takes a line for the operator.
    pub log: fn(fmt::Arguments<'_>),
}

impl Settings {
    /// The size of the thread pool that serves connections.
    pub(super) fn connections(&self) -> usize {
        self.permits + SPARE_CONNECTIONS
    }

    /// What the server holds beside the session, at most.
    pub fn reserved_bytes(&self) -> u64 {
        let for_each_byte = PARSING_BYTES + WAITING_BYTES * self.permits as u64;
        self.connections() as u64 * CONNECTION_BYTES + self.max_request_bytes * for_each_byte
    }
}
