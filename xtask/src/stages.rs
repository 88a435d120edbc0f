//! Runs checks, goes on past a failure, and sums them up.

use std::num::NonZeroUsize;
use std::process::Command;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

/// More would let their own timeouts, and the memory of their builds, decide what passes.
const MAX_JOBS: usize = 2;

/// Stages that follow one another, and need nothing of other jobs.
pub type Job<'a> = Box<dyn FnOnce(&mut Stages) + Send + 'a>;

#[derive(Default)]
pub struct Stages {
    summary: Vec<String>,
    failures: usize,
}

impl Stages {
    /// Returns whether the stage passed.
    pub fn run(&mut self, name: &str, stage: impl FnOnce() -> Result<()>) -> bool {
        eprintln!("== {name}");
        let start = Instant::now();
        let outcome = stage().inspect_err(|error| eprintln!("error in {name}: {error:#}"));
        self.failures += usize::from(outcome.is_err());
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        self.summary.push(format!("{verdict:>7} {:>4} s  {name}", start.elapsed().as_secs()));
        outcome.is_ok()
    }

    pub fn command(&mut self, name: &str, command: &mut Command) {
        self.run(name, || crate::workspace::run(command));
    }

    /// Records a stage that cannot run on this machine.
    pub fn skip(&mut self, name: &str, reason: &str) {
        let reason = reason.lines().next().unwrap_or_default();
        self.summary.push(format!("skipped         {name}: {reason}"));
    }

    /// Starts the jobs in their order. Most stages keep only one core busy.
    pub fn in_parallel(&mut self, jobs: Vec<Job>) {
        let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_JOBS);
        let jobs = Mutex::new(jobs.into_iter());
        let next = || jobs.lock().expect("no job runs under the lock").next();
        let work = || {
            let mut stages = Self::default();
            while let Some(job) = next() {
                job(&mut stages);
            }
            stages
        };
        thread::scope(|scope| {
            for worker in Vec::from_iter((0..threads).map(|_| scope.spawn(work))) {
                let Self { summary, failures } = worker.join().expect("a stage panicked");
                self.summary.extend(summary);
                self.failures += failures;
            }
        });
    }

    pub fn finish(self) -> Result<()> {
        eprintln!("\n{}", self.summary.join("\n"));
        ensure!(self.failures == 0, "{} of {} steps failed", self.failures, self.summary.len());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn a_failure_in_any_job_fails_the_whole_and_a_skip_does_not() {
        for failing in [None, Some(0), Some(2)] {
            let job = |number| -> Job {
                let stage = move || if Some(number) == failing { bail!("no") } else { Ok(()) };
                Box::new(move |stages| _ = stages.run("a stage", stage))
            };
            let mut stages = Stages::default();
            stages.skip("another", "it cannot run");
            stages.in_parallel((0..3).map(job).collect());
            assert_eq!(stages.summary.len(), 4);
            assert_eq!(stages.finish().is_ok(), failing.is_none());
        }
    }
}
