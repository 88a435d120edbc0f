//! Lends the first core's job to the others.
//!
//! A job is open while the first core works on it. Other cores join if they come in time, and the
//! first core waits only for those that did. So a core that is asleep, or has lost its processor
//! to the host, holds nobody up.

use core::cell::UnsafeCell;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::board::Board;

/// The most cores on one chip.
pub const MAX_CORES: usize = 256;

// `state` is: the job's number | DISMISSED | OPEN | the cores inside the job.
const INSIDE: u32 = 0x3ff;
const OPEN: u32 = 1 << 10;
const SHUT_DOWN: u32 = 1 << 11;
const ONE_TASK: u32 = 1 << 12;

/// Rounds of waiting before a core lets others use its processor, and before it sleeps. Operations
/// follow each other within the first; only a stall or the end of a step outlasts the second.
const SPIN_ROUNDS: u32 = 400;
const AWAKE_ROUNDS: u32 = 1000;

type Task<'a> = &'a (dyn Fn(usize) + Sync + 'a);

/// Where a chip's cores meet. It lies in memory that the host cannot write.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct WorkerPool {
    state: AtomicU32,
    parked: AtomicU32,
    led: AtomicU32,
    task: UnsafeCell<Option<*const (dyn Fn(usize) + Sync)>>,
}

// SAFETY: only the one `Leader` writes `job`, and only while it is closed with no core inside.
unsafe impl Sync for WorkerPool {}
// SAFETY: `job` is not used while the crew can be moved.
unsafe impl Send for WorkerPool {}

/// Leaves a job that has panicked and disbands the crew, so that no half-done result is reported.
struct Abandon<'a>(&'a AtomicU32);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        self.0.fetch_or(SHUT_DOWN, Relaxed);
        self.0.fetch_sub(1, Release);
    }
}

fn pause(board: &dyn Board, rounds: &mut u32) {
    *rounds = rounds.saturating_add(1);
    if *rounds < SPIN_ROUNDS { core::hint::spin_loop() } else { board.relax() }
}

impl WorkerPool {
    /// A crew with no job.
    pub const fn new() -> Self {
        let [state, parked, led] = [const { AtomicU32::new(0) }; 3];
        Self { state, parked, led, task: UnsafeCell::new(None) }
    }

    /// Works as core number `core`, from 1 up, until the first core stops serving.
    ///
    /// # Safety
    /// No other core works under this number: it picks the core's scratch.
    pub unsafe fn work(&self, board: &dyn Board, core: usize) {
        assert!((1..MAX_CORES).contains(&core));
        let (mut finished, mut rounds) = (0, 0);
        loop {
            let state = self.state.load(Relaxed);
            if state & SHUT_DOWN != 0 {
                return;
            } else if state & OPEN != 0 && state / ONE_TASK != finished {
                if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                    let abandon = Abandon(&self.state);
                    // SAFETY: this core is inside an open job, so the leader neither changes `job`
                    // nor lets its borrow end until the core has left.
                    unsafe { (*self.task.get()).inspect(|&task| (*task)(core)) };
                    core::mem::forget(abandon);
                    self.state.fetch_sub(1, Release);
                    (finished, rounds) = (state / ONE_TASK, 0);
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
        assert_eq!(self.led.swap(1, Relaxed), 0, "a crew has one leader");
        Leader { pool: self, board }
    }
}

/// The first core's hold on its crew. Dropping it dismisses the others.
pub(crate) struct Leader<'a> {
    pool: &'a WorkerPool,
    board: &'a dyn Board,
}

impl Leader<'_> {
    /// Runs `job` as core 0, and on every other core that comes before that returns.
    pub fn run_on_all(&mut self, task: Task<'_>) {
        /// Ends the job even if it panics, since the others still borrow it.
        struct Close<'a, 'b>(&'a Leader<'b>);

        impl Drop for Close<'_, '_> {
            fn drop(&mut self) {
                let (Leader { pool, board }, mut rounds) = (self.0, 0);
                let mut state = pool.state.fetch_and(!OPEN, AcqRel);
                while state & INSIDE != 0 {
                    pause(*board, &mut rounds);
                    state = pool.state.load(Acquire);
                }
            }
        }

        // SAFETY: no job is open, so no other core looks at `job`. `Close` waits for every core
        // that joins, so none holds the pointer past the borrow whose lifetime is erased here.
        unsafe {
            *self.pool.task.get() = Some(core::mem::transmute::<Task<'_>, Task<'static>>(task))
        };
        self.pool.state.fetch_add(ONE_TASK | OPEN, SeqCst);
        self.wake_parked();
        let close = Close(self);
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
