//! The queue on io_uring: no threads, and one system call for a batch of requests.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use forebay_os::uring::Uring;

use super::queue::Queue;
use super::request::{Direction, IoRequest};

impl Queue for Uring<IoRequest> {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn push(&mut self, request: IoRequest) {
        let file = Arc::clone(request.file.file());
        let memory = request.memory.clone();
        self.push(file, request.offset, memory, request.direction == Direction::Write, request);
    }

    fn submit(&mut self) -> io::Result<()> {
        self.submit()
    }

    fn pop(&mut self) -> Option<(IoRequest, io::Result<usize>)> {
        self.pop()
    }

    fn poll_fd(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}
