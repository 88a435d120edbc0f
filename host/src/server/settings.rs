//! The server's limits, and its share of the memory budget. Each part of the share is a cap that
//! some module enforces, and all grow with the largest request, and so by default with the budget.

use std::fmt;
use std::time::Duration;

use forebay_shared::size::{KIB, MIB};

use super::completion::Defaults;
use super::cors::Origin;

/// The kernel's objects for a socket, and its task here.
const SOCKET_BYTES: u64 = 5 * KIB;
/// The kernel may overfill a send buffer by one segment.
const SEGMENT_BYTES: u64 = 64 * KIB;
/// The heap that does not depend on a request's size: hyper's buffers, answers and templates.
const BASE_HEAP_BYTES: u64 = 2 * MIB;
/// The heap for parsing, as a multiple of the largest request. It is an allowance, not a worst
/// case: a request that needs more is refused.
const PARSING_REQUESTS: u64 = 64;
/// The requests whose tokens and tools that allowance holds too.
const COVERED_PERMITS: u64 = 24;
/// The heap that each further one keeps until it ends, as a multiple of the largest request.
const QUEUED_REQUESTS: u64 = 3;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub model_name: String,
    pub api_key: Option<String>,
    /// Whose web pages may call the server.
    pub cors_origins: Vec<Origin>,
    /// The requests that run or wait at one time.
    pub permits: usize,
    /// The size of request for which every place in the queue has room.
    pub max_request_bytes: u64,
    /// The largest body that is read, if the others leave room for it.
    pub max_body_bytes: u64,
    pub keep_alive: Duration,
    /// Multiplies how long it waits for a client.
    pub timeout_scale: u32,
    pub defaults: Defaults,
    pub logs_requests: bool,
    /// Takes a line for the operator, and does not block.
    pub log: fn(fmt::Arguments<'_>),
}

impl Settings {
    /// What the server holds beside the session, at most.
    pub fn reserved_bytes(&self) -> u64 {
        // There are two buffers, and Linux doubles each for its bookkeeping.
        let active_bytes = SOCKET_BYTES + SEGMENT_BYTES + 4 * self.socket_buffer_bytes();
        self.active_connections() as u64 * active_bytes
            + self.silent_connections() as u64 * SOCKET_BYTES
            + self.heap_bytes()
    }

    /// The most connections that have sent something.
    pub(super) fn active_connections(&self) -> usize {
        self.permits + self.spare_connections()
    }

    /// The most connections that have sent nothing yet, and so have no buffers.
    pub(super) fn silent_connections(&self) -> usize {
        3 * self.spare_connections()
    }

    /// `SO_RCVBUF` and `SO_SNDBUF`. Left alone, the kernel grows them to megabytes, which a cgroup
    /// counts.
    pub(super) fn socket_buffer_bytes(&self) -> u64 {
        (self.max_request_bytes / 16).clamp(8 * KIB, 64 * KIB)
    }

    /// What the heap may grow by while the server runs.
    pub(super) fn heap_bytes(&self) -> u64 {
        let further_permits = (self.permits as u64).saturating_sub(COVERED_PERMITS);
        let queued_bytes = further_permits * QUEUED_REQUESTS * self.max_request_bytes;
        self.parsing_bytes() + self.upload_bytes() + queued_bytes
    }

    /// The most that one request may take while it is parsed. Answers live in the same room.
    pub(super) fn parsing_bytes(&self) -> u64 {
        BASE_HEAP_BYTES + PARSING_REQUESTS * self.max_request_bytes
    }

    /// The part of the heap for bodies that are arriving, or waiting for the parser.
    pub(super) fn upload_bytes(&self) -> u64 {
        (self.permits as u64 + 1) * self.max_request_bytes
    }

    pub(super) fn body_limit(&self) -> u64 {
        self.max_body_bytes.min(self.upload_bytes())
    }

    /// The events that a choice may hold while those before it are written. It has a permit.
    pub(super) fn lead_bytes(&self) -> usize {
        2 * self.max_request_bytes as usize
    }

    /// Those beyond the permits: for uploads, keep-alive, refusals, health checks and metrics.
    fn spare_connections(&self) -> usize {
        (self.max_request_bytes / KIB).clamp(16, 256) as usize
    }
}
