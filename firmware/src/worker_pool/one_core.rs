//! The worker pool of a target without atomic instructions: the first core, and no way for another
//! to join it.

use crate::board::Board;

/// The most cores on one chip.
pub const MAX_CORES: usize = 1;

/// The thread pool of a chip with one core.
#[derive(Debug, Default)]
pub struct WorkerPool(());

pub(crate) struct Leader<'a> {
    _pool: &'a WorkerPool,
}

impl WorkerPool {
    /// A pool with no task.
    pub const fn new() -> Self {
        Self(())
    }

    pub(crate) fn lead<'a>(&'a self, _board: &'a dyn Board) -> Leader<'a> {
        Leader { _pool: self }
    }
}

impl Leader<'_> {
    pub fn run_on_all(&mut self, task: &(dyn Fn(usize) + Sync)) {
        task(0);
    }
}
