//! How a board can fail.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use forebay_shared::device::{Failure, WIRE_VERSION};
use forebay_shared::flash::file::ImageFileError;
use forebay_shared::size::Size;

/// A failure of a board or its transport. A message's second line says what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// No built-in board, file or bus address has this name.
    #[error("there is no board named `{name}`\n`forebay devices` lists the boards")]
    UnknownBoard {
        /// The name that was given.
        name: String,
    },
    /// `FOREBAY_ISA` names an instruction set that this CPU lacks.
    #[error(
        "FOREBAY_ISA is `{name}`, which is not an instruction set that this CPU has\nuse one of: {}",
        .available.join(", ")
    )]
    Isa {
        /// The name that was given.
        name: String,
        /// The names that would do.
        available: Vec<&'static str>,
    },
    /// `--engine` has a malformed value.
    #[error("there is no matrix engine named `{name}`\nuse auto, cpu, board, vulkan or vulkan:N")]
    UnknownEngine {
        /// The name that was given.
        name: String,
    },
    /// The board lacks the matrix engine that was asked for.
    #[error(
        "--engine is {asked}, and board {board} has {}\n`forebay devices` lists the engines; try --engine auto, or --engine vulkan for a GPU",
        .has.as_ref().map_or("no matrix engine of its own".into(), |name| format!("the matrix engine {name}"))
    )]
    NoEngine {
        /// The board's name.
        board: String,
        /// The name that was given.
        asked: String,
        /// The name of the engine that it has.
        has: Option<String>,
    },
    /// A GPU was asked of a board that does not run on this machine's cores.
    #[error("only the native board drives a GPU, and {board} is not it\ntry --engine auto")]
    GpuNotNative {
        /// The board's name.
        board: String,
    },
    /// A GPU was asked for, and Vulkan offers none.
    #[error("cannot use a GPU: {cause}\n`forebay devices` lists the GPUs; try --engine cpu")]
    NoGpu {
        /// What went wrong.
        cause: String,
    },
    /// The board's image was built without something that the plan uses.
    #[error(
        "board {board} cannot run this model: its firmware lacks {what}\nadd that to `weight_types` or `operations` in the [image] table of its description, then build it and update the board; `forebay plan --image` prints both lists"
    )]
    Lacks {
        /// The board's name.
        board: String,
        /// The operations and weight types by name, each with a tensor or layer that needs it.
        what: String,
    },
    /// A board's description file cannot be read, or is not valid.
    #[error("{} does not describe a board: {cause}", .path.display())]
    Description {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        cause: String,
    },
    /// A board's description gives no way to start it.
    #[error(
        "board {board} has only [rates], and nothing to start\nadd [qemu], [simulator] or [hardware] to its description"
    )]
    OnlyDescribed {
        /// The board's name.
        board: String,
    },
    /// A flash file was given for a board that is not emulated.
    #[error("--flash is for emulated boards, and {board} is not one")]
    TakesNoFlash {
        /// The board's name.
        board: String,
    },
    /// More cores were asked for than the board has.
    #[error("board {board} has fewer cores than were asked for\ntry --cores {max}")]
    TooManyCores {
        /// The board's name.
        board: String,
        /// The cores that it has.
        max: usize,
    },
    /// The run's banks and tables are larger than an emulated board can address.
    #[error(
        "board {board} has {} of memory, and this run would take {}\ngive a smaller --hbm or --sram",
        Size(*has),
        Size(*needs)
    )]
    TooMuchMemory {
        /// The board's name.
        board: String,
        /// The bytes of the run's layout.
        needs: u64,
        /// The bytes of its shared memory.
        has: u64,
    },
    /// An emulated board's flash file holds no firmware for it.
    #[error(
        "board {board} cannot boot {}: {reason}\nwrite its firmware with `{command}`",
        .path.display()
    )]
    Unbootable {
        /// The board's name.
        board: String,
        /// The file.
        path: PathBuf,
        /// What is wrong with the file.
        reason: ImageFileError,
        /// The command that writes it.
        command: String,
    },
    /// Another host holds the lock on the device or its flash file.
    #[error("board {board} is in use: another program holds {}\nwait until it ends", .path.display())]
    InUse {
        /// The board's name.
        board: String,
        /// The file.
        path: PathBuf,
    },
    /// QEMU is not installed.
    #[error("board {board} needs {program}, which is not on the PATH\ninstall QEMU")]
    NoEmulator {
        /// The board's name.
        board: String,
        /// QEMU's program.
        program: String,
    },
    /// A simulated board's program is missing or out of date.
    #[error(
        "board {board} cannot start its simulator {}: {reason}\nbuild it with `{command}`",
        .path.display()
    )]
    #[non_exhaustive]
    NoSimulator {
        /// The board's name.
        board: String,
        /// The program.
        path: PathBuf,
        /// What is wrong with it.
        reason: &'static str,
        /// The command that builds it.
        command: String,
    },
    /// The board's memory, process or threads could not be created.
    #[error("could not start board {board}: {source}")]
    Start {
        /// The board's name.
        board: String,
        /// The system's error.
        source: io::Error,
    },
    /// A PCI or UIO device could not be opened or mapped.
    #[error(
        "cannot reach board {board}: {source}\ncheck its address, and your right to write to it"
    )]
    Unreachable {
        /// The board's name.
        board: String,
        /// The system's error.
        source: io::Error,
    },
    /// The device's memory does not start with a descriptor.
    #[error(
        "board {board} shows no Forebay firmware\nload one with `cargo xtask flash --erase` and the board's description file"
    )]
    NoFirmware {
        /// The board's name.
        board: String,
    },
    /// The plan trains, and the board's firmware lacks the gradient operations.
    #[error(
        "board {board} cannot train: its firmware was built without the `training` feature\nbuild it with that feature of forebay-firmware, and update the board"
    )]
    NoTraining {
        /// The board's name.
        board: String,
    },
    /// A staged run was asked of a firmware that has no such mode.
    #[error(
        "board {board} was not built to run staged\nleave --staged out, or set `staged` in its description"
    )]
    NotStaged {
        /// The board's name.
        board: String,
    },
    /// A part of the board's memory is smaller than the plan needs.
    #[error(
        "board {board} has {has} bytes for its {part}, and the plan needs {needs}\ntry a smaller --context, or give the board more in its description"
    )]
    TooSmall {
        /// The board's name.
        board: String,
        /// `tables`, `SRAM` or `HBM`.
        part: &'static str,
        /// Its size in bytes.
        has: u64,
        /// The bytes that the plan needs.
        needs: u64,
    },
    /// A firmware image is not for this board.
    #[error("{} cannot go on board {board}: {reason}", .path.display())]
    Unfit {
        /// The board's name.
        board: String,
        /// The file.
        path: PathBuf,
        /// What is wrong with the file.
        reason: ImageFileError,
    },
    /// An update failed its trial boot.
    #[error(
        "board {board} has gone back to firmware {version}, since the new one failed its trial\n{cause}"
    )]
    RolledBack {
        /// The board's name.
        board: String,
        /// The firmware's version.
        version: String,
        /// What went wrong.
        cause: Box<Self>,
    },
    /// The firmware speaks another version of the host-device protocol.
    #[error("board {board} speaks wire version {version}, and this host {WIRE_VERSION}\n{remedy}")]
    Wire {
        /// The board's name.
        board: String,
        /// The firmware's version.
        version: u32,
        /// What to do.
        remedy: String,
    },
    /// The board is gone.
    #[error("board {board} died while {phase}: {cause}")]
    Died {
        /// The board's name.
        board: String,
        /// What the host was waiting for.
        phase: &'static str,
        /// What went wrong.
        cause: String,
    },
    /// The firmware left a crash report.
    #[error("the firmware of board {board} crashed: {cause}")]
    Crashed {
        /// The board's name.
        board: String,
        /// What went wrong.
        cause: String,
    },
    /// An A/B update was asked of a board without a `[flash]`.
    #[error(
        "board {board} takes no A/B update: it has no flash slots, and runs its image from RAM or in \
         place from [rom]\nwrite it whole: run `cargo xtask flash` with its description file"
    )]
    NoFlashSlots {
        /// The board's name.
        board: String,
    },
    /// The heartbeat stopped.
    #[error("board {board} made no progress for {} s while {phase}", .timeout.as_secs())]
    Stalled {
        /// The board's name.
        board: String,
        /// What the host was waiting for.
        phase: &'static str,
        /// How long the host waited.
        timeout: Duration,
    },
    /// The firmware reported that a command failed.
    #[error("board {board} gave up: {failure}")]
    Refused {
        /// The board's name.
        board: String,
        /// The firmware's report.
        failure: Failure,
    },
    /// The board wrote something that the protocol forbids.
    #[error("board {board} broke the protocol: {cause}")]
    Protocol {
        /// The board's name.
        board: String,
        /// What went wrong.
        cause: String,
    },
}
