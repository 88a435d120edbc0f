//! How the cores of a worker pool open, join, leave and close a task, on one atomic word.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::sync::{AWAKE_ROUNDS, AtomicU32, Board, SPIN_ROUNDS, UnsafeCell, spin_loop};

/// The most cores on one chip.
pub const MAX_CORES: usize = 256;

// `state` is: the task's number | SHUT_DOWN | OPEN | the cores inside the task.
const INSIDE: u32 = 0x3ff;
const OPEN: u32 = 1 << 10;
const SHUT_DOWN: u32 = 1 << 11;
const ONE_TASK: u32 = 1 << 12;

type Task<'a> = &'a (dyn Fn(usize) + Sync + 'a);

/// The thread pool of a chip's cores. It lies in memory that the host cannot write.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct WorkerPool {
    pub(super) state: AtomicU32,
    pub(super) parked: AtomicU32,
    pub(super) has_leader: AtomicU32,
    pub(super) task: UnsafeCell<Option<*const (dyn Fn(usize) + Sync)>>,
}

// SAFETY: only the one `Leader` writes `task`, and only while it is closed with no core inside.
unsafe impl Sync for WorkerPool {}
// SAFETY: `task` is not used while the pool can be moved.
unsafe impl Send for WorkerPool {}

/// Leaves a task that has panicked and shuts the pool down, so that no half-done result is reported.
struct Abandon<'a>(&'a AtomicU32);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        self.0.fetch_or(SHUT_DOWN, Relaxed);
        self.0.fetch_sub(1, Release);
    }
}

fn pause(board: &dyn Board, rounds: &mut u32) {
    *rounds = rounds.saturating_add(1);
    if *rounds < SPIN_ROUNDS { spin_loop() } else { board.relax() }
}

impl WorkerPool {
    /// Works as core number `core`, from 1 up, until the first core stops serving.
    ///
    /// # Safety
    /// No other core works under this number: it picks the core's scratch.
    pub unsafe fn work(&self, board: &dyn Board, core: usize) {
        assert!((1..MAX_CORES).contains(&core));
        let mut finished = 0;
        let mut rounds = 0;
        loop {
            let state = self.state.load(Relaxed);
            if state & SHUT_DOWN != 0 {
                return;
            } else if state & OPEN != 0 && state / ONE_TASK != finished {
                if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                    let abandon = Abandon(&self.state);
                    // SAFETY: this core is inside an open task, so the leader neither changes `task`
                    // nor lets its borrow end until the core has left.
                    self.task.with(|task| unsafe { (*task).inspect(|&task| (*task)(core)) });
                    core::mem::forget(abandon);
                    self.state.fetch_sub(1, Release);
                    finished = state / ONE_TASK;
                    rounds = 0;
                }
            } else if rounds < AWAKE_ROUNDS {
                pause(board, &mut rounds);
            } else {
                // Either the leader sees this count, or this core sees the leader's new state.
                self.parked.fetch_add(1, SeqCst);
                if self.state.load(SeqCst) == state {
                    board.park(&self.state, state);
                }
                self.parked.fetch_sub(1, Relaxed);
                rounds = 0;
            }
        }
    }

    /// Makes the caller the first core.
    pub(crate) fn lead<'a>(&'a self, board: &'a dyn Board) -> Leader<'a> {
        assert_eq!(self.has_leader.swap(1, Relaxed), 0, "a pool has one leader");
        Leader { pool: self, board }
    }
}

/// The first core's hold on its pool. Dropping it shuts the pool down.
pub(crate) struct Leader<'a> {
    pool: &'a WorkerPool,
    board: &'a dyn Board,
}

impl Leader<'_> {
    /// Runs `task` as core 0, and on every other core that comes before that returns.
    pub fn run_on_all(&mut self, task: Task<'_>) {
        /// Ends the task even if it panics, since the others still borrow it.
        struct Close<'a, 'b>(&'a Leader<'b>);

        impl Drop for Close<'_, '_> {
            fn drop(&mut self) {
                let Leader { pool, board } = self.0;
                let mut rounds = 0;
                let mut state = pool.state.fetch_and(!OPEN, AcqRel);
                while state & INSIDE != 0 {
                    pause(*board, &mut rounds);
                    state = pool.state.load(Acquire);
                }
            }
        }

        // SAFETY: no task is open, so no other core looks at `task`. `Close` waits for every core
        // that joins, so none holds the pointer past the borrow whose lifetime is erased here.
        self.pool.task.with_mut(|shared| unsafe {
            *shared = Some(core::mem::transmute::<Task<'_>, Task<'static>>(task));
        });
        self.pool.state.fetch_add(ONE_TASK | OPEN, SeqCst);
        let close = Close(self);
        // The board's code may panic too.
        self.wake_parked();
        task(0);
        drop(close);
        assert!(self.pool.state.load(Relaxed) & SHUT_DOWN == 0, "another core panicked");
    }

    fn wake_parked(&self) {
        if self.pool.parked.load(SeqCst) > 0 {
            self.board.unpark(&self.pool.state);
        }
    }
}

impl Drop for Leader<'_> {
    fn drop(&mut self) {
        self.pool.state.fetch_or(SHUT_DOWN, SeqCst);
        self.wake_parked();
    }
}
