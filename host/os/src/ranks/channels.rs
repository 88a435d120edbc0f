//! What passes between a rank's engine and its progress thread.

use std::sync::mpsc::{Receiver, Sender};
use std::thread::JoinHandle;

use crate::doorbell::Doorbell;

/// The other side's rank, and a message. An empty message is a heartbeat.
pub type Envelope = (usize, Vec<u8>);

/// The progress thread's ends.
#[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "only MPI has such a thread"))]
pub struct Channels {
    pub outgoing: Receiver<Envelope>,
    pub incoming: Sender<Envelope>,
    /// Rung for each incoming message.
    pub doorbell: Doorbell,
}

/// A progress thread that has initialised MPI.
pub struct Started {
    pub thread: JoinHandle<()>,
    pub rank: usize,
    pub count: usize,
}
