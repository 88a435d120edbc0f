//! `cargo xtask lint`: rustfmt, clippy on every feature set, board and system, and the lint of the
//! boards' RTL.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::board::Board;
use crate::cross::{self, Toolchain};
use crate::stages::Stages;
use crate::{install, process, workspace};

/// CI gives the lints only the time that its tests leave over.
const DEADLINE: Duration = Duration::from_secs(60 * 60);

/// Above `forebay-os`, the `posix` feature chooses the code that macOS has.
const HOST_BUILDS: [&str; 4] = [
    "--workspace --all-targets --features forebay/mpi",
    "--package forebay-os --all-targets --features posix",
    "--package forebay --no-default-features",
    "--package forebay-firmware --all-targets --no-default-features",
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run only the lints whose name has this in it
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
}

struct Lint<'a> {
    name: String,
    run: Box<dyn Fn() -> Result<()> + Send + 'a>,
}

pub fn run(args: &Args) -> Result<()> {
    let boards = Board::all()?;
    let only = args.only.as_deref().unwrap_or_default();
    // Each list builds in a folder of its own, so neither waits for the other's lock.
    let mut lists = [of_host(), of_boards(&boards)];
    lists.iter_mut().for_each(|lints| lints.retain(|lint| lint.name.contains(only)));
    ensure!(lists.iter().any(|lints| !lints.is_empty()), "no lint has `{only}` in its name");

    let mut stages = Stages::default();
    let job = |lints: Vec<Lint<'_>>, stages: &mut Stages| {
        lints.iter().for_each(|lint| _ = stages.run(&lint.name, &lint.run));
    };
    stages.in_parallel(lists.map(|lints| Box::new(|it: &mut Stages| job(lints, it)) as _).into());
    stages.finish()
}

impl<'a> Lint<'a> {
    fn command(name: String, command: impl Fn() -> Result<Command> + Send + 'a) -> Self {
        Self { name, run: Box::new(move || process::run_aloud(&mut command()?, DEADLINE)) }
    }
}

fn of_host<'a>() -> Vec<Lint<'a>> {
    let mut lints = vec![Lint::command("rustfmt".into(), || {
        let mut cargo = workspace::cargo();
        cargo.args(["fmt", "--all", "--check"]);
        Ok(cargo)
    })];
    lints.extend(HOST_BUILDS.map(|selection| {
        Lint::command(format!("clippy {selection}"), move || {
            if selection.contains("mpi") {
                install::mpi()?;
            }
            Ok(clippy(selection, None))
        })
    }));
    lints.push(Lint::command("clippy for macOS".into(), || {
        let toolchain = Toolchain::install_for_checks(cross::MACOS)?;
        Ok(clippy("--workspace --all-targets", Some(&toolchain)))
    }));
    lints
}

fn of_boards(boards: &[Board]) -> Vec<Lint<'_>> {
    let mut lints = Vec::new();
    for board in boards {
        lints.extend(board.roles().map(|role| {
            let name = format!("clippy on the {} of {}", role.name(), board.name());
            Lint::command(name, move || board.clippy(role))
        }));
        let simulator = board.description.simulator.as_ref();
        if let Some(simulator) = simulator.filter(|it| !it.lint_command.is_empty()) {
            let run = || board.run_simulator_command(&simulator.lint_command).map(drop);
            lints.push(Lint { name: format!("the RTL of {}", board.name()), run: Box::new(run) });
        }
    }
    lints
}

fn clippy(selection: &str, toolchain: Option<&Toolchain>) -> Command {
    let mut cargo = workspace::cargo();
    cargo.args(["clippy", "--quiet", "--locked"]).args(selection.split(' '));
    if let Some(toolchain) = toolchain {
        toolchain.configure(&mut cargo);
    }
    cargo.args(["--", "--deny", "warnings"]);
    cargo
}
