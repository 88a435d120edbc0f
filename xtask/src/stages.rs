//! Runs checks one after the other, goes on past a failure, and sums them up.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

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
        let outcome = stage().inspect_err(|error| eprintln!("error: {error:#}"));
        self.failures += usize::from(outcome.is_err());
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        self.summary.push(format!("{verdict:>6} {:>4} s  {name}", start.elapsed().as_secs()));
        outcome.is_ok()
    }

    pub fn command(&mut self, name: &str, command: &mut Command) {
        self.run(name, || crate::workspace::run(command));
    }

    pub fn finish(self) -> Result<()> {
        eprintln!("\n{}", self.summary.join("\n"));
        ensure!(self.failures == 0, "{} of {} steps failed", self.failures, self.summary.len());
        Ok(())
    }
}
