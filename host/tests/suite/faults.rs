//! Fault injection: seeded faults of a board's process, in the middle of a run. Those of the disk are
//! in the driver's `engine/faults.rs`, and those of a download in `downloads.rs`.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use forebay_shared::device::{Control, Descriptor};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::command_line::STREAMED;
use crate::fixture::{Fixture, assert_refused, forebay, scratch};
use crate::seeds::{finish, tally};
use crate::survival::{children_of, ends_soon, is_running};

/// Most of a case is spent asleep, waiting for a timeout.
const THREADS: usize = 16;
const TOKENS: usize = 96;

/// A fixture and its flags.
const RUNS: [(&str, &str); 5] = [
    ("llama", "--memory 64MiB --cores 1"),
    ("llama", STREAMED),
    ("qwen3-moe", STREAMED),
    ("lfm2", STREAMED),
    ("llama", "--memory 64MiB --cores 1 --chips 2"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Killed,
    Stopped,
    Paused,
    ScribblesOnControl,
    ScribblesOnTables,
    /// Nothing can tell these from the board's own arithmetic, so the tokens may change.
    ScribblesOnBanks,
}

fn command((fixture, flags): (&str, &str), folder: &Path) -> Command {
    let flags = format!("{flags} --tokens 5,6,7 -n {TOKENS} --ignore-eos --no-speculation");
    let mut command = forebay("run", Fixture::named(fixture).gguf().unwrap(), &flags);
    command.arg("--spill-dir").arg(folder).arg("--logits").arg(folder.join("logits"));
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The memory that a board shares with its host, which is the first that it was given.
fn shared_memory(board: Pid) -> Option<File> {
    let arguments = fs::read_to_string(format!("/proc/{board}/cmdline")).ok()?;
    let descriptor = arguments.split('\0').skip_while(|&word| word != "__native-board").nth(1)?;
    File::options().read(true).write(true).open(format!("/proc/{board}/fd/{descriptor}")).ok()
}

/// Writes zeros, ones or noise over a few words, as a stray pointer would.
fn scribble(memory: &File, fault: Fault, rng: &mut Rng) {
    let mut descriptor: Descriptor = bytemuck::Zeroable::zeroed();
    memory.read_exact_at(bytemuck::bytes_of_mut(&mut descriptor), 8).unwrap();
    let layout = descriptor.layout;
    let place: Range<u64> = match fault {
        Fault::ScribblesOnControl => 0..size_of::<Control>() as u64,
        Fault::ScribblesOnTables => layout.tables.offset..layout.tables.end(),
        _ => layout.banks[0].offset..layout.bytes(),
    };
    let start = rng.u64(place.clone()) / 4 * 4;
    let max_bytes = if fault == Fault::ScribblesOnBanks { 1 << 16 } else { 4 << rng.u32(..7) };
    let mut bytes = vec![[0, 0xff][rng.usize(..2)]; (place.end - start).min(max_bytes) as usize];
    if rng.bool() {
        rng.fill(&mut bytes);
    }
    memory.write_all_at(&bytes, start).unwrap();
}

/// Returns whether the board was still running.
fn inject(fault: Fault, board: Pid, rng: &mut Rng) -> bool {
    let signal = |signal| is_running(board) && kill(board, signal).is_ok();
    match fault {
        Fault::Killed => signal(Signal::SIGKILL),
        Fault::Stopped => signal(Signal::SIGSTOP),
        Fault::Paused => {
            let has_stopped = signal(Signal::SIGSTOP);
            sleep(Duration::from_millis(rng.u64(..400)));
            has_stopped && signal(Signal::SIGCONT)
        }
        _ => shared_memory(board).map(|memory| scribble(&memory, fault, rng)).is_some(),
    }
}

/// The text and the logits of each run without a fault.
fn references() -> [(Vec<u8>, Vec<u8>); RUNS.len()] {
    RUNS.map(|run| {
        let folder = scratch();
        let output = command(run, folder.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        (output.stdout, fs::read(folder.path().join("logits")).unwrap())
    })
}

/// The outcome, or `None` if the run was over before the fault.
fn run_with_fault(
    fault: Fault,
    run: usize,
    expected: &(Vec<u8>, Vec<u8>),
    rng: &mut Rng,
) -> Option<String> {
    let (text, logits) = expected;
    let folder = scratch();
    let mut host = command(RUNS[run], folder.path()).spawn().unwrap();
    let mut printed = vec![0; rng.usize(1..text.len() / 3)];
    host.stdout.as_mut().unwrap().read_exact(&mut printed).unwrap();
    let boards = children_of(host.id());
    sleep(Duration::from_micros(rng.u64(..1000)));
    let was_injected = rng.choice(&boards).is_some_and(|&board| inject(fault, board, rng));

    let output = finish(host);
    printed.extend(&output.stdout);
    let case = format!("{fault:?} in {:?}", RUNS[run]);
    let is_checked = fault != Fault::ScribblesOnBanks;
    assert!(boards.into_iter().all(ends_soon), "{case}: a board is left");
    let files = fs::read_dir(folder.path()).unwrap().count();
    assert_eq!(files, usize::from(output.status.success()), "{case}: a file is left");
    assert!(text.starts_with(printed.trim_ascii_end()) || !is_checked, "{case}: wrong tokens");
    let outcome = if output.status.success() {
        let is_right = fs::read(folder.path().join("logits")).unwrap() == *logits;
        assert!(is_right || !is_checked, "{case}: wrong logits");
        if is_right { "the right logits" } else { "other logits" }
    } else {
        assert_ne!(fault, Fault::Paused, "{output:?}");
        assert_refused(&output, 1, if is_checked { &["board native"] } else { &[] });
        "an error"
    };
    was_injected.then(|| format!("{fault:?}: {outcome}"))
}

fn run_with_each(faults: &[Fault], cases: u64) -> Vec<String> {
    let references = references();
    let outcomes = tally(cases, THREADS, |seed, rng| {
        let fault = faults[seed as usize % faults.len()];
        // With two chips the tables also hold their exchange area.
        let run = rng.usize(..RUNS.len() - usize::from(fault == Fault::ScribblesOnTables));
        (0..50)
            .find_map(|_| run_with_fault(fault, run, &references[run], rng))
            .expect("it was never injected")
    });
    outcomes.into_keys().collect()
}

#[test]
fn a_board_that_is_killed_or_stopped_gives_the_right_logits_or_a_clear_error() {
    use Fault::*;
    let outcomes = run_with_each(&[Killed, Paused, Killed, Stopped, Paused], 80);
    for outcome in ["Killed: an error", "Stopped: an error", "Paused: the right logits"] {
        assert!(outcomes.contains(&outcome.to_owned()), "{outcomes:?}");
    }
}

#[test]
fn a_board_that_scribbles_gives_the_right_logits_or_a_clear_error() {
    let outcomes = run_with_each(&[Fault::ScribblesOnControl, Fault::ScribblesOnTables], 160);
    assert_eq!(outcomes.len(), 4, "each must be both harmless and caught at times: {outcomes:?}");
}

#[test]
fn corrupt_banks_never_hang_or_crash_a_run() {
    run_with_each(&[Fault::ScribblesOnBanks], 32);
}
