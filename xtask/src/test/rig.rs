//! A board with a firmware of its own to test, apart from the one that the user has flashed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::board::Board;
use crate::flash;
use crate::host::HostFlag;

pub struct Rig<'a> {
    pub board: &'a Board,
    pub host: &'a HostFlag,
    pub folder: TempDir,
}

impl<'a> Rig<'a> {
    pub fn new(board: &'a Board, host: &'a HostFlag) -> Result<Self> {
        Ok(Self { board, host, folder: tempfile::tempdir()? })
    }

    /// The flash file of an emulated board.
    pub fn flash(&self) -> Option<PathBuf> {
        self.board.is_emulated().then(|| self.folder.path().join("flash.img"))
    }

    /// As `cargo xtask flash`.
    pub fn install(&self, image: Option<PathBuf>) -> Result<()> {
        let options = flash::Options { flash: self.flash(), image, erase: false };
        flash::install(self.board, &options, self.host)
    }

    /// `forebay VERB` on the board.
    pub fn command(&self, verb: &str) -> Command {
        self.command_for(&self.board.file, verb)
    }

    /// The same, with more arguments for QEMU. They overrule those of the description.
    pub fn with_arguments(&self, verb: &str, arguments: &[&str]) -> Result<Command> {
        let text = fs::read_to_string(&self.board.file)?;
        let qemu = self.board.description.qemu.as_ref().context("the board is not emulated")?;
        let mut variant: toml::Table = text.trim_start_matches('\u{feff}').parse()?;
        let all: Vec<_> =
            qemu.arguments.iter().map(String::as_str).chain(arguments.iter().copied()).collect();
        variant["qemu"]["arguments"] = all.into();
        let file = self.folder.path().join("variant.toml");
        fs::write(&file, variant.to_string())?;
        Ok(self.command_for(&file, verb))
    }

    fn command_for(&self, description: &Path, verb: &str) -> Command {
        let mut command = self.host.command(description, verb);
        if let Some(flash) = self.flash() {
            command.arg("--flash").arg(flash);
        }
        command
    }
}
