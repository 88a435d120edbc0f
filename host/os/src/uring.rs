//! Reads and writes through io_uring. A job's file and memory stay alive while the kernel has them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, types};

use super::{Span, doorbell};

/// How long the kernel may refuse jobs, and how long a drop waits for each.
const TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(1);

/// One `pread` or `pwrite`, with a note of the caller's.
struct Operation<T> {
    note: T,
    thread: ThreadId,
    _keep_alive: (Arc<File>, Span),
}

pub struct Uring<T> {
    ring: IoUring,
    operations: Vec<Option<Operation<T>>>,
}

impl<T> Uring<T> {
    /// Fails where the kernel is too old, or forbids io_uring.
    pub fn new(depth: u32) -> io::Result<Self> {
        let (ring, mut probe) = (IoUring::new(depth)?, io_uring::Probe::new());
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Self { ring, operations: (0..depth).map(|_| None).collect() })
    }

    /// Queues a job for the next [`submit`](Self::submit). Fewer than `depth` must be outstanding.
    pub fn push(&mut self, file: Arc<File>, offset: u64, memory: Span, write: bool, note: T) {
        let slot = self.operations.iter().position(Option::is_none).expect("a free job");
        let (descriptor, start) = (types::Fd(file.as_raw_fd()), memory.start());
        let bytes = u32::try_from(memory.len()).unwrap_or(1 << 30);
        let entry = if write {
            opcode::Write::new(descriptor, start, bytes).offset(offset).build()
        } else {
            opcode::Read::new(descriptor, start, bytes).offset(offset).build()
        };
        self.operations[slot] =
            Some(Operation { note, thread: thread::current().id(), _keep_alive: (file, memory) });
        // SAFETY: the job keeps the file open and the memory mapped until its completion is taken.
        unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) }
            .expect("the ring has an entry for each job");
    }

    pub fn submit(&mut self) -> io::Result<()> {
        while !self.ring.submission().is_empty() {
            retry(|| self.ring.submit())?;
        }
        Ok(())
    }

    /// A finished job's note, and the bytes that it moved. `Interrupted` asks to push it again.
    pub fn pop(&mut self) -> Option<(T, io::Result<usize>)> {
        let done = self.ring.completion().next()?;
        let operation = self.operations.get_mut(done.user_data() as usize)?.take()?;
        let moved = usize::try_from(done.result()).map_err(|_| {
            // The kernel fails the jobs of a thread that ends, and a session may outlive the
            // thread that last read ahead for it. A true error comes again.
            if operation.thread == thread::current().id() {
                io::Error::from_raw_os_error(-done.result())
            } else {
                io::ErrorKind::Interrupted.into()
            }
        });
        Some((operation.note, moved))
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
        // The kernel never sees the jobs that were not submitted. The wait for the others is a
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
    use crate::SharedMemory;

    fn page() -> Span {
        SharedMemory::new(4096).unwrap().map().unwrap()
    }

    #[test]
    fn a_kernel_that_is_short_of_room_is_asked_again() {
        let failure = |code| Err(io::Error::from_raw_os_error(code));
        let mut refusals = [libc::EAGAIN, libc::EINTR, libc::EBUSY].into_iter();
        assert_eq!(retry(|| refusals.next().map_or(Ok(7), failure)).unwrap(), 7);
        for code in [libc::EBADF, libc::EAGAIN] {
            assert_eq!(retry(|| failure(code)).unwrap_err().raw_os_error(), Some(code));
        }
    }

    #[test]
    fn a_failure_counts_only_on_the_thread_that_pushed_the_job() {
        let mut ring = Uring::new(4).expect("this test needs a kernel that allows io_uring");
        let read_only = Arc::new(File::open("/dev/null").unwrap());
        let write = |ring: &mut Uring<()>| {
            ring.push(Arc::clone(&read_only), 0, page(), true, ());
            ring.submit().unwrap();
            doorbell::wait([ring.as_fd()], Some(10 * TIMEOUT)).unwrap();
        };
        thread::scope(|scope| scope.spawn(|| write(&mut ring)).join().unwrap());
        assert_eq!(ring.pop().unwrap().1.unwrap_err().kind(), io::ErrorKind::Interrupted);
        write(&mut ring);
        assert_eq!(ring.pop().unwrap().1.unwrap_err().raw_os_error(), Some(libc::EBADF));
    }

    #[test]
    fn a_drop_waits_for_submitted_jobs_and_starts_no_others() {
        let mut ring = Uring::new(4).expect("this test needs a kernel that allows io_uring");
        let zeros = Arc::new(File::open("/dev/zero").unwrap());
        let [submitted, queued] = [page(), page()];
        [&submitted, &queued].iter().for_each(|memory| memory.copy_in(&[1; 4096]));
        ring.push(Arc::clone(&zeros), 0, submitted.clone(), false, ());
        ring.submit().unwrap();
        ring.push(Arc::clone(&zeros), 0, queued.clone(), false, ());
        drop(ring);
        assert_eq!(Arc::strong_count(&zeros), 1);
        for (memory, expected) in [(submitted, 0), (queued, 1)] {
            let mut bytes = [9u8; 4096];
            memory.copy_out(&mut bytes);
            assert_eq!(bytes, [expected; 4096]);
        }
    }
}
