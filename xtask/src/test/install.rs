//! Installs the emulators that the tests run.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};

use crate::workspace;

/// Each program, and the Debian package that has it.
const EMULATORS: [(&str, &str); 4] = [
    ("qemu-system-riscv32", "qemu-system-misc"),
    ("qemu-system-riscv64", "qemu-system-misc"),
    ("qemu-system-aarch64", "qemu-system-arm"),
    ("qemu-x86_64", "qemu-user"),
];

pub fn emulators() -> Result<()> {
    let missing = EMULATORS.iter().filter(|(program, _)| !is_installed(program));
    let (programs, mut packages): (Vec<_>, Vec<_>) = missing.copied().unzip();
    packages.dedup();
    if programs.is_empty() {
        return Ok(());
    }
    if !is_installed("apt-get") {
        bail!("install QEMU with this system's package manager: {} missing", programs.join(", "));
    }
    eprintln!("installing {} with apt-get", packages.join(", "));
    workspace::run(apt_get().arg("update"))?;
    workspace::run(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(packages))
}

fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

fn apt_get() -> Command {
    let mut command = Command::new(if nix::unistd::geteuid().is_root() { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).stdout(Stdio::null());
    command
}
