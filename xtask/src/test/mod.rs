//! `cargo xtask test`: installs what the tests need, and runs them all.

mod install;

use std::process::Command;

use anyhow::Result;

use crate::steps::Steps;
use crate::workspace;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> Result<()> {
    let mut steps = Steps::default();
    steps.run("install what is missing", install::emulators);
    steps.command("the workspace", &mut cargo_test());
    let posix = ["--features", "forebay/posix", "--lib", "--tests"];
    steps.command("the workspace on plain POSIX calls", cargo_test().args(posix));
    steps.finish()
}

/// Always of the whole workspace, so that every step shares one build of the dependencies.
fn cargo_test() -> Command {
    let mut cargo = workspace::cargo();
    cargo.args(["test", "--quiet", "--locked", "--workspace", "--no-fail-fast"]);
    cargo
}
