//! A board with a firmware of its own to test, apart from the one that the user has flashed.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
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
        self.board.description.qemu.as_ref().map(|_| self.folder.path().join("flash.img"))
    }

    /// As `cargo xtask flash`.
    pub fn install(&self, image: Option<PathBuf>) -> Result<()> {
        let options = flash::Options { flash: self.flash(), image, erase: false };
        flash::install(self.board, &options, self.host)
    }

    /// `forebay VERB` on the board.
    pub fn command(&self, verb: &str) -> Command {
        let mut command = self.host.command(&self.board.file, verb);
        if let Some(flash) = self.flash() {
            command.arg("--flash").arg(flash);
        }
        command
    }
}
