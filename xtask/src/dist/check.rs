//! `cargo xtask dist --check`: gets the program in each way that a user can, and runs the README's
//! main job with it.
//!
//! The installations compile Forebay's crates anew. They share the other crates with the archives.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tempfile::tempdir;

use super::program::{Linkage, Target};
use super::user::User;
use super::{Build, CHECKSUMS};
use crate::board::Board;
use crate::cross::ARM_QEMU;
use crate::stages::Stages;
use crate::toolchain::cargo_home;
use crate::{build, install, packages, workspace};

/// It has a bootloader too.
const BOARD: &str = "qemu-riscv64";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// Unpack the archives
    Archives,
    /// `cargo install` the last commit from a git URL
    Git,
    /// `cargo install` from the packages
    Packages,
    /// `cargo package` with its test build of each crate alone
    Crates,
    /// Build a board's images again, in another folder and with another home for cargo
    Firmware,
}

pub fn run(parts: &[Part], native: &Target, builds: &[Build]) -> Result<()> {
    let wants = |part| parts.is_empty() || parts.contains(&part);
    let mut user = User::new()?;
    let mut stages = Stages::default();
    if wants(Part::Archives) {
        stages.command(CHECKSUMS, &mut verify_checksums());
        for build in builds {
            let name = build.file_name();
            if build.target.is_native() {
                stages.run(&name, || archive_works(build, &mut user));
                continue;
            }
            stages.skip(&format!("the main job of {name}"), "it is for another CPU");
            if build.linkage == Linkage::Static && install::on_path(ARM_QEMU).is_some() {
                stages.run(&format!("{name} starts under QEMU"), || starts_under_qemu(build));
            }
        }
    }
    if wants(Part::Git) {
        stages.run("cargo install --git", || installs_from_git(native, &mut user));
    }
    if wants(Part::Packages) {
        stages.run("cargo install from packages", || installs_from_packages(native, &mut user));
    }
    if wants(Part::Crates) {
        stages.run("cargo package", || packages::make(&[]).map(drop));
    }
    if wants(Part::Firmware) {
        stages.run("the same firmware from another folder and home", firmware_is_reproducible);
    }
    stages.finish()
}

fn verify_checksums() -> Command {
    let has_gnu_tool = install::on_path("sha256sum").is_some();
    let mut command = Command::new(if has_gnu_tool { "sha256sum" } else { "shasum" });
    command.args(["-c", CHECKSUMS]).current_dir(super::folder());
    command
}

/// Returns its program.
fn unpack(build: &Build, parent: &Path) -> Result<PathBuf> {
    let archive = super::folder().join(build.file_name());
    workspace::run(Command::new("tar").arg("-xzf").arg(archive).current_dir(parent))?;
    Ok(parent.join(build.name()).join("forebay"))
}

fn archive_works(build: &Build, user: &mut User) -> Result<()> {
    let folder = tempdir()?;
    let program = unpack(build, folder.path())?;
    user.run_main_job(&program)?;
    let notes = user.run(&program, &["devices", "--board", "native"])?.stderr;
    let says_so = notes.contains("linked statically");
    ensure!(says_so == (build.linkage == Linkage::Static), "`forebay devices` says: {notes}");
    Ok(())
}

fn starts_under_qemu(build: &Build) -> Result<()> {
    let folder = tempdir()?;
    let mut qemu = Command::new(ARM_QEMU);
    let printed = workspace::output(qemu.arg(unpack(build, folder.path())?).arg("--version"))?;
    let printed = String::from_utf8(printed)?;
    ensure!(printed.contains(env!("CARGO_PKG_VERSION")), "--version gives {printed}");
    Ok(())
}

fn installs_from_git(native: &Target, user: &mut User) -> Result<()> {
    let url = format!("file://{}", workspace::root().display());
    // Cargo would take the archives' build for that of its own clone, whatever the commit. A wrapper
    // with a new path gives the workspace's crates other names in the shared folder.
    let folder = tempdir()?;
    let wrapper = folder.path().join("wrapper");
    fs::write(&wrapper, "#!/bin/sh\nexec \"$@\"\n")?;
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755))?;
    let mut cargo = native.cargo("install")?;
    cargo.env("RUSTC_WORKSPACE_WRAPPER", wrapper);
    user.install_and_run(cargo.args(["--git", &url, "--rev", &last_commit()?, "forebay"]))
}

fn installs_from_packages(native: &Target, user: &mut User) -> Result<()> {
    // Outside the workspace, and under a new name: all files of a package have the same old time, by
    // which cargo would take an earlier build for fresh.
    let folder = tempdir()?;
    let mut cargo = native.cargo("install")?;
    for package in packages::make(&["--no-verify"])? {
        let path = package.unpack(folder.path())?;
        match &*package.name {
            "forebay" => cargo.arg("--path").arg(path),
            name => cargo.arg(format!("--config=patch.crates-io.{name}.path={path:?}")),
        };
    }
    user.install_and_run(cargo.current_dir(&folder))
}

fn firmware_is_reproducible() -> Result<()> {
    let board = Board::find(BOARD)?;
    build::build(&board)?;

    let elsewhere = tempdir()?;
    let checkout = elsewhere.path().join("another-checkout");
    let mut git = Command::new("git");
    workspace::run(git.args(["clone", "--quiet"]).arg(workspace::root()).arg(&checkout))?;
    // Cargo does not resolve these links, so the crates have other paths and need no download.
    let home = elsewhere.path().join("another-home");
    fs::create_dir(&home)?;
    for name in ["registry", "config.toml"] {
        let ours = cargo_home()?.join(name);
        if ours.exists() {
            std::os::unix::fs::symlink(ours, home.join(name))?;
        }
    }
    let mut cargo = workspace::cargo();
    cargo.args(["xtask", "build", "--board", BOARD]).current_dir(&checkout);
    workspace::output(cargo.env("CARGO_HOME", home).env_remove("CARGO_TARGET_DIR"))?;

    for file in [build::IMAGE, build::FLASH, build::LINES] {
        let theirs = checkout.join("target/boards").join(BOARD).join(file);
        let is_same = fs::read(theirs)? == fs::read(board.output(file))?;
        ensure!(is_same, "the last commit gives another {file} there");
    }
    Ok(())
}

fn last_commit() -> Result<String> {
    let mut git = Command::new("git");
    let commit = workspace::output(git.args(["rev-parse", "HEAD"]).current_dir(workspace::root()))?;
    Ok(String::from_utf8(commit)?.trim().to_owned())
}
