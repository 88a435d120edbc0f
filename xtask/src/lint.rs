//! `cargo xtask lint`: rustfmt, clippy on every feature set and board, and the lint of their RTL.

use anyhow::Result;

use crate::board::Board;
use crate::stages::Stages;
use crate::workspace;

const HOST_BUILDS: [&[&str]; 4] = [
    &["--workspace", "--all-targets", "--features", "forebay/mpi"],
    &["--workspace", "--all-targets", "--features", "forebay/mpi,forebay/posix"],
    &["--package", "forebay", "--no-default-features"],
    &["--package", "forebay-firmware", "--all-targets", "--no-default-features"],
];

pub fn run() -> Result<()> {
    let mut stages = Stages::default();
    stages.command("rustfmt", workspace::cargo().args(["fmt", "--all", "--check"]));
    for selection in HOST_BUILDS {
        let mut cargo = workspace::cargo();
        cargo.args(["clippy", "--quiet", "--locked"]).args(selection);
        let name = format!("clippy {}", selection.join(" "));
        stages.command(&name, cargo.args(["--", "--deny", "warnings"]));
    }
    for board in Board::all()? {
        for role in board.roles() {
            let name = format!("clippy on the {} of {}", role.name(), board.name());
            stages.command(&name, &mut board.clippy(role)?);
        }
        let simulator = board.description.simulator.as_ref();
        if let Some(simulator) = simulator.filter(|it| !it.lint_command.is_empty()) {
            let lint = || board.run_simulator_command(&simulator.lint_command).map(drop);
            stages.run(&format!("the RTL of {}", board.name()), lint);
        }
    }
    stages.finish()
}
