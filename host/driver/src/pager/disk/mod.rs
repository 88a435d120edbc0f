//! Whole reads and writes, many in flight, over a [`Queue`] that may cut them short.

mod threads;
#[cfg(all(target_os = "linux", not(feature = "posix")))]
mod uring;

use std::fs::File;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use std::{env, fmt, io};

use forebay_os::{Span, platform};
use forebay_shared::program::PageId;

use super::error::PagerError;
use super::files::FileId;
use super::{Counters, DiskTransfer};
use crate::device::DeviceMemory;

/// The most requests outstanding.
const DEPTH: u32 = 256;

/// Runs single `pread`s and `pwrite`s in the background.
pub trait Queue: Send {
    fn name(&self) -> &'static str;

    /// Queues the part of a request that is left, for the next `submit`.
    fn push(&mut self, request: IoRequest);

    fn submit(&mut self) -> io::Result<()>;

    /// A request that has had its turn, and the bytes that moved.
    fn pop(&mut self) -> Option<(IoRequest, io::Result<usize>)>;

    /// Readable when `pop` has something.
    fn poll_fd(&self) -> BorrowedFd<'_>;
}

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

/// A file that passes the page cache by for as long as its file system lets it.
#[derive(Debug)]
pub(super) struct DiskFile {
    file: Arc<File>,
    /// The disk that it lies on.
    device: u64,
    is_direct: AtomicBool,
}

impl DiskFile {
    pub fn new(file: File, direct: bool) -> Arc<Self> {
        let is_direct = direct && platform::set_direct(&file, true).is_ok();
        if !is_direct {
            // This only turns read-ahead off, which would take memory outside the budget.
            let _ = platform::set_direct(&file, false);
        }
        let device = file.metadata().map_or(0, |metadata| metadata.dev());
        Arc::new(Self { file: Arc::new(file), device, is_direct: is_direct.into() })
    }

    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    pub fn is_direct(&self) -> bool {
        self.is_direct.load(Ordering::Relaxed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// A transfer between a file and memory.
#[derive(Debug)]
pub struct IoRequest {
    pub page: PageId,
    pub direction: Direction,
    pub(super) file_id: FileId,
    file: Arc<DiskFile>,
    /// Where the part that is left starts in the file.
    pub offset: u64,
    /// The part that is left. A read may reach past the file's end, to fill its last block.
    pub memory: Span,
    /// Where the bytes that matter lie in the file.
    needed: Range<u64>,
    whole_bytes: u64,
    was_direct: bool,
    started: Instant,
}

impl IoRequest {
    pub(super) fn new(
        page: PageId,
        (file_id, file): (FileId, Arc<DiskFile>),
        direction: Direction,
        needed: Range<u64>,
        memory: Span,
    ) -> Self {
        let (offset, whole_bytes, was_direct, started) =
            (needed.start, memory.len(), file.is_direct(), Instant::now());
        Self {
            page,
            direction,
            file_id,
            file,
            offset,
            memory,
            needed,
            whole_bytes,
            was_direct,
            started,
        }
    }

    /// Moves what one call moves.
    pub fn run_once(&self) -> io::Result<usize> {
        match self.direction {
            Direction::Read => self.memory.read_at(&self.file.file, self.offset),
            Direction::Write => self.memory.write_at(&self.file.file, self.offset),
        }
    }

    /// Moves all of it on this thread.
    pub(super) fn run_to_end(mut self) -> io::Result<()> {
        while !self.advance(self.run_once())? {}
        Ok(())
    }

    /// Takes the outcome of one call, and says whether the request is complete.
    fn advance(&mut self, outcome: io::Result<usize>) -> io::Result<bool> {
        match outcome {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => {
                (self.offset, self.memory) =
                    (self.offset + moved as u64, self.memory.rest(moved as u64))
            }
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                ) => {}
            // Some file systems accept the flag, and refuse the first read.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && self.was_direct => {
                platform::set_direct(&self.file.file, false)?;
                self.file.is_direct.store(false, Ordering::Relaxed);
            }
            Err(error) => return Err(error),
        }
        let is_complete = self.offset >= self.needed.end;
        if is_complete && !self.was_direct {
            // The page cache counts against the budget, and only clean pages can be dropped.
            if self.direction == Direction::Write {
                self.file.file.sync_data()?;
            }
            platform::drop_cached(&self.file.file, self.needed.start, self.whole_bytes);
        }
        self.was_direct = self.file.is_direct();
        Ok(is_complete)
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
        assert!(self.in_flight < DEPTH, "the lanes and the preload bound their requests");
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
        let (ended, bytes, is_write) =
            (Instant::now(), request.whole_bytes, request.direction == Direction::Write);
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
