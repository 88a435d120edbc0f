//! A port's own simulator, which xtask has left beside the flash file: whether it is up to date, and
//! its command line.

use std::fs;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use forebay_shared::description::Simulator;

use super::emulated::{Inherited, Invocation};

#[derive(Clone, Debug)]
pub struct SimulatorProgram {
    pub settings: Simulator,
    pub path: PathBuf,
    stamp: PathBuf,
    /// Of the description file.
    folder: PathBuf,
}

impl SimulatorProgram {
    pub(super) fn new(settings: Simulator, description: &Path, flash: &Path) -> Self {
        let description = description.canonicalize().unwrap_or_else(|_| description.into());
        Self {
            settings,
            path: Simulator::program_file(flash),
            stamp: Simulator::stamp_file(flash),
            folder: description.parent().map(Into::into).unwrap_or_default(),
        }
    }

    /// Says what is wrong with it. A description may travel without the sources.
    pub(super) fn check(&self) -> Result<(), &'static str> {
        if !self.path.is_file() {
            return Err("it is missing");
        }
        let built = fs::read_to_string(&self.stamp).unwrap_or_default();
        if !built.starts_with(&self.settings.settings_stamp()) {
            return Err("it was not built from this [simulator]");
        }
        match self.settings.stamp(&self.folder) {
            Ok(stamp) if stamp != built => Err("its sources have changed since it was built"),
            _ => Ok(()),
        }
    }

    pub(super) fn invocation(&self, files: &Inherited) -> Invocation {
        // A bare name would be looked up on the PATH.
        let program = path::absolute(&self.path).unwrap_or_else(|_| self.path.clone());
        let mut command = Command::new(program);
        command.arg(&files.ram_path).arg(files.doorbell.to_string());
        let timeout = Duration::from_secs(self.settings.timeout_seconds.into());
        Invocation { command, name: "the simulator", timeout, exits_on_hang_up: true }
    }
}
