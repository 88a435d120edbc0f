//! How a run ends when its processes get signals, or its checkpoint changes under it.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Output, Stdio};
use std::thread::{self, sleep};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::command_line::STREAMED;
use crate::fixture::{Fixture, assert_refused, forebay, scratch};

/// A streamed run that has given its first token, and has many seconds of work left.
struct Running {
    host: Child,
    /// The last that was started.
    board: Pid,
    model: TempDir,
    spill: TempDir,
}

impl Running {
    fn start() -> Self {
        Self::with("")
    }

    fn with(more_flags: &str) -> Self {
        let model = Fixture::named("llama").safetensors().unwrap();
        let spill = scratch();
        let config = model.path().join("config.json");
        let mut settings: serde_json::Value =
            serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
        settings["max_position_embeddings"] = 30_000.into();
        fs::write(config, settings.to_string()).unwrap();

        let flags = format!(
            "{STREAMED} --tokens 5 --ignore-eos --no-speculation --context 30000 {more_flags}"
        );
        let mut command = forebay("run", model.path(), &flags);
        command.arg("--spill-dir").arg(spill.path()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut host = command.spawn().unwrap();
        host.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        Self { board: children_of(host.id()).pop().unwrap(), host, model, spill }
    }

    fn host(&self) -> Pid {
        Pid::from_raw(self.host.id() as i32)
    }

    fn weights(&self) -> PathBuf {
        self.model.path().join("model.safetensors")
    }

    /// Waits for the end, which must leave no process and no file.
    fn end(self) -> Output {
        let host = self.host();
        // On a thread, since a board that is left over keeps the host's pipes open.
        let output = thread::spawn(|| self.host.wait_with_output().unwrap());
        let left = [(host, 30), (self.board, 1)].map(|(process, tries)| {
            !(0..tries).any(|_| ends_soon(process)) && kill(process, Signal::SIGKILL).is_ok()
        });
        assert_eq!(left, [false; 2], "the host or the board did not end");
        let output = output.join().unwrap();
        assert_eq!(fs::read_dir(self.spill.path()).unwrap().count(), 0);
        output
    }
}

fn status_field(process: Pid, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(":\t")?.to_owned()))
}

/// In the order in which they were started, without the shells that clean up after a host.
pub fn children_of(parent: u32) -> Vec<Pid> {
    let names = fs::read_dir("/proc").unwrap().filter_map(|entry| Some(entry.ok()?.file_name()));
    let processes = names.filter_map(|name| name.to_str()?.parse().ok()).map(Pid::from_raw);
    let is_child = |&process: &Pid| status_field(process, "PPid") == Some(parent.to_string());
    let is_no_shell = |&process: &Pid| status_field(process, "Name").as_deref() != Some("sh");
    let mut children: Vec<_> = processes.filter(is_child).filter(is_no_shell).collect();
    // Process ids wrap around.
    children.sort_by_key(|child| (child.as_raw() as u32).wrapping_sub(parent));
    children
}

pub fn ends_soon(process: Pid) -> bool {
    (0..1000).any(|_| {
        sleep(Duration::from_millis(10));
        !is_running(process)
    })
}

pub fn is_running(process: Pid) -> bool {
    status_field(process, "State").is_some_and(|state| !state.starts_with('Z'))
}

fn writable(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

#[test]
fn the_board_never_opens_the_checkpoint() {
    let run = Running::start();
    let open = fs::read_dir(format!("/proc/{}/fd", run.board)).unwrap();
    let open: Vec<_> = open.map(|entry| fs::read_link(entry.unwrap().path()).unwrap()).collect();
    kill(run.host(), Signal::SIGTERM).unwrap();
    assert!(open.len() >= 2 && !open.contains(&run.weights()), "{open:?}");
    run.end();
}

#[test]
fn a_killed_board_is_an_error() {
    let run = Running::start();
    kill(run.board, Signal::SIGKILL).unwrap();
    assert_refused(&run.end(), 1, &["board native died", "SIGKILL"]);
}

#[test]
fn a_chip_that_is_killed_or_stopped_is_named() {
    for (signal, words) in [(Signal::SIGKILL, "died"), (Signal::SIGSTOP, "made no progress")] {
        let run = Running::with("--chips 2");
        kill(run.board, signal).unwrap();
        assert_refused(&run.end(), 1, &[&format!("native (chip 1) {words}")]);
    }
}

#[test]
fn a_request_to_stop_ends_with_the_summary() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let run = Running::start();
        kill(run.host(), signal).unwrap();
        let output = run.end();
        assert_eq!(output.status.code(), Some(128 + signal as i32));
        assert!(String::from_utf8_lossy(&output.stderr).contains("dense-disk-stream"));
    }
}

#[test]
fn a_killed_host_kills_even_a_stopped_board() {
    let run = Running::start();
    kill(run.board, Signal::SIGSTOP).unwrap();
    kill(run.host(), Signal::SIGKILL).unwrap();
    assert_eq!(run.end().status.code(), None);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let mut run = Running::start();
    drop(run.host.stdout.take());
    let output = run.end();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn a_checkpoint_cut_short_in_a_run_is_an_error() {
    let run = Running::start();
    writable(&run.weights()).set_len(5000).unwrap();
    assert_refused(&run.end(), 1, &["model.safetensors was cut short", "5000"]);
}

#[test]
fn a_checkpoint_written_over_in_a_run_is_an_error() {
    let run = Running::start();
    writable(&run.weights()).write_all_at(&[0; 4096], 8192).unwrap();
    assert_refused(&run.end(), 1, &["model.safetensors changed"]);
}
