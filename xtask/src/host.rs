//! Runs the `forebay` program, through which alone xtask talks to a running board.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::stages::Stages;
use crate::{process, workspace};

#[derive(Clone, Debug, clap::Args)]
pub struct HostFlag {
    /// The program that drives the board [default: the checkout's]
    #[arg(long, value_name = "PATH")]
    pub forebay: Option<PathBuf>,
}

impl HostFlag {
    /// `forebay VERB`, in the folder that xtask was started in.
    pub fn verb(&self, verb: &str) -> Command {
        let mut command = self.forebay.as_ref().map_or_else(from_checkout, Command::new);
        command.arg(verb);
        command
    }

    /// The program's file, built now if need be.
    pub fn program(&self) -> Result<PathBuf> {
        if let Some(path) = &self.forebay {
            return Ok(path.clone());
        }
        workspace::run(workspace::cargo().args(["build", "--quiet", "--release"]))?;
        Ok(workspace::target().join("release/forebay"))
    }

    /// Pulls `model`, and skips `stage` if neither the hub nor its cache has it.
    pub fn has_model(&self, stages: &mut Stages, model: &str, stage: &str) -> Result<bool> {
        let pulled = process::run(self.verb("pull").arg(model))?;
        if pulled.status.code() == Some(1) {
            stages.skip(stage, pulled.stderr.split_once("error: ").unwrap_or_default().1);
            return Ok(false);
        }
        pulled.check().map(|_| true)
    }

    /// `forebay VERB --board BOARD`.
    pub fn command(&self, board: impl AsRef<OsStr>, verb: &str) -> Command {
        let mut command = self.verb(verb);
        command.arg("--board").arg(board);
        command
    }
}

fn from_checkout() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["run", "--quiet", "--release", "--manifest-path"]);
    cargo.arg(workspace::root().join("host/Cargo.toml")).arg("--");
    cargo
}
