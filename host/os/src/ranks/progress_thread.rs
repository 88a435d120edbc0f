//! The MPI progress thread: the only one that calls MPI.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, MatchedReceiveVec, Source};

use super::channels::{Channels, Started};

const HEARTBEAT: Duration = Duration::from_millis(400);
/// MPI has no descriptor to sleep on, and its own waits spin. So the thread polls, and pauses for a
/// share of the time for which it has been idle.
const MIN_PAUSE: Duration = Duration::from_micros(10);
const MAX_PAUSE: Duration = Duration::from_millis(2);

pub(super) fn start(channels: Channels) -> io::Result<Started> {
    let (report, started) = mpsc::channel();
    let thread = thread::Builder::new().name("mpi".into()).spawn(move || {
        let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else {
            return;
        };
        let world = universe.world();
        if report.send((world.rank() as usize, world.size() as usize)).is_ok() {
            ProgressThread { world, channels }.run();
        }
    })?;
    let (rank, count) = started.recv().map_err(|_| io::Error::other("MPI did not start"))?;
    Ok(Started { thread, rank, count })
}

struct ProgressThread {
    world: SimpleCommunicator,
    channels: Channels,
}

impl ProgressThread {
    fn run(&self) {
        let mut last_heartbeat = Instant::now();
        let mut last_busy = Instant::now();
        loop {
            let pause = (last_busy.elapsed() / 16).clamp(MIN_PAUSE, MAX_PAUSE);
            let has_sent = match self.channels.outgoing.recv_timeout(pause) {
                Ok((rank, bytes)) => {
                    self.send(rank as i32, &bytes);
                    true
                }
                Err(RecvTimeoutError::Timeout) => false,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            if self.receive() || has_sent {
                last_busy = Instant::now();
            }
            if last_heartbeat.elapsed() > HEARTBEAT {
                let others = (0..self.world.size()).filter(|&rank| rank != self.world.rank());
                others.for_each(|rank| self.send(rank, &[]));
                last_heartbeat = Instant::now();
            }
        }
    }

    /// Receives meanwhile, since two ranks may be sending to each other.
    fn send(&self, rank: i32, bytes: &[u8]) {
        mpi::request::scope(|scope| {
            let mut request = self.world.process_at_rank(rank).immediate_send(scope, bytes);
            while let Err(pending) = request.test() {
                request = pending;
                if !self.receive() {
                    thread::sleep(MIN_PAUSE);
                }
            }
        });
    }

    /// Returns whether anything came but heartbeats.
    fn receive(&self) -> bool {
        let mut has_news = false;
        while let Some(probed) = self.world.any_process().immediate_matched_probe() {
            let (bytes, status) = probed.matched_receive_vec::<u8>();
            has_news |= !bytes.is_empty();
            if self.channels.incoming.send((status.source_rank() as usize, bytes)).is_ok() {
                self.channels.doorbell.ring();
            }
        }
        has_news
    }
}
