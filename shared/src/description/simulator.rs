//! `[simulator]`: a board that is a program, such as Verilator makes of RTL.
//!
//! xtask builds the program, and leaves it beside the flash file with a stamp of what it was built
//! from. The host compares the stamp, and never builds.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use std::path::{Path, PathBuf};
use std::{format, fs, io};

use serde::Deserialize;

use crate::flash::checksum;

/// How to build and start a board's simulator.
///
/// Commands run in the folder of the description. In their words, `{out}` is a folder for what they
/// make, and `{packages}` the folder that holds the `python_packages`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Simulator {
    /// The address of the first byte of its RAM file.
    pub ram_start: u64,
    /// Makes `{out}/simulator`.
    pub build_command: Vec<String>,
    /// Runs the hardware's own test bench.
    #[serde(default)]
    pub test_command: Vec<String>,
    /// Checks the hardware's source.
    #[serde(default)]
    pub lint_command: Vec<String>,
    /// The files and folders that it is built from.
    #[serde(default)]
    pub sources: Vec<PathBuf>,
    /// The programs that the commands need, each with the Debian package that has it.
    #[serde(default)]
    pub programs: BTreeMap<String, String>,
    /// Lines of a pip requirements file, each with its `--hash`.
    #[serde(default)]
    pub python_packages: Vec<String>,
    /// How long the host waits for a heartbeat, by its own clock.
    #[serde(default = "default_timeout")]
    pub timeout_seconds: u32,
}

/// 24 million cycles at 0.2 MHz.
fn default_timeout() -> u32 {
    120
}

impl Simulator {
    /// Where the program lies that boots `flash`.
    pub fn program_file(flash: &Path) -> PathBuf {
        flash.with_added_extension("simulator")
    }

    /// Where that program's stamp lies.
    pub fn stamp_file(flash: &Path) -> PathBuf {
        flash.with_added_extension("simulator.stamp")
    }

    /// A line that changes with the keys that the program depends on.
    pub fn settings_stamp(&self) -> String {
        let words = [self.build_command.join("\0"), self.python_packages.join("\0")].join("\n");
        format!("{:#x} {:08x}\n", self.ram_start, checksum(words.as_bytes()))
    }

    /// That line, and one that changes with the `sources` in `folder`.
    pub fn stamp(&self, folder: &Path) -> io::Result<String> {
        let mut sums = Vec::new();
        for source in &self.sources {
            add_checksums(&folder.join(source), &mut sums)?;
        }
        Ok(format!("{}{:08x}\n", self.settings_stamp(), checksum(&sums)))
    }
}

/// Of every file at or under `path`, but hidden ones, which editors leave there.
fn add_checksums(path: &Path, sums: &mut Vec<u8>) -> io::Result<()> {
    let named = |error: io::Error| io::Error::other(format!("{}: {error}", path.display()));
    let metadata = path.metadata().map_err(named)?;
    if metadata.is_file() {
        sums.extend(checksum(&fs::read(path).map_err(named)?).to_le_bytes());
        return Ok(());
    }
    let entries = fs::read_dir(path).map_err(named)?.flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name()).collect();
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    names.iter().try_for_each(|name| add_checksums(&path.join(name), sums))
}
