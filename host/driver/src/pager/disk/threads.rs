//! The queue on a thread pool, for where io_uring is missing or forbidden.

use std::collections::hash_map::{Entry, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use forebay_os::doorbell::Doorbell;

use super::queue::Queue;
use super::request::IoRequest;

const THREADS: usize = 6;
const STACK_BYTES: usize = 64 << 10;

/// How long a drop waits for each request.
const TIMEOUT: Duration = Duration::from_secs(1);

type Outcome = (IoRequest, io::Result<usize>);

/// The threads end when this is dropped. Each request keeps its memory mapped until then.
pub(super) struct Threads {
    /// A pool for each disk, so that a slow one cannot take the threads of another.
    pools: HashMap<u64, Sender<IoRequest>>,
    reporter: Reporter,
    outcomes: Receiver<Outcome>,
    doorbell: Doorbell,
    outstanding: usize,
}

#[derive(Clone)]
struct Reporter(Sender<Outcome>, Arc<Doorbell>);

impl Reporter {
    fn report(&self, outcome: Outcome) {
        if self.0.send(outcome).is_ok() {
            self.1.ring();
        }
    }
}

impl Threads {
    pub fn new() -> io::Result<Self> {
        let (report, outcomes) = mpsc::channel();
        let (doorbell, far_end) = Doorbell::pair()?;
        let reporter = Reporter(report, Arc::new(far_end));
        Ok(Self { pools: HashMap::new(), reporter, outcomes, doorbell, outstanding: 0 })
    }

    fn pool(&mut self, device: u64) -> io::Result<&Sender<IoRequest>> {
        let vacant = match self.pools.entry(device) {
            Entry::Occupied(pool) => return Ok(pool.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let (requests, waiting) = mpsc::channel::<IoRequest>();
        let waiting = Arc::new(Mutex::new(waiting));
        for _ in 0..THREADS {
            let waiting = Arc::clone(&waiting);
            let reporter = self.reporter.clone();
            thread::Builder::new().name("reader".into()).stack_size(STACK_BYTES).spawn(
                move || {
                    let next = || waiting.lock().ok()?.recv().ok();
                    while let Some(request) = next() {
                        let moved = request.run_once();
                        reporter.report((request, moved));
                    }
                },
            )?;
        }
        Ok(vacant.insert(requests))
    }
}

impl Drop for Threads {
    /// A request that ran on would write to a card after its session, and its mapping would keep
    /// the card locked against the next one.
    fn drop(&mut self) {
        while self.outstanding > 0 && self.outcomes.recv_timeout(TIMEOUT).is_ok() {
            self.outstanding -= 1;
        }
    }
}

impl Queue for Threads {
    fn name(&self) -> &'static str {
        "threads"
    }

    fn push(&mut self, request: IoRequest) {
        self.outstanding += 1;
        match self.pool(request.file.device) {
            Ok(pool) => pool.send(request).expect("the readers live as long as their queue"),
            // Not as it is: the usual cause is `EAGAIN`, which would be taken for "try again".
            Err(error) => self.reporter.report((request, Err(io::Error::other(error)))),
        }
    }

    fn submit(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn pop(&mut self) -> Option<(IoRequest, io::Result<usize>)> {
        // An outcome is sent before its ring, so none is missed by looking again after answering.
        let outcome = self.outcomes.try_recv().ok().or_else(|| {
            self.doorbell.acknowledge();
            self.outcomes.try_recv().ok()
        })?;
        self.outstanding -= 1;
        Some(outcome)
    }

    fn poll_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use forebay_os::SharedMemory;
    use forebay_shared::program::PageId;

    use super::super::file::{DiskFile, FileId};
    use super::super::request::Direction;
    use super::*;

    #[test]
    fn no_request_outlives_the_queue() {
        const BYTES: u64 = 1 << 20;
        let file = DiskFile::new(File::open("/dev/zero").unwrap(), false);
        let mut threads = Threads::new().unwrap();
        for page in 0..4 * THREADS as u32 {
            let memory = SharedMemory::new(BYTES).unwrap().map().unwrap();
            let file = Arc::clone(&file);
            threads.push(IoRequest::new(
                PageId(page),
                FileId::Spill,
                file,
                Direction::Read,
                0..BYTES,
                memory,
            ));
        }
        drop(threads);
        assert_eq!(Arc::strong_count(&file), 1);
    }
}
