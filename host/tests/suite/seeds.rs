//! Runs many seeded cases side by side, and reports every one that fails.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Output};
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Far beyond every deadline that a case can meet, even on a busy machine.
const HANG: Duration = Duration::from_secs(120);

/// Returns how many cases had each outcome. `FOREBAY_SEED` moves the seeds on to other ones.
pub fn tally(
    cases: u64,
    threads: usize,
    case: impl Fn(u64, &mut Rng) -> String + Sync,
) -> BTreeMap<String, usize> {
    let first = std::env::var("FOREBAY_SEED").map_or(0, |seed| seed.parse().unwrap());
    let seeds = Mutex::new(first..first + cases);
    let results = Mutex::new(Vec::new());
    let next = || seeds.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next() {
            let outcome = catch_unwind(AssertUnwindSafe(|| case(seed, &mut Rng::with_seed(seed))));
            results.lock().unwrap().push((seed, outcome.ok()));
        }
    };
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));

    let mut outcomes = BTreeMap::new();
    let mut failed = Vec::new();
    for (seed, outcome) in results.into_inner().unwrap() {
        match outcome {
            Some(outcome) => *outcomes.entry(outcome).or_default() += 1,
            None => failed.push(seed),
        }
    }
    println!("{outcomes:#?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    outcomes
}

/// Waits for a process, and fails instead if it hangs.
pub fn finish(child: Child) -> Output {
    let process = Pid::from_raw(child.id() as i32);
    let (done, waiting) = mpsc::channel::<()>();
    let guard = thread::spawn(move || {
        waiting.recv_timeout(HANG) == Err(RecvTimeoutError::Timeout)
            && kill(process, Signal::SIGKILL).is_ok()
    });
    let output = child.wait_with_output().unwrap();
    drop(done);
    assert!(!guard.join().unwrap(), "it hung");
    output
}
