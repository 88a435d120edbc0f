//! Reads and writes through io_uring. A job's file and memory stay alive while the kernel has them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use io_uring::{IoUring, opcode, types};

use super::Span;

/// One `pread` or `pwrite`, with a note of the caller's.
struct Job<T> {
    note: T,
    _keep_alive: (Arc<File>, Span),
}

pub(crate) struct Uring<T> {
    ring: IoUring,
    jobs: Vec<Option<Job<T>>>,
}

impl<T> Uring<T> {
    /// Fails where the kernel is too old, or forbids io_uring.
    pub fn new(depth: u32) -> io::Result<Self> {
        let (ring, mut probe) = (IoUring::new(depth)?, io_uring::Probe::new());
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Self { ring, jobs: (0..depth).map(|_| None).collect() })
    }

    /// Queues a job for the next [`submit`](Self::submit). Fewer than `depth` must be outstanding.
    pub fn push(&mut self, file: Arc<File>, offset: u64, memory: Span, write: bool, note: T) {
        let slot = self.jobs.iter().position(Option::is_none).expect("a free job");
        let (descriptor, start) = (types::Fd(file.as_raw_fd()), memory.start());
        let bytes = u32::try_from(memory.len()).unwrap_or(1 << 30);
        let entry = if write {
            opcode::Write::new(descriptor, start, bytes).offset(offset).build()
        } else {
            opcode::Read::new(descriptor, start, bytes).offset(offset).build()
        };
        self.jobs[slot] = Some(Job { note, _keep_alive: (file, memory) });
        // SAFETY: the job keeps the file open and the memory mapped until its completion is taken.
        unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) }
            .expect("the ring has an entry for each job");
    }

    pub fn submit(&mut self) -> io::Result<()> {
        while !self.ring.submission().is_empty() {
            match self.ring.submit() {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// A finished job's note, and the bytes that it moved.
    pub fn pop(&mut self) -> Option<(T, io::Result<usize>)> {
        let done = self.ring.completion().next()?;
        let job = self.jobs.get_mut(done.user_data() as usize)?.take()?;
        let moved = usize::try_from(done.result());
        Some((job.note, moved.map_err(|_| io::Error::from_raw_os_error(-done.result()))))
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
        let patience = types::Timespec::new().sec(1);
        let arguments = types::SubmitArgs::new().timespec(&patience);
        while self.jobs.iter().any(Option::is_some) {
            if self.pop().is_none()
                && self.ring.submitter().submit_with_args(1, &arguments).is_err()
            {
                // The kernel may still write there, so the memory must never be unmapped.
                std::mem::forget(std::mem::take(&mut self.jobs));
            }
        }
    }
}
