//! Asynchronous reads and writes through io_uring. An operation's file and memory stay alive while the
//! kernel has them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, types};

use crate::doorbell;
use crate::mapping::Span;

/// How long the kernel may refuse operations, and how long a drop waits for each.
const TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(1);

/// One `pread` or `pwrite`, with the caller's tag.
struct Operation<T> {
    tag: T,
    thread: ThreadId,
    _keep_alive: (Arc<File>, Span),
}

/// A submission queue and its completion queue. Its descriptor is readable when an operation has
/// finished.
pub struct Uring<T> {
    ring: IoUring,
    operations: Vec<Option<Operation<T>>>,
}

impl<T> Uring<T> {
    /// Fails where the kernel is too old, or forbids io_uring.
    pub fn new(depth: u32) -> io::Result<Self> {
        let ring = IoUring::new(depth)?;
        let mut probe = io_uring::Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Self { ring, operations: (0..depth).map(|_| None).collect() })
    }

    /// Queues a read into `memory`, or a write of it, for the next [`submit`](Self::submit). Fewer than
    /// `depth` operations must be outstanding.
    pub fn push(&mut self, file: Arc<File>, offset: u64, memory: Span, write: bool, tag: T) {
        let index = self.operations.iter().position(Option::is_none).expect("a free entry");
        let descriptor = types::Fd(file.as_raw_fd());
        let start = memory.start();
        let bytes = u32::try_from(memory.len()).unwrap_or(1 << 30);
        let entry = if write {
            opcode::Write::new(descriptor, start, bytes).offset(offset).build()
        } else {
            opcode::Read::new(descriptor, start, bytes).offset(offset).build()
        };
        self.operations[index] =
            Some(Operation { tag, thread: thread::current().id(), _keep_alive: (file, memory) });
        // SAFETY: the operation keeps the file open and the memory mapped until it is popped.
        unsafe { self.ring.submission().push(&entry.user_data(index as u64)) }
            .expect("the ring has an entry for each operation");
    }

    /// Hands all queued operations to the kernel.
    pub fn submit(&mut self) -> io::Result<()> {
        while !self.ring.submission().is_empty() {
            retry(|| self.ring.submit())?;
        }
        Ok(())
    }

    /// A finished operation's tag, and the bytes that it moved. `Interrupted` asks to push it again.
    pub fn pop(&mut self) -> Option<(T, io::Result<usize>)> {
        let done = self.ring.completion().next()?;
        let operation = self.operations.get_mut(done.user_data() as usize)?.take()?;
        let moved = usize::try_from(done.result()).map_err(|_| {
            // The kernel fails the operations of a thread that ends, and a session may outlive the
            // thread that last read ahead for it. A true error comes again.
            if operation.thread == thread::current().id() {
                io::Error::from_raw_os_error(-done.result())
            } else {
                io::ErrorKind::Interrupted.into()
            }
        });
        Some((operation.tag, moved))
    }
}

/// Repeats a call that a signal broke off, or that the kernel had no room for just then: `EINTR`,
/// `EAGAIN` and `EBUSY` in io_uring_enter(2).
fn retry(mut enter: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    let mut waited = Duration::ZERO;
    loop {
        let outcome = enter();
        match outcome.as_ref().map_err(io::Error::raw_os_error) {
            Err(Some(libc::EINTR)) => {}
            Err(Some(libc::EAGAIN | libc::EBUSY)) if waited < TIMEOUT => {
                thread::sleep(PAUSE);
                waited += PAUSE;
            }
            _ => return outcome,
        }
    }
}

impl<T> AsFd for Uring<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns its descriptor, and outlives the borrow.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl<T> Drop for Uring<T> {
    fn drop(&mut self) {
        // The kernel never sees what was not submitted. The wait for the rest is a
        // `poll`, since io_uring_enter(2) has no timeout before Linux 5.11.
        let unsubmitted = self.ring.submission().len();
        let mut deadline = Instant::now() + TIMEOUT;
        while self.operations.iter().flatten().count() > unsubmitted {
            if self.pop().is_some() {
                deadline = Instant::now() + TIMEOUT;
            } else if Instant::now() > deadline
                || doorbell::wait([self.as_fd()], Some(TIMEOUT)).is_err()
            {
                // The kernel may still write there, so the memory must never be unmapped.
                std::mem::forget(std::mem::take(&mut self.operations));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_kernel_is_asked_again() {
        let failure = |code| Err(io::Error::from_raw_os_error(code));
        let mut refusals = [libc::EAGAIN, libc::EINTR, libc::EBUSY].into_iter();
        assert_eq!(retry(|| refusals.next().map_or(Ok(7), failure)).unwrap(), 7);
        for code in [libc::EBADF, libc::EAGAIN] {
            assert_eq!(retry(|| failure(code)).unwrap_err().raw_os_error(), Some(code));
        }
    }
}
