//! `cargo xtask test`: installs what the tests need, and runs them all.

mod answer;
mod install;
mod real;
mod rig;
mod tiny;

use std::process::Command;

use anyhow::Result;

use self::rig::Rig;
use crate::board::Board;
use crate::host::HostFlag;
use crate::steps::Steps;
use crate::workspace;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Test only this board: a name, or a description file
    #[arg(long, value_name = "NAME")]
    board: Option<String>,
    #[command(flatten)]
    host: HostFlag,
    #[command(flatten)]
    real: real::RealFlags,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(path) = &args.real.real {
        return real::run(path, &args.real, &args.host, args.board.as_deref().unwrap_or("native"));
    }
    let mut steps = Steps::default();
    steps.run("install what is missing", install::emulators);
    if let Some(name) = &args.board {
        test_board(&mut steps, &Board::find(name)?, &args.host)?;
        return steps.finish();
    }
    steps.command("the workspace", &mut cargo_test());
    // That step has built it.
    let built = workspace::target().join("debug/forebay");
    let host = HostFlag { forebay: args.host.forebay.clone().or(Some(built)) };
    for board in Board::all()?.iter().filter(|board| board.description.qemu.is_some()) {
        test_board(&mut steps, board, &host)?;
    }
    let posix = ["--features", "forebay/posix", "--lib", "--tests"];
    steps.command("the workspace on plain POSIX calls", cargo_test().args(posix));
    steps.finish()
}

fn test_board(steps: &mut Steps, board: &Board, host: &HostFlag) -> Result<()> {
    let rig = Rig::new(board, host)?;
    let mut check = |what: &str, check: fn(&Rig) -> Result<()>| {
        steps.run(&format!("{}: {what}", board.name()), || check(&rig))
    };
    if check("build and flash", |rig| rig.install(None)) {
        check("a tiny model in every mode", tiny::every_residency_gives_the_same_right_logits);
    }
    Ok(())
}

/// Always of the whole workspace, so that every step shares one build of the dependencies.
fn cargo_test() -> Command {
    let mut cargo = workspace::cargo();
    cargo.args(["test", "--quiet", "--locked", "--workspace", "--no-fail-fast"]);
    cargo
}
