//! How a board can fail.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use forebay_shared::device::{Failure, WIRE_VERSION};
use forebay_shared::flash::file::ImageFileError;

#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error("there is no board named `{name}`\n`forebay devices` lists the boards")]
    UnknownBoard { name: String },
    #[error(
        "FOREBAY_ISA is `{name}`, which is not an instruction set that this CPU has\nuse one of: {}",
        .available.join(", ")
    )]
    Isa { name: String, available: Vec<&'static str> },
    #[error("{} does not describe a board: {cause}", .path.display())]
    Description { path: PathBuf, cause: String },
    #[error("--flash is for emulated boards, and {board} is not one")]
    TakesNoFlash { board: String },
    #[error("board {board} has fewer cores than were asked for\ntry --cores {max}")]
    TooManyCores { board: String, max: usize },
    #[error(
        "board {board} cannot boot {}: {reason}\nwrite its firmware with `{command}`",
        .path.display()
    )]
    Unbootable { board: String, path: PathBuf, reason: ImageFileError, command: String },
    #[error("board {board} is in use: another program holds {}\nwait until it ends", .path.display())]
    InUse { board: String, path: PathBuf },
    #[error("board {board} needs {program}, which is not on the PATH\ninstall QEMU")]
    NoEmulator { board: String, program: String },
    #[error("could not start board {board}: {source}")]
    Start { board: String, source: io::Error },
    #[error(
        "cannot reach board {board}: {source}\ncheck its address, and your right to write to it"
    )]
    Unreachable { board: String, source: io::Error },
    #[error(
        "board {board} shows no Forebay firmware\nload one with `cargo xtask flash --erase` and the board's description file"
    )]
    NoFirmware { board: String },
    #[error(
        "board {board} was not built to run staged\nleave --staged out, or set `staged` in its description"
    )]
    NotStaged { board: String },
    #[error(
        "board {board} has {has} bytes for its {part}, and the plan needs {needs}\ntry a smaller --context, or give the board more in its description"
    )]
    TooSmall { board: String, part: &'static str, has: u64, needs: u64 },
    #[error("{} cannot go on board {board}: {reason}", .path.display())]
    Unfit { board: String, path: PathBuf, reason: ImageFileError },
    #[error(
        "board {board} has gone back to firmware {version}, since the new one failed its trial\n{cause}"
    )]
    RolledBack { board: String, version: String, cause: Box<Self> },
    #[error("board {board} speaks wire version {version}, and this host {WIRE_VERSION}\n{remedy}")]
    Wire { board: String, version: u32, remedy: String },
    #[error("board {board} died while {phase}: {cause}")]
    Died { board: String, phase: &'static str, cause: String },
    #[error("the firmware of board {board} crashed: {cause}")]
    Crashed { board: String, cause: String },
    #[error("board {board} made no progress for {} s while {phase}", .timeout.as_secs())]
    Stalled { board: String, phase: &'static str, timeout: Duration },
    #[error("board {board} gave up: {failure}")]
    Refused { board: String, failure: Failure },
    #[error("board {board} broke the protocol: {cause}")]
    Protocol { board: String, cause: String },
}
