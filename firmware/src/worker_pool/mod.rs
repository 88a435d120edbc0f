//! The worker pool: a lock-free thread pool that runs the first core's task on the others too.
//!
//! A task is open while the first core works on it. Other cores join if they come in time, and the
//! first core waits only for those that did. So a core that is asleep, or has lost its processor
//! to the host, holds nobody up.
//!
//! `tests/interleavings.rs` compiles [`protocol`] under loom, with its own [`sync`].

mod protocol;
mod sync;

pub(crate) use protocol::Leader;
pub use protocol::{MAX_CORES, WorkerPool};
use sync::{AtomicU32, UnsafeCell};

impl WorkerPool {
    /// A pool with no task.
    pub const fn new() -> Self {
        let [state, parked, has_leader] = [const { AtomicU32::new(0) }; 3];
        Self { state, parked, has_leader, task: UnsafeCell::new(None) }
    }
}
