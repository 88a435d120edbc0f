//! The lock-free worker pool under loom, which tries its interleavings and stale reads.
//!
//! Its protocol is compiled here again, unchanged, over loom's atomics and a board that parks cores
//! as a futex does.

#[path = "../src/worker_pool"]
mod worker_pool {
    pub mod protocol;

    pub mod sync {
        use std::sync::atomic::Ordering;

        pub use loom::cell::UnsafeCell;
        pub use loom::hint::spin_loop;
        use loom::sync::atomic;

        /// A core spins once, yields once, and then parks.
        pub const SPIN_ROUNDS: u32 = 2;
        pub const AWAKE_ROUNDS: u32 = 2;

        pub trait Board {
            fn relax(&self);
            fn park(&self, word: &AtomicU32, value: u32);
            fn unpark(&self, word: &AtomicU32);
        }

        #[derive(Debug, Default)]
        pub struct AtomicU32(atomic::AtomicU32);

        impl AtomicU32 {
            /// loom lets a `SeqCst` load return a stale value. A read-modify-write never does.
            pub fn load(&self, order: Ordering) -> u32 {
                match order {
                    Ordering::SeqCst => self.0.fetch_add(0, Ordering::Acquire),
                    _ => self.0.load(order),
                }
            }
        }

        impl std::ops::Deref for AtomicU32 {
            type Target = atomic::AtomicU32;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    }
}

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::{Condvar, Mutex};
use loom::thread;

use self::worker_pool::protocol::{Leader, WorkerPool};
use self::worker_pool::sync::{AtomicU32, Board};

#[derive(Default)]
struct Futex {
    lock: Mutex<()>,
    sleepers: Condvar,
}

impl Board for Futex {
    fn relax(&self) {
        thread::yield_now();
    }

    fn park(&self, word: &AtomicU32, value: u32) {
        let guard = self.lock.lock().unwrap();
        if word.load(Relaxed) == value {
            drop(self.sleepers.wait(guard));
        }
    }

    fn unpark(&self, _: &AtomicU32) {
        let _guard = self.lock.lock().unwrap();
        self.sleepers.notify_all();
    }
}

/// Plain memory. loom fails a model in which two threads touch it with no order between them.
#[derive(Default)]
struct Bytes(UnsafeCell<u32>);

// SAFETY: loom runs one thread at a time, and reports what would have been a race.
unsafe impl Sync for Bytes {}

impl Bytes {
    fn read(&self) -> u32 {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }

    fn write(&self, new: u32) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// Runs `lead` on the first core, and then shuts the pool down, which must end every worker.
/// `LOOM_MAX_PREEMPTIONS` raises `preemptions`.
fn check(
    workers: usize,
    preemptions: usize,
    lead: impl Fn(&mut Leader<'_>) + Send + Sync + 'static,
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(Some(preemptions));
    model.check(move || {
        let chip = Arc::new((WorkerPool::default(), Futex::default()));
        let start = |core| {
            let chip = chip.clone();
            // SAFETY: each thread has a number of its own.
            thread::spawn(move || unsafe { chip.0.work(&chip.1, core) })
        };
        let threads = Vec::from_iter((1..=workers).map(start));
        lead(&mut chip.0.lead(&chip.1));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// Each core that joins adds the task's input to an output of its own, as an operation does.
fn pass_data<const CORES: usize>(tasks: u32, preemptions: usize) {
    // Schedules, by the number of cores in their last task.
    let schedules = Arc::new([const { AtomicUsize::new(0) }; CORES]);
    let counts = schedules.clone();
    check(CORES - 1, preemptions, move |leader| {
        let input = Bytes::default();
        let outputs: [Bytes; CORES] = std::array::from_fn(|_| Bytes::default());
        for number in 1..=tasks {
            input.write(number);
            outputs.iter().for_each(|output| output.write(0));
            leader.run_on_all(&|core| outputs[core].write(outputs[core].read() + input.read()));
            let found = outputs.each_ref().map(Bytes::read);
            assert!(found[0] == number && found.iter().all(|sum| [0, number].contains(sum)));
            if number == tasks {
                counts[found[1..].iter().filter(|&&sum| sum > 0).count()].fetch_add(1, Relaxed);
            }
        }
    });
    assert!(schedules.iter().all(|count| count.load(Relaxed) > 0), "{schedules:?}");
}

#[test]
fn a_worker_sees_each_task_whole_runs_it_once_at_most_and_is_waited_for() {
    pass_data::<2>(2, 4);
}

#[test]
fn the_leader_waits_for_each_of_two_workers() {
    pass_data::<3>(1, 2);
}

/// The first core holds each task open until the worker has come, so a lost wake-up is a deadlock.
#[test]
fn a_parked_worker_is_woken_for_every_task() {
    check(1, 3, |leader| {
        for _ in 0..2 {
            let has_come = Mutex::new(false);
            let arrival = Condvar::new();
            leader.run_on_all(&|core| {
                let mut has_come = has_come.lock().unwrap();
                *has_come |= core == 1;
                arrival.notify_one();
                while !*has_come {
                    has_come = arrival.wait(has_come).unwrap();
                }
            });
        }
    });
}
