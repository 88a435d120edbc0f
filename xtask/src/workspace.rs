//! Where the checkout and its build output lie, and how xtask runs and writes things there.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(root());
    cargo
}

/// In the foreground and with no deadline, for what a user watches.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

/// Takes turns with the other threads and xtasks of this checkout, by a lock on one of its files.
pub fn lock(file: &str) -> Result<fs::File> {
    let lock = fs::File::open(root().join(file))?;
    lock.lock()?;
    Ok(lock)
}

/// What a command prints. Its diagnostics go to the terminal.
pub fn output(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} ended with {}", output.status);
    Ok(output.stdout)
}

/// Replaces a file atomically, and makes its folder if need be.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let path = std::path::absolute(path)?;
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        forebay_os::replace_file(&path, |mut file| file.write_all(bytes))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
