//! What every check takes and returns: the board under test, and a verdict.

use forebay_driver::device::{BoardSpec, Device};
use forebay_shared::size::KIB;

use crate::cli::profile::ProfileReport;
use crate::{Error, Options};

/// What an emulated board gets. The kernel tests run in half of it, with smaller tiles.
pub(super) const SRAM_BYTES: u64 = 128 * KIB;

/// How a check ended, and what it saw.
pub(super) enum Verdict {
    Passed(String),
    Failed(String),
    Skipped(&'static str),
    /// Skipped, since the board's image was built without this.
    NotInImage(String),
}

impl Verdict {
    pub fn of(passed: bool, seen: String) -> Self {
        if passed { Self::Passed(seen) } else { Self::Failed(seen) }
    }
}

/// The board under test, and what the checks have measured.
pub(super) struct Subject {
    pub board: BoardSpec,
    pub options: Options,
    pub cores: u32,
    pub device: Option<Device>,
    /// The time of the running check's kernels, on the board's clock.
    pub kernel_seconds: Option<f64>,
    pub stack_bytes: Option<u32>,
    pub peak_sram_bytes: u64,
    pub wants_profile: bool,
    /// Of the checks that run a model.
    pub profile: Option<ProfileReport>,
}

impl Subject {
    /// The board with no model, started again if the last check has stopped it.
    pub fn device(&mut self) -> Result<&mut Device, Error> {
        let start = || Device::idle(&self.board, self.cores, 0, SRAM_BYTES);
        let device = self.device.take().map_or_else(start, Ok)?;
        Ok(self.device.insert(device))
    }
}
