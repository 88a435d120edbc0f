//! The one thread that calls MPI.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, MatchedReceiveVec, Source};

use super::Wire;

const HEARTBEAT: Duration = Duration::from_millis(400);
/// MPI has no descriptor to sleep on, and its own waits spin. So the carrier looks again after a
/// share of the time for which nothing has happened.
const PAUSES: [Duration; 2] = [Duration::from_micros(10), Duration::from_millis(2)];

/// Returns the thread, this process's rank, and the number of ranks.
pub(super) fn start(wire: Wire) -> io::Result<(thread::JoinHandle<()>, usize, usize)> {
    let (report, started) = mpsc::channel();
    let progress_thread = thread::Builder::new().name("mpi".into()).spawn(move || {
        let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else {
            return;
        };
        let world = universe.world();
        if report.send((world.rank() as usize, world.size() as usize)).is_ok() {
            ProgressThread { world, wire }.run();
        }
    })?;
    let (rank, count) = started.recv().map_err(|_| io::Error::other("MPI did not start"))?;
    Ok((progress_thread, rank, count))
}

struct ProgressThread {
    world: SimpleCommunicator,
    wire: Wire,
}

impl ProgressThread {
    fn run(&self) {
        let (mut beat, mut busy) = (Instant::now(), Instant::now());
        loop {
            let pause = (busy.elapsed() / 16).clamp(PAUSES[0], PAUSES[1]);
            let has_sent = match self.wire.outgoing.recv_timeout(pause) {
                Ok((rank, bytes)) => {
                    self.send(rank as i32, &bytes);
                    true
                }
                Err(RecvTimeoutError::Timeout) => false,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            if self.receive() || has_sent {
                busy = Instant::now();
            }
            if beat.elapsed() > HEARTBEAT {
                let others = (0..self.world.size()).filter(|&rank| rank != self.world.rank());
                others.for_each(|rank| self.send(rank, &[]));
                beat = Instant::now();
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
                    thread::sleep(PAUSES[0]);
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
            if self.wire.incoming.send((status.source_rank() as usize, bytes)).is_ok() {
                self.wire.bell.ring();
            }
        }
        has_news
    }
}
