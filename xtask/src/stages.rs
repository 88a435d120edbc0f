//! Runs checks, goes on past a failure, and sums them up.

use std::cmp::Reverse;
use std::num::NonZeroUsize;
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;
use std::{fmt, thread};

use anyhow::{Result, ensure};

use crate::process;

/// More would let their own timeouts, and the memory of their builds, decide what passes.
const MAX_JOBS: usize = 2;

/// The length of the table of the slowest stages.
const SLOWEST: usize = 12;

/// Stages that follow one another, and need nothing of other jobs.
pub type Job<'a> = Box<dyn FnOnce(&mut Stages) + Send + 'a>;

#[derive(Default)]
pub struct Stages {
    records: Vec<Record>,
}

struct Record {
    name: String,
    outcome: Outcome,
    seconds: u64,
}

#[derive(PartialEq)]
enum Outcome {
    Passed,
    Failed,
    Skipped(String),
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, outcome, seconds } = self;
        match outcome {
            Outcome::Passed => write!(f, "     ok {seconds:>4} s  {name}"),
            Outcome::Failed => write!(f, " FAILED {seconds:>4} s  {name}"),
            Outcome::Skipped(reason) => write!(f, "skipped         {name}: {reason}"),
        }
    }
}

impl Stages {
    /// Returns whether the stage passed. It runs its programs through [`process`], for a deadline.
    pub fn run(&mut self, name: &str, stage: impl FnOnce() -> Result<()>) -> bool {
        eprintln!("== {name}");
        let start = Instant::now();
        let has_passed =
            stage().inspect_err(|error| eprintln!("error in {name}: {error:#}")).is_ok();
        let outcome = if has_passed { Outcome::Passed } else { Outcome::Failed };
        let record = Record { name: name.to_owned(), outcome, seconds: start.elapsed().as_secs() };
        // A run that is cut off has no summary.
        eprintln!("-- {}", record.to_string().trim_start());
        self.records.push(record);
        has_passed
    }

    pub fn command(&mut self, name: &str, command: &mut Command) -> bool {
        self.run(name, || process::run_aloud(command, process::DEADLINE))
    }

    /// A stage that makes what later ones need.
    pub fn prepare<T>(&mut self, name: &str, stage: impl FnOnce() -> Result<T>) -> Option<T> {
        let mut made = None;
        self.run(name, || stage().map(|it| made = Some(it)));
        made
    }

    /// Records a stage that cannot run on this machine.
    pub fn skip(&mut self, name: &str, reason: &str) {
        let outcome = Outcome::Skipped(reason.lines().next().unwrap_or_default().to_owned());
        self.records.push(Record { name: name.to_owned(), outcome, seconds: 0 });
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
                self.records.extend(worker.join().expect("a stage panicked").records);
            }
        });
    }

    pub fn finish(self) -> Result<()> {
        let Self { mut records, .. } = self;
        eprintln!();
        records.iter().for_each(|record| eprintln!("{record}"));
        if records.len() > SLOWEST {
            eprintln!("\nthe slowest stages:");
            records.sort_by_key(|record| Reverse(record.seconds));
            records[..SLOWEST].iter().for_each(|it| eprintln!("{:>12} s  {}", it.seconds, it.name));
        }
        let failed = records.iter().filter(|record| record.outcome == Outcome::Failed);
        let failed: Vec<_> = failed.map(|record| record.name.as_str()).collect();
        ensure!(failed.is_empty(), "these stages failed:\n  {}", failed.join("\n  "));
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
            assert_eq!(stages.records.len(), 4);
            assert_eq!(stages.finish().is_ok(), failing.is_none());
        }
    }
}
