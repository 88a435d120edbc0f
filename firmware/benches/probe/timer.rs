//! Repeats a benchmark on several threads in lockstep, and times it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Timer {
    pub threads: usize,
    pub length: Duration,
}

/// A barrier that never sleeps.
pub struct Barrier {
    threads: usize,
    arrivals: AtomicUsize,
}

impl Barrier {
    pub fn wait(&self) {
        let all = (self.arrivals.fetch_add(1, AcqRel) + 1).next_multiple_of(self.threads);
        while self.arrivals.load(Acquire) < all {
            thread::yield_now();
        }
    }
}

impl Timer {
    /// The median seconds of a round. Each thread makes its own from its number.
    pub fn median<P: FnMut(&Barrier)>(self, make_round: impl Fn(usize) -> P + Sync) -> f64 {
        let barrier = Barrier { threads: self.threads, arrivals: AtomicUsize::new(0) };
        let over = AtomicBool::new(false);
        let start = Instant::now();
        let run = |number: usize| {
            let mut round = make_round(number);
            let mut times = Vec::new();
            loop {
                barrier.wait();
                if over.load(Relaxed) {
                    return times;
                }
                let started = Instant::now();
                round(&barrier);
                barrier.wait();
                times.push(started.elapsed());
                if number == 0 {
                    over.store(times.len() >= 3 && start.elapsed() > self.length, Relaxed);
                }
            }
        };
        let mut times = thread::scope(|scope| {
            (1..self.threads).for_each(|number| drop(scope.spawn(move || run(number))));
            run(0)
        });
        times.sort();
        times[times.len() / 2].as_secs_f64()
    }
}
