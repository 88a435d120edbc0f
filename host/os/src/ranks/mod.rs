//! Messages between the MPI ranks of an `mpirun`.
//!
//! A progress thread makes all MPI calls. So the engine can sleep on a descriptor, and a rank sends
//! heartbeats however busy it is.

mod channels;
#[cfg(feature = "mpi")]
mod progress_thread;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use self::channels::{Channels, Envelope, Started};
use crate::doorbell::Doorbell;
use crate::watchdog::Watchdog;

/// A live rank sends several heartbeats within this.
const TIMEOUT: Duration = Duration::from_secs(3);

/// This process's connection to the other ranks.
pub struct Ranks {
    /// Its own rank.
    pub rank: usize,
    /// The number of ranks.
    pub count: usize,
    outgoing: Option<Sender<Envelope>>,
    incoming: Receiver<Envelope>,
    doorbell: Doorbell,
    /// For each rank.
    watchdogs: Vec<Watchdog>,
    progress_thread: thread::JoinHandle<()>,
}

impl Ranks {
    /// Whether Open MPI's or MPICH's launcher has started this process as one of several.
    pub fn are_several() -> bool {
        let count = |name| env::var(name).ok()?.parse::<u32>().ok();
        ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter().filter_map(count).any(|count| count > 1)
    }

    /// Initialises MPI, which a process can do once.
    pub fn join() -> io::Result<Self> {
        let (outgoing, to_send) = mpsc::channel();
        let (received, incoming) = mpsc::channel();
        let (doorbell, far_end) = Doorbell::pair()?;
        let channels = Channels { outgoing: to_send, incoming: received, doorbell: far_end };
        let Started { thread, rank, count } = progress_thread::start(channels)?;
        Ok(Self {
            rank,
            count,
            outgoing: Some(outgoing),
            incoming,
            doorbell,
            watchdogs: (0..count).map(|_| Watchdog::new(TIMEOUT)).collect(),
            progress_thread: thread,
        })
    }

    /// Readable when there is something to receive.
    pub fn poll_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    /// Messages to one rank arrive in order. If the progress thread is gone, the heartbeats stop.
    pub fn send(&self, to: usize, bytes: Vec<u8>) {
        if let Some(outgoing) = &self.outgoing {
            let _ = outgoing.send((to, bytes));
        }
    }

    /// The messages that have arrived, each with its sender's rank. It never blocks.
    pub fn receive(&mut self) -> Vec<(usize, Vec<u8>)> {
        self.doorbell.acknowledge();
        self.watchdogs.iter_mut().for_each(|watchdog| _ = watchdog.has_expired(0));
        self.watchdogs[self.rank].reset();
        let arrived = self.incoming.try_iter().inspect(|it| self.watchdogs[it.0].reset());
        arrived.filter(|(_, bytes)| !bytes.is_empty()).collect()
    }

    /// The rank that has been silent for longest, if that is too long.
    pub fn timed_out_rank(&self) -> Option<usize> {
        let overdue =
            (0..self.count).filter_map(|rank| Some((self.watchdogs[rank].overdue()?, rank)));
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
    use std::io;

    use super::channels::{Channels, Started};

    pub(super) fn start(_: Channels) -> io::Result<Started> {
        Err(io::Error::other("this forebay was built without MPI\nbuild it with `--features mpi`"))
    }
}
