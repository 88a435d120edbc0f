//! Installs the emulators that the tests run, and fetches a kernel for the Linux guest.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail};

use crate::workspace;

/// Each program, and the Debian package that has it.
const EMULATORS: [(&str, &str); 4] = [
    ("qemu-system-riscv32", "qemu-system-misc"),
    ("qemu-system-riscv64", "qemu-system-misc"),
    ("qemu-system-aarch64", "qemu-system-arm"),
    ("qemu-x86_64", "qemu-user"),
];

pub fn emulators() -> Result<()> {
    programs(&EMULATORS)
}

/// The library, its launcher, and the libclang with which the `mpi` crate reads its headers.
pub fn mpi() -> Result<()> {
    programs(&[("mpicc", "libopenmpi-dev"), ("mpirun", "openmpi-bin"), ("mpicc", "libclang-dev")])
}

pub fn programs(wanted: &[(&str, &str)]) -> Result<()> {
    let missing = wanted.iter().filter(|(program, _)| on_path(program).is_none());
    let (programs, mut packages): (Vec<_>, Vec<_>) = missing.copied().unzip();
    packages.dedup();
    if programs.is_empty() {
        return Ok(());
    }
    if on_path("apt-get").is_none() {
        bail!("install {} with this system's package manager", programs.join(", "));
    }
    eprintln!("installing {} with apt-get", packages.join(", "));
    workspace::run(apt_get().arg("update"))?;
    workspace::run(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(packages))
}

/// A folder with Debian's kernel and its UIO modules. They are unpacked, not installed.
pub fn guest_kernel() -> Result<PathBuf> {
    let folder = workspace::target().join("guest-kernel");
    if folder.is_dir() {
        return Ok(folder);
    }
    let depends = Command::new("apt-cache").args(["depends", "linux-image-amd64"]).output();
    let depends = String::from_utf8(depends.context("the Linux guest needs Debian's apt")?.stdout)?;
    let package = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
    let package = package.context("apt knows no linux-image-amd64; run `apt-get update`")?;
    eprintln!("fetching {package} into {}", folder.display());
    let work = tempfile::tempdir_in(workspace::target())?;
    let unpack = "dpkg-deb --fsys-tarfile *.deb | tar -xC files --wildcards '*/vmlinuz*' '*/uio*'";
    let fetch = format!("apt-get -qq download {package} && mkdir files && {unpack}");
    workspace::run(Command::new("sh").args(["-c", &fetch]).current_dir(&work))?;
    fs::rename(work.path().join("files"), &folder)?;
    Ok(folder)
}

pub fn on_path(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())
}

fn apt_get() -> Command {
    let mut command = Command::new(if nix::unistd::geteuid().is_root() { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).stdout(Stdio::null());
    command
}
