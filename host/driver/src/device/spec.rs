//! Which board to start. This is the one place that knows the kinds of board.

use std::fs;
use std::path::{Path, PathBuf};

use forebay_firmware::BOARDS;
use forebay_shared::description::{self, Description};
use forebay_shared::device::{BootRequest, Layout};
use forebay_shared::flash::file::{Image, ImageFileError};

use super::attached::{self, Attached};
use super::error::DeviceError;
use super::native::{self, Isolation, Launch};
use super::qemu::Emulated;
use super::transport::Transport;

#[derive(Clone, Debug)]
pub enum BoardSpec {
    Native(Launch),
    Emulated(Box<Emulated>),
    Attached(Box<Attached>),
}

impl BoardSpec {
    /// The names that `--board` takes.
    pub const NAMES: &[&str] = &[native::NAME, BOARDS[0].0, BOARDS[1].0];

    /// `own_process` says that the running program starts a native board when given
    /// [`BOARD_ARGUMENT`](super::BOARD_ARGUMENT).
    pub fn new(name: &str, flash: Option<&Path>, own_process: bool) -> Result<Self, DeviceError> {
        let board = match name {
            native::NAME if own_process => Self::Native(Isolation::Process.into()),
            native::NAME => Self::Native(Isolation::Threads.into()),
            _ => Self::attached(name).unwrap_or_else(|| Self::described(name, flash))?,
        };
        match (&board, flash) {
            (Self::Emulated(_), _) | (_, None) => Ok(board),
            _ => Err(DeviceError::TakesNoFlash { board: board.name() }),
        }
    }

    fn attached(name: &str) -> Option<Result<Self, DeviceError>> {
        Attached::find(name).map(|found| found.map(Box::new).map(Self::Attached))
    }

    fn described(name: &str, flash: Option<&Path>) -> Result<Self, DeviceError> {
        let undescribed = |cause| DeviceError::Description { path: name.into(), cause };
        let text = match BOARDS.iter().find(|(known, _)| *known == name) {
            Some((_, text)) => (*text).to_owned(),
            None if Path::new(name).is_file() => {
                fs::read_to_string(name).map_err(|error| undescribed(error.to_string()))?
            }
            None => return Err(DeviceError::UnknownBoard { name: name.to_owned() }),
        };
        let description = Description::parse(&text).map_err(|it| undescribed(it.to_string()))?;
        let Some(qemu) = description.qemu.clone() else {
            let device = description.hardware.and_then(|it| Self::attached(&it.device));
            let rule = "`device` must be `pci:ADDRESS` or `uio:DEVICE`";
            return device.unwrap_or_else(|| Err(undescribed(rule.into())));
        };
        let flag = flash.map(|path| format!(" --flash {}", path.display())).unwrap_or_default();
        Ok(Self::Emulated(Box::new(Emulated {
            flash: flash.map_or_else(|| description::default_flash(&description.name), Into::into),
            flash_command: format!("cargo xtask flash --board {name}{flag}"),
            writes_flash: false,
            description,
            qemu,
        })))
    }

    pub fn name(&self) -> String {
        match self {
            Self::Native(_) => native::NAME.to_owned(),
            Self::Emulated(board) => board.description.name.clone(),
            Self::Attached(board) => board.name.clone(),
        }
    }

    /// The cores that it gets unless the user says otherwise.
    pub fn default_cores(&self) -> usize {
        match self {
            Self::Native(_) | Self::Emulated(_) => {
                forebay_os::limits::physical_cores().min(self.max_cores())
            }
            Self::Attached(_) => self.max_cores(),
        }
    }

    pub fn max_cores(&self) -> usize {
        match self {
            Self::Native(_) => forebay_firmware::MAX_CORES,
            Self::Emulated(board) => board.description.cores as usize,
            Self::Attached(board) => {
                (board.descriptor.cores as usize).clamp(1, forebay_firmware::MAX_CORES)
            }
        }
    }

    /// Its memory, unless the host sizes that for each run.
    pub fn fixed_layout(&self) -> Option<Layout> {
        match self {
            Self::Native(_) => None,
            Self::Emulated(board) => board.description.banks.map(|banks| banks.layout()),
            Self::Attached(board) => Some(board.descriptor.layout),
        }
    }

    /// Caps on SRAM and HBM, lowered to what the board has.
    pub fn within_banks(&self, caps: [Option<u64>; 2]) -> [Option<u64>; 2] {
        let Some(Layout { banks, .. }) = self.fixed_layout() else { return caps };
        [0, 1].map(|bank| Some(banks[bank].bytes.min(caps[bank].unwrap_or(u64::MAX))))
    }

    /// The most that it takes of the host's RAM, beside its banks and tables.
    pub fn overhead_bytes(&self, cores: u32) -> u64 {
        match self {
            Self::Native(_) => native::overhead_bytes(cores),
            Self::Emulated(board) => board.overhead_bytes(),
            Self::Attached(_) => attached::OVERHEAD_BYTES,
        }
    }

    pub(super) fn start(&self, request: &BootRequest) -> Result<Box<dyn Transport>, DeviceError> {
        let max = self.max_cores();
        if request.cores as usize > max {
            return Err(DeviceError::TooManyCores { board: self.name(), max });
        }
        match self {
            Self::Native(launch) => native::start(launch, request),
            Self::Emulated(board) => board.start(request),
            Self::Attached(board) => board.connect(),
        }
    }

    /// Where xtask has left the line table of its firmware.
    pub(super) fn line_table(&self) -> Option<PathBuf> {
        match self {
            Self::Native(_) => None,
            Self::Emulated(board) => Some(description::line_table(&board.flash)),
            Self::Attached(board) => {
                Some(description::line_table(&description::default_flash(board.firmware_name())))
            }
        }
    }

    /// Whether it runs on when the host is done with it, so that the host cannot reset it.
    pub fn outlives_host(&self) -> bool {
        matches!(self, Self::Attached(_))
    }

    /// Whether `image` is for this board, as far as the host can tell.
    pub fn check_image(&self, image: &Image) -> Result<(), ImageFileError> {
        match self {
            Self::Native(_) => image.check_name(native::NAME),
            Self::Emulated(board) => image.check(&board.description),
            Self::Attached(board) => image.check_name(board.firmware_name()),
        }
    }

    /// The same board, with leave to write its flash.
    pub(super) fn for_update(&self) -> Self {
        match self.clone() {
            Self::Emulated(board) => {
                Self::Emulated(Box::new(Emulated { writes_flash: true, ..*board }))
            }
            other => other,
        }
    }

    pub(super) fn wrong_wire(&self, version: u32) -> DeviceError {
        let remedy = match self {
            Self::Native(_) => "the program was replaced while it started; run it again".to_owned(),
            Self::Emulated(board) => format!("run `{}`", board.flash_command),
            Self::Attached(_) => attached::REFLASH.to_owned(),
        };
        DeviceError::Wire { board: self.name(), version, remedy }
    }
}
