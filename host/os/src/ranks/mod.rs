//! The other processes of an `mpirun`. A thread of its own carries messages, so that the engine can
//! sleep on a descriptor, and hears from a rank that is busy for as long as it lives.

#[cfg(feature = "mpi")]
mod progress_thread;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use super::Watchdog;
use super::doorbell::Doorbell;

/// A rank that lives is heard from several times within this.
const TIMEOUT: Duration = Duration::from_secs(3);

/// A rank and some bytes. No bytes only say that the rank lives.
type Envelope = (usize, Vec<u8>);

/// The carrier's ends.
#[cfg_attr(not(feature = "mpi"), expect(dead_code))]
struct Wire {
    outgoing: Receiver<Envelope>,
    incoming: Sender<Envelope>,
    bell: Doorbell,
}

pub struct Ranks {
    pub rank: usize,
    pub count: usize,
    outgoing: Option<Sender<Envelope>>,
    incoming: Receiver<Envelope>,
    bell: Doorbell,
    /// For each rank.
    silences: Vec<Watchdog>,
    progress_thread: thread::JoinHandle<()>,
}

impl Ranks {
    /// Whether Open MPI's or MPICH's launcher has started this process as one of several.
    pub fn are_several() -> bool {
        let count = |name| env::var(name).ok()?.parse::<u32>().ok();
        ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter().filter_map(count).any(|count| count > 1)
    }

    pub fn join() -> io::Result<Self> {
        let ((outgoing, to_carry), (carried, incoming)) = (mpsc::channel(), mpsc::channel());
        let (bell, far_end) = Doorbell::pair()?;
        let wire = Wire { outgoing: to_carry, incoming: carried, bell: far_end };
        let (progress_thread, rank, count) = progress_thread::start(wire)?;
        let silences = (0..count).map(|_| Watchdog::new(TIMEOUT)).collect();
        Ok(Self {
            rank,
            count,
            outgoing: Some(outgoing),
            incoming,
            bell,
            silences,
            progress_thread,
        })
    }

    /// Readable when there is something to receive.
    pub fn poll_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// Messages to one rank arrive in order. If the carrier is gone, the silence will tell.
    pub fn send(&self, to: usize, bytes: Vec<u8>) {
        if let Some(outgoing) = &self.outgoing {
            let _ = outgoing.send((to, bytes));
        }
    }

    pub fn receive(&mut self) -> Vec<Envelope> {
        self.bell.acknowledge();
        self.silences.iter_mut().for_each(|silence| _ = silence.has_expired(0));
        self.silences[self.rank].reset();
        let letters = self.incoming.try_iter().inspect(|it| self.silences[it.0].reset());
        letters.filter(|(_, bytes)| !bytes.is_empty()).collect()
    }

    /// The rank that has been silent for longest, if that is too long.
    pub fn timed_out_rank(&self) -> Option<usize> {
        let overdue =
            (0..self.count).filter_map(|rank| Some((self.silences[rank].overdue()?, rank)));
        overdue.max().map(|(_, rank)| rank)
    }
}

/// MPI ends only when all ranks do. Without that the process ends all the same, and the launcher
/// then ends the others.
impl Drop for Ranks {
    fn drop(&mut self) {
        self.outgoing = None;
        let timeout = if self.timed_out_rank().is_some() { Duration::ZERO } else { TIMEOUT };
        let deadline = Instant::now() + timeout;
        while !self.progress_thread.is_finished() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

#[cfg(not(feature = "mpi"))]
mod progress_thread {
    use std::{io, thread};

    pub(super) fn start(_: super::Wire) -> io::Result<(thread::JoinHandle<()>, usize, usize)> {
        Err(io::Error::other("this forebay was built without MPI\nbuild it with `--features mpi`"))
    }
}
