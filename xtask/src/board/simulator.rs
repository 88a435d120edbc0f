//! Builds a board's simulator, and runs the other commands of its `[simulator]`.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use forebay_shared::description::Simulator;

use super::Board;
use crate::{install, process, workspace};

impl Board {
    /// Whether the host starts it from a flash file, in QEMU or in a simulator of its own.
    pub fn is_emulated(&self) -> bool {
        self.description.qemu.is_some() || self.description.simulator.is_some()
    }

    /// Builds its simulator, if it has one, and leaves that where the host looks for it.
    pub fn install_simulator(&self, flash: &Path) -> Result<()> {
        let Some(simulator) = &self.description.simulator else { return Ok(()) };
        // Taken first, so that an edit during the build leaves the program stale.
        let stamp = simulator.stamp(self.folder()).context("cannot read [simulator] `sources`")?;
        let built = self.simulator_folder().join("simulator");
        if !built.exists() {
            eprintln!("building the simulator of {}", self.name());
        }
        self.run_simulator_command(&simulator.build_command)
            .with_context(|| format!("the simulator of {} does not build", self.name()))?;
        let bytes = fs::read(&built)
            .with_context(|| format!("`build_command` made no {}", built.display()))?;
        let program = Simulator::program_file(flash);
        workspace::write(&program, &bytes)?;
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
        workspace::write(&Simulator::stamp_file(flash), stamp.as_bytes())
    }

    /// Installs what the commands of `[simulator]` need, runs one, and returns what it printed.
    pub fn run_simulator_command(&self, words: &[String]) -> Result<String> {
        let simulator = self.description.simulator.as_ref().context("it has no [simulator]")?;
        let programs = simulator.programs.iter().map(|(name, package)| (&**name, &**package));
        install::programs(&programs.collect::<Vec<_>>())?;
        let packages = install::python_packages(&simulator.python_packages)?;

        let out = self.simulator_folder();
        fs::create_dir_all(&out)?;
        let lock = File::create(self.output("simulator.lock"))?;
        lock.lock()?;
        let fill = |word: &String| {
            word.replace("{out}", &out.to_string_lossy())
                .replace("{packages}", &packages.to_string_lossy())
        };
        let mut words = words.iter().map(fill);
        let mut command = Command::new(words.next().context("the command is empty")?);
        let finished = process::run(command.args(words).current_dir(self.folder()))?;
        if !finished.status.success() {
            eprint!("{}{}", finished.stdout, finished.stderr);
            anyhow::bail!("{command:?} ended with {}", finished.status);
        }
        Ok(finished.stdout)
    }

    /// The folder of its description file.
    pub fn folder(&self) -> &Path {
        self.file.parent().expect("a file lies in a folder")
    }

    fn simulator_folder(&self) -> PathBuf {
        self.output("simulator")
    }
}
