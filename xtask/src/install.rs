//! Installs what xtask runs: emulators, the tools of a simulator, and a kernel for the Linux guest.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use forebay_shared::flash::checksum;

use crate::{process, workspace};

/// How long another program may hold apt's locks.
const APT_LOCK_TIMEOUT: Duration = Duration::from_secs(10 * 60);

/// Each program, and the Debian package that has it.
const EMULATORS: [(&str, &str); 5] = [
    ("qemu-system-riscv32", "qemu-system-misc"),
    ("qemu-system-riscv64", "qemu-system-misc"),
    ("qemu-system-aarch64", "qemu-system-arm"),
    ("qemu-system-arm", "qemu-system-arm"),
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
    // A program is on the path before its installation is complete.
    let _lock = workspace::lock(file!())?;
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
    apt_get(&["update"])?;
    apt_get(&[&["install", "--yes", "--no-install-recommends", "--"], &packages[..]].concat())
}

/// A folder with these Python packages. Each is a line of a requirements file, with its hash. Only
/// wheels are taken, so none of their code runs.
pub fn python_packages(requirements: &[String]) -> Result<PathBuf> {
    let lines = requirements.join("\n");
    let parent = workspace::target().join("python-packages");
    let folder = parent.join(format!("{:08x}", checksum(lines.as_bytes())));
    if requirements.is_empty() || folder.is_dir() {
        return Ok(folder);
    }
    programs(&[("pip3", "python3-pip")])?;
    let names: Vec<_> = requirements.iter().filter_map(|line| line.split(' ').next()).collect();
    eprintln!("fetching {} into {}", names.join(", "), folder.display());
    fs::create_dir_all(&parent)?;
    let work = tempfile::tempdir_in(&parent)?;
    fs::write(work.path().join("requirements.txt"), lines)?;
    let mut pip = Command::new("pip3");
    pip.args(["install", "--require-hashes", "--only-binary=:all:", "--no-deps", "--no-compile"]);
    pip.args(["--target=files", "--requirement=requirements.txt"]).current_dir(&work);
    process::run(&mut pip)?.check().context("cannot fetch [simulator] `python_packages`")?;
    match fs::rename(work.path().join("files"), &folder) {
        // Another xtask may have been faster.
        Err(error) if !folder.is_dir() => Err(error.into()),
        _ => Ok(folder),
    }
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

/// Tries again while a lock is held: apt's own `DPkg::Lock::Timeout` does not cover `update`.
fn apt_get(arguments: &[&str]) -> Result<()> {
    let deadline = Instant::now() + APT_LOCK_TIMEOUT;
    let mut has_waited = false;
    loop {
        let mut apt = Command::new(if nix::unistd::geteuid().is_root() { "env" } else { "sudo" });
        apt.args(["DEBIAN_FRONTEND=noninteractive", "LC_ALL=C", "apt-get", "-qq"]).args(arguments);
        let output = apt.output().context("cannot run apt-get")?;
        if output.status.success() {
            return Ok(());
        }
        let stderr = String::from_utf8_lossy(&output.stderr);
        let is_locked = stderr.contains("Could not get lock");
        ensure!(is_locked && Instant::now() < deadline, "apt-get failed:\n{}", stderr.trim_end());
        if !std::mem::replace(&mut has_waited, true) {
            eprintln!("waiting for another program to release apt's lock");
        }
        thread::sleep(Duration::from_secs(2));
    }
}
