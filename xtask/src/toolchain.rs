//! Where Rust's tools keep their files, and Rust's library for another target: `core` for a
//! bare-metal one, and `std` for the rest.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::{process, workspace};

/// Where a target's library comes from.
pub enum Library {
    Installed,
    /// Built from the library's source, in this folder.
    Source(PathBuf),
}

impl Library {
    /// Installs the target with rustup. Where that fails, micromamba may have the source.
    pub fn provide(target: &str) -> Result<Self> {
        // Two runs of rustup at once spoil its list of components.
        let _lock = workspace::lock(file!())?;
        if has_target(target)? {
            return Ok(Self::Installed);
        }
        let version = rustc(&["--version"])?.split(' ').nth(1).unwrap_or_default().to_owned();
        let prefix = workspace::target().join(format!("rust-src-{version}"));
        let library = prefix.join("lib/rustlib/src/rust/library");
        if library.is_dir() {
            return Ok(Self::Source(library));
        }

        eprintln!("installing the Rust target {target} with rustup");
        if succeeds(Command::new("rustup").args(["target", "add", target])) {
            return Ok(Self::Installed);
        }
        eprintln!("rustup cannot; installing its library's source with micromamba");
        let mut micromamba = Command::new("micromamba");
        micromamba.args(["create", "--yes", "--channel", "conda-forge", "--no-deps", "--prefix"]);
        if succeeds(micromamba.arg(&prefix).arg(format!("rust-src={version}"))) {
            return Ok(Self::Source(library));
        }
        bail!("the Rust target {target} is missing\ninstall it: rustup target add {target}")
    }

    /// `root` is the topmost crate that the target has: `core` or `std`.
    pub fn configure(&self, cargo: &mut Command, root: &str) {
        if let Self::Source(library) = self {
            cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
            cargo.arg(format!("-Zbuild-std={root}"));
        }
    }
}

/// Whether the sysroot has the library of `target`.
pub fn has_target(target: &str) -> Result<bool> {
    Ok(Path::new(&rustc(&["--print", "target-libdir", "--target", target])?).is_dir())
}

pub fn sysroot() -> Result<PathBuf> {
    Ok(PathBuf::from(rustc(&["--print", "sysroot"])?))
}

pub fn cargo_home() -> Result<PathBuf> {
    let default = || Some(env::home_dir()?.join(".cargo"));
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(default);
    Ok(std::path::absolute(home.context("set CARGO_HOME")?)?)
}

/// A field of `rustc -vV`.
pub fn rustc_detail(name: &str) -> Result<String> {
    let details = rustc(&["-vV"])?;
    let value = details.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("`rustc -vV` gives no {name}"))?.to_owned())
}

pub fn rustc(arguments: &[&str]) -> Result<String> {
    let output = Command::new("rustc").args(arguments).output().context("cannot run rustc")?;
    if !output.status.success() {
        bail!("rustc failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

fn succeeds(command: &mut Command) -> bool {
    process::run(command).is_ok_and(|finished| finished.status.success())
}
