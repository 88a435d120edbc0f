//! The asynchronous I/O queue that io_uring and the thread pool both provide.

use std::io;
use std::os::fd::BorrowedFd;

use super::request::IoRequest;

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
