//! `forebay selftest`: checks a board against reference results, with a line for each check.

mod engine;
mod harness;
mod kernels;
mod paging;
mod protocol;

use std::path::PathBuf;
use std::process::ExitCode;

use forebay_shared::device::{Descriptor, EngineCapabilities, InjectedFault};
use serde_json::json;

use self::harness::{Subject, Verdict};
use super::console::{note, note_error, print};
use super::json_object::JsonObject;
use crate::{Error, Options};

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  forebay selftest --board qemu-riscv64")]
pub(super) struct Args {
    /// The board to check; `forebay devices` lists them
    #[arg(long, value_name = "NAME", default_value = "native")]
    board: String,
    /// The flash file that an emulated board boots
    #[arg(long, value_name = "FILE")]
    flash: Option<PathBuf>,
    /// Cores to use [default: the physical cores that the CPU quota allows]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cores: Option<u32>,
    /// The matrix engine to check: auto, cpu, board, vulkan[:N], or the name of the board's own
    #[arg(long, value_name = "NAME", default_value = "auto")]
    engine: String,
    /// Run only the checks whose name starts with this; `timed` adds those that time a large GEMM
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    only: String,
    /// Show the firmware's time by operation, in the checks that run a model
    #[arg(long)]
    profile: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

type Check = Box<dyn Fn(&mut Subject) -> Result<Verdict, Error>>;

fn checks(engine: Option<&EngineCapabilities>, only: &str) -> Vec<(String, Check)> {
    let named = |name: &str, check: Check| (name.to_owned(), check);
    let mut checks = vec![named("rings", Box::new(protocol::rings))];
    let on_engine = engine.into_iter().flat_map(engine::kernel_tests);
    for (name, kernel_tests) in kernels::kernel_tests().into_iter().chain(on_engine) {
        checks.push((name, Box::new(move |subject| kernels::check(subject, &kernel_tests))));
    }
    if engine.is_none() && only.starts_with("engine") {
        checks.push(named(only, Box::new(|_| Ok(Verdict::Skipped("it has no matrix engine")))));
    }
    for (name, test) in engine::timed_gemms().into_iter().filter(|_| only.starts_with("timed")) {
        checks.push((name, Box::new(move |subject| engine::time(subject, test))));
    }
    checks.push(named("log", Box::new(protocol::log)));
    for (name, experts) in [("paging", 0), ("experts", 4)] {
        checks.push(named(name, Box::new(move |subject| paging::check(subject, experts))));
    }
    checks.push(named("stacks", Box::new(protocol::stacks)));
    for (name, fault, words) in [
        ("panic report", InjectedFault::Panic, "panicked at"),
        ("trap report", InjectedFault::Trap, "an illegal instruction"),
        ("stack guard", InjectedFault::StackOverflow, "a stack overflow"),
    ] {
        checks.push(named(name, Box::new(move |subject| protocol::fault(subject, fault, words))));
    }
    checks.push(named("memory map", Box::new(protocol::memory_map)));
    checks.retain(|(name, _)| name.starts_with(only));
    checks
}

/// A check that fails is a result, and sets the exit status.
pub(super) fn run(args: &Args) -> Result<ExitCode, Error> {
    let options = Options { flash: args.flash.clone(), own_process: true, ..Options::default() };
    let options = options.board(&args.board).engine(&args.engine);
    let board = options.board_spec()?;
    let cores = args.cores.unwrap_or_else(|| board.default_cores() as u32);
    let mut subject = Subject {
        options: options.cores(cores),
        board,
        cores,
        device: None,
        kernel_seconds: None,
        stack_bytes: None,
        peak_sram_bytes: 0,
        wants_profile: args.profile,
        profile: None,
    };
    let checks = checks(subject.device()?.matrix_engine(), &args.only);
    if checks.is_empty() {
        let only = &args.only;
        return Err(Error::usage(format!("no check starts with `{only}`\nleave --only out")));
    }
    let descriptor = *subject.device()?.descriptor();
    let timeout_seconds = subject.device()?.timeout().as_secs();
    let board = subject.board.name();
    let kernels = Descriptor::text(&descriptor.kernels);
    let say = |line: String| if args.json { Ok(()) } else { print(line) };
    say(format!("{board}: {} x {kernels}\n", descriptor.cores))?;

    let mut lines = Vec::new();
    let mut failed = Vec::new();
    for (name, check) in &checks {
        let verdict = check(&mut subject).unwrap_or_else(|error| {
            subject.device = None;
            Verdict::Failed(error.to_string().replace('\n', "; "))
        });
        let (result, seen) = match &verdict {
            Verdict::Passed(seen) => ("ok", seen.clone()),
            Verdict::Skipped(reason) => ("skipped", (*reason).to_owned()),
            Verdict::NotInImage(what) => ("skipped", format!("its image lacks {what}")),
            Verdict::Failed(seen) => {
                failed.push(name.as_str());
                ("failed", seen.clone())
            }
        };
        say(format!("  {result:8}{name:27}{seen}\n"))?;
        let seconds = subject.kernel_seconds.take();
        lines.push(
            json!({"name": name, "result": result, "detail": seen, "kernel_seconds": seconds}),
        );
    }
    subject.profile.iter().for_each(note);
    if args.json {
        let mut report = JsonObject::from(json!({
            "profile": null,
            "board": board, "kernels": kernels, "cores": descriptor.cores, "checks": lines,
            "timeout_seconds": timeout_seconds,
            "passed": failed.is_empty(), "stack_bytes": subject.stack_bytes,
            "sram_bytes": descriptor.layout.banks[0].bytes, "peak_sram_bytes": subject.peak_sram_bytes,
        }));
        subject.profile.iter().for_each(|profile| report.set_object("profile", profile.json()));
        report.print()?;
    }
    if failed.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    note_error(format_args!("board {board} failed its selftest: {}", failed.join(", ")));
    Ok(ExitCode::FAILURE)
}
