//! Runs a program to its end under a deadline, and notes what the kernel saw of it.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

const POLL: Duration = Duration::from_millis(20);
pub const DEADLINE: Duration = Duration::from_secs(15 * 60);
/// An exit status of `forebay`.
const DOES_NOT_FIT: i32 = 3;
/// The unit of `ru_inblock`.
const BLOCK_BYTES: u64 = 512;

pub struct Finished {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub seconds: f64,
    /// What the process and its children made the disk deliver.
    pub disk_bytes: u64,
}

/// A process group, which is killed when this is dropped and when xtask dies, as by Ctrl-C. Its leader
/// is a shell that waits for the end of a pipe from xtask.
struct Group(Child);

impl Group {
    fn new() -> Result<Self> {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", "trap '' HUP; read -r line; kill -s KILL 0"])
            .stdin(Stdio::piped())
            .process_group(0);
        Ok(Self(shell.spawn().context("cannot start sh")?))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.0.wait();
    }
}

pub fn run(command: &mut Command) -> Result<Finished> {
    run_watched(command, &mut || Ok(()))
}

pub fn run_within(command: &mut Command, deadline: Duration) -> Result<Finished> {
    supervise(command, deadline, &mut || Ok(()))
}

/// Calls `watch` fifty times a second while the command runs.
pub fn run_watched(
    command: &mut Command,
    watch: &mut dyn FnMut() -> Result<()>,
) -> Result<Finished> {
    supervise(command, DEADLINE, watch)
}

/// Lets the command print, and fails unless it succeeds.
pub fn run_aloud(command: &mut Command, deadline: Duration) -> Result<()> {
    let status = wait_in(Group::new()?, command, deadline, &mut || Ok(()))?;
    ensure!(status.success(), "{} ended with {status}", command.get_program().display());
    Ok(())
}

fn shown(command: &Command) -> String {
    format!("{:.400}", format!("{command:?}"))
}

/// Leaves no process of the group behind.
fn wait_in(
    group: Group,
    command: &mut Command,
    deadline: Duration,
    watch: &mut dyn FnMut() -> Result<()>,
) -> Result<ExitStatus> {
    let start = Instant::now();
    let child = command.stdin(Stdio::null()).process_group(group.0.id().cast_signed()).spawn();
    let mut child = child.with_context(|| format!("cannot start {}", shown(command)))?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let watched = watch();
        if watched.is_err() || start.elapsed() > deadline {
            drop(group);
            // It may have left the group.
            child.kill()?;
            child.wait()?;
            watched?;
            bail!("{} did not end in {deadline:?}, and was killed", shown(command));
        }
        sleep(POLL);
    }
}

fn supervise(
    command: &mut Command,
    deadline: Duration,
    watch: &mut dyn FnMut() -> Result<()>,
) -> Result<Finished> {
    let stdout = NamedTempFile::new()?;
    let stderr = NamedTempFile::new()?;
    command.stdout(stdout.reopen()?).stderr(stderr.reopen()?);

    let group = Group::new()?;
    let start = Instant::now();
    let disk_before = children_disk_bytes()?;
    let status = wait_in(group, command, deadline, watch)?;
    let text = |file| fs::read(file).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Ok(Finished {
        command: shown(command),
        status,
        seconds: start.elapsed().as_secs_f64(),
        disk_bytes: children_disk_bytes()? - disk_before,
        stdout: text(stdout)?,
        stderr: text(stderr)?,
    })
}

impl Finished {
    /// Fails, with the end of the command's own words, unless it succeeded.
    pub fn check(&self) -> Result<&Self> {
        let lines: Vec<&str> = self.stderr.lines().collect();
        let last_words = lines[lines.len().saturating_sub(12)..].join("\n");
        ensure!(
            self.status.success(),
            "{} ended with {}:\n{last_words}",
            self.command,
            self.status
        );
        Ok(self)
    }

    /// The budget that `forebay` recommends, if it has refused one as too small.
    pub fn named_budget_mib(&self) -> Result<u64> {
        let Self { status, stderr, .. } = self;
        ensure!(status.code() == Some(DOES_NOT_FIT), "too small a budget gave {status}:\n{stderr}");
        let budgets = stderr.split("--memory ").skip(1);
        let named = budgets.filter_map(|rest| rest.split_once("MiB")?.0.parse().ok()).max();
        named.with_context(|| format!("the refusal names no budget:\n{stderr}"))
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.check()?.stdout)
            .with_context(|| format!("{} printed other JSON than expected", self.command))
    }
}

fn children_disk_bytes() -> Result<u64> {
    Ok(getrusage(UsageWho::RUSAGE_CHILDREN)?.block_reads() as u64 * BLOCK_BYTES)
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufRead, BufReader};

    use super::*;

    #[test]
    fn a_command_that_passes_its_deadline_is_killed_with_its_children() {
        let (reader, writer) = io::pipe().unwrap();
        let mut lines = BufReader::new(reader).lines();
        let mut shell = Command::new("sh");
        shell.args(["-c", "(echo started; sleep 60; echo survived) & wait"]).stdout(writer);
        let mut until_started = || Ok(lines.next().unwrap().map(drop)?);
        let error = wait_in(Group::new().unwrap(), &mut shell, Duration::ZERO, &mut until_started);
        assert!(error.unwrap_err().to_string().contains("did not end"));
        drop(shell);
        assert_eq!(lines.next().map(Result::unwrap), None);
    }
}
