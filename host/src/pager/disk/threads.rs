//! The queue on a pool of threads, for where io_uring is missing or forbidden.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use super::{Queue, Request};
use crate::os::doorbell::Doorbell;

const THREADS: usize = 6;
const STACK_BYTES: usize = 64 << 10;

/// The threads end when this is dropped. Each request keeps its memory mapped until then.
pub(super) struct Threads {
    requests: Sender<Request>,
    outcomes: Receiver<(Request, io::Result<usize>)>,
    doorbell: Doorbell,
}

impl Threads {
    pub fn new() -> io::Result<Self> {
        let ((requests, waiting), (report, outcomes)) =
            (mpsc::channel::<Request>(), mpsc::channel());
        let (doorbell, far) = Doorbell::pair()?;
        let shared = Arc::new((Mutex::new(waiting), far));
        for _ in 0..THREADS {
            let (shared, report) = (Arc::clone(&shared), report.clone());
            thread::Builder::new().name("reader".into()).stack_size(STACK_BYTES).spawn(
                move || {
                    let (waiting, doorbell) = &*shared;
                    let next = || waiting.lock().ok()?.recv().ok();
                    while let Some(request) = next() {
                        let moved = request.run_once();
                        if report.send((request, moved)).is_ok() {
                            doorbell.ring();
                        }
                    }
                },
            )?;
        }
        Ok(Self { requests, outcomes, doorbell })
    }
}

impl Queue for Threads {
    fn name(&self) -> &'static str {
        "threads"
    }

    fn push(&mut self, request: Request) {
        self.requests.send(request).expect("the readers live as long as their queue");
    }

    fn submit(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn pop(&mut self) -> Option<(Request, io::Result<usize>)> {
        // An outcome is sent before its ring, so none is missed by looking again after answering.
        self.outcomes.try_recv().ok().or_else(|| {
            self.doorbell.answer();
            self.outcomes.try_recv().ok()
        })
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}
