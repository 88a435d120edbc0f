//! Asynchronous disk I/O: whole reads and writes, many in flight, on io_uring or a thread pool.

mod file;
mod queue;
mod request;
mod threads;
#[cfg(all(target_os = "linux", not(feature = "posix")))]
mod uring;

use std::os::fd::BorrowedFd;
use std::time::Instant;
use std::{env, fmt, io};

pub use self::file::{DiskFile, FileId};
pub use self::queue::Queue;
pub use self::request::{Direction, IoRequest};
use super::counters::{Counters, DiskTransfer};
use super::error::PagerError;
use crate::device::DeviceMemory;

/// The most requests outstanding.
const DEPTH: u32 = 256;

/// io_uring where the kernel allows it, else threads, unless `FOREBAY_READER` chooses. Also says
/// whether to try direct I/O.
pub fn default_queue() -> Result<(Box<dyn Queue>, bool), PagerError> {
    let choice = env::var_os("FOREBAY_READER").unwrap_or_default().to_string_lossy().into_owned();
    #[cfg(all(target_os = "linux", not(feature = "posix")))]
    let uring = || Ok(Box::new(forebay_os::uring::Uring::new(DEPTH)?) as Box<dyn Queue>);
    #[cfg(any(not(target_os = "linux"), feature = "posix"))]
    let uring = || Err(io::Error::from(io::ErrorKind::Unsupported));
    let threads = || Ok(Box::new(threads::Threads::new()?) as Box<dyn Queue>);
    let queue = match choice.as_str() {
        "" => uring().or_else(|_: io::Error| threads()),
        "io-uring" => uring(),
        "threads" | "buffered" => threads(),
        _ => return Err(PagerError::UnknownReader(choice)),
    };
    Ok((
        queue.map_err(|source| PagerError::Setup { what: "the disk's queue", source })?,
        choice != "buffered",
    ))
}

/// `queue`, unless the kernel cannot read into `memory`. Threads then copy through buffers.
pub(super) fn able_to_fill(
    memory: &DeviceMemory,
    queue: Box<dyn Queue>,
) -> Result<Box<dyn Queue>, PagerError> {
    if !memory.is_behind_bus() {
        return Ok(queue);
    }
    let threads = threads::Threads::new();
    Ok(Box::new(threads.map_err(|source| PagerError::Setup { what: "the disk's queue", source })?))
}

/// How the checkpoint is being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reader {
    queue: &'static str,
    is_direct: bool,
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} reads through {}",
            if self.is_direct { "direct" } else { "buffered" },
            self.queue
        )
    }
}

pub(super) struct Disk {
    queue: Box<dyn Queue>,
    in_flight: u32,
    busy_since: Instant,
    counters: Counters,
    transfers: Option<Vec<DiskTransfer>>,
}

impl Disk {
    pub fn new(queue: Box<dyn Queue>) -> Self {
        Self {
            queue,
            in_flight: 0,
            busy_since: Instant::now(),
            counters: Counters::default(),
            transfers: None,
        }
    }

    pub fn start(&mut self, request: IoRequest) {
        assert!(self.in_flight < DEPTH, "the staging rings and the preload bound their requests");
        if self.in_flight == 0 {
            self.busy_since = request.started;
        }
        self.in_flight += 1;
        self.queue.push(request);
    }

    pub fn submit(&mut self) -> io::Result<()> {
        self.queue.submit()
    }

    /// A request that is complete, or has failed.
    pub fn next_finished(&mut self) -> Option<(IoRequest, io::Result<()>)> {
        loop {
            let (mut request, moved) = self.queue.pop()?;
            match request.advance(moved) {
                Ok(false) => self.queue.push(request),
                outcome => {
                    self.count(&request);
                    return Some((request, outcome.map(drop)));
                }
            }
        }
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn poll_fd(&self) -> BorrowedFd<'_> {
        self.queue.poll_fd()
    }

    pub fn reader(&self, is_direct: bool) -> Reader {
        Reader { queue: self.queue.name(), is_direct }
    }

    /// Every read counts as streamed.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn take_transfers(&mut self) -> Vec<DiskTransfer> {
        self.transfers.replace(Vec::new()).unwrap_or_default()
    }

    fn count(&mut self, request: &IoRequest) {
        let ended = Instant::now();
        let bytes = request.whole_bytes;
        let is_write = request.direction == Direction::Write;
        self.in_flight -= 1;
        self.counters.transfers += 1;
        self.counters.busy += ended - std::mem::replace(&mut self.busy_since, ended);
        *if is_write {
            &mut self.counters.spilled_bytes
        } else {
            &mut self.counters.streamed_bytes
        } += bytes;
        if let Some(transfers) = &mut self.transfers {
            transfers.push(DiskTransfer {
                page: request.page,
                is_write,
                bytes,
                started: request.started,
                ended,
            });
        }
    }
}
