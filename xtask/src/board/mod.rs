//! Turns a board's description file into its firmware.

mod compile;
mod constants;
mod elf;
mod linker_script;
mod memory_map;
mod simulator;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use forebay_shared::description::BoardFile;

pub use self::elf::Program;
use crate::workspace;

/// The name of a description file in the checkout.
const FILE_NAME: &str = "board.toml";

#[derive(Debug, clap::Args)]
pub struct BoardFlag {
    /// A board's name, or its description file
    #[arg(long, value_name = "NAME")]
    board: String,
}

pub struct Board {
    pub description: BoardFile,
    pub file: PathBuf,
}

/// One of the programs that a board runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Bootloader,
    Firmware,
}

impl BoardFlag {
    pub fn open(&self) -> Result<Board> {
        Board::find(&self.board)
    }
}

impl Board {
    /// The board with this name or description file.
    pub fn find(name: &str) -> Result<Self> {
        if Path::new(name).is_file() {
            return Self::open(Path::new(name));
        }
        let mut boards = Self::all()?;
        match boards.iter().position(|board| board.name() == name) {
            Some(found) => Ok(boards.swap_remove(found)),
            None => bail!(
                "--board {name} is neither a description file nor a board that has firmware to build\n\
                 use one of: {}",
                boards.iter().map(Board::name).collect::<Vec<_>>().join(", ")
            ),
        }
    }

    fn open(file: &Path) -> Result<Self> {
        let read = || Ok::<_, anyhow::Error>(BoardFile::parse(&fs::read_to_string(file)?)?);
        let description =
            read().with_context(|| format!("{} does not describe a board", file.display()))?;
        Ok(Self { description, file: file.canonicalize()? })
    }

    /// The boards of the firmware's package, then those among the examples.
    pub fn all() -> Result<Vec<Self>> {
        Self::under(&["firmware/boards", "examples"])
    }

    /// The ports as they were released, which stand for those of users.
    pub fn released() -> Result<Vec<Self>> {
        Self::under(&["examples/released/boards"])
    }

    fn under(parents: &[&str]) -> Result<Vec<Self>> {
        let mut boards = Vec::new();
        for parent in parents {
            let folders = fs::read_dir(workspace::root().join(parent))?.flatten();
            let mut files: Vec<_> = folders.map(|folder| folder.path().join(FILE_NAME)).collect();
            files.sort();
            for file in files.iter().filter(|file| file.is_file()) {
                boards.push(Self::open(file)?);
            }
        }
        Ok(boards)
    }

    pub fn name(&self) -> &str {
        &self.description.name
    }

    /// Where its programs and images go.
    pub fn output(&self, file: &str) -> PathBuf {
        workspace::target().join("boards").join(self.name()).join(file)
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bootloader => "bootloader",
            Self::Firmware => "firmware",
        }
    }
}
