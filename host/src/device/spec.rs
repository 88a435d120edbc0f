//! Which board to start. This is the one place that knows the kinds of board.

use std::path::Path;

use forebay_shared::device::BootRequest;

use super::error::DeviceError;
use super::native::{self, Isolation};
use super::transport::Transport;

#[derive(Clone, Debug)]
pub(crate) enum BoardSpec {
    Native(Isolation),
}

impl BoardSpec {
    /// The names that `--board` takes.
    pub const NAMES: &[&str] = &[native::NAME];

    /// `own_process` says that the running program starts a native board when given
    /// [`BOARD_ARGUMENT`](super::BOARD_ARGUMENT).
    pub fn new(name: &str, _flash: Option<&Path>, own_process: bool) -> Result<Self, DeviceError> {
        match name {
            native::NAME if own_process => Ok(Self::Native(Isolation::Process)),
            native::NAME => Ok(Self::Native(Isolation::Threads)),
            _ => Err(DeviceError::UnknownBoard { name: name.to_owned() }),
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Native(_) => native::NAME.to_owned(),
        }
    }

    /// The cores that it gets unless the user says otherwise.
    pub fn default_cores(&self) -> usize {
        match self {
            Self::Native(_) => crate::os::limits::physical_cores(),
        }
    }

    /// The most that it takes of the host's RAM, beside its banks and tables.
    pub fn overhead_bytes(&self, cores: u32) -> u64 {
        match self {
            Self::Native(_) => native::overhead_bytes(cores),
        }
    }

    pub(super) fn start(&self, request: &BootRequest) -> Result<Box<dyn Transport>, DeviceError> {
        match self {
            Self::Native(isolation) => native::start(*isolation, request),
        }
    }

    pub(super) fn wrong_wire(&self, version: u32) -> DeviceError {
        let remedy = match self {
            Self::Native(_) => "the program was replaced while it started; run it again".to_owned(),
        };
        DeviceError::Wire { board: self.name(), version, remedy }
    }
}
