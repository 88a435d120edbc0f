//! Runs the `forebay` program, through which alone xtask talks to a running board.

use std::path::PathBuf;
use std::process::Command;

use crate::board::Board;
use crate::workspace;

#[derive(Debug, clap::Args)]
pub struct HostFlag {
    /// The program that drives the board [default: the checkout's, built for release]
    #[arg(long, value_name = "PATH")]
    forebay: Option<PathBuf>,
}

impl HostFlag {
    /// `forebay VERB --board ...`, in the folder that xtask was started in.
    pub fn command(&self, board: &Board, verb: &str) -> Command {
        let mut command = self.forebay.as_ref().map_or_else(from_checkout, Command::new);
        command.args([verb, "--board"]).arg(&board.file);
        command
    }
}

fn from_checkout() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["run", "--release", "--manifest-path"]);
    cargo.arg(workspace::root().join("host/Cargo.toml")).arg("--");
    cargo
}
