//! Runs cargo on a board's programs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use forebay_shared::flash::checksum;
use serde_json::Value;

use super::constants::constants;
use super::linker_script::linker_script;
use super::{Board, Program, Role};
use crate::path_remap::PathRemap;
use crate::toolchain::Library;
use crate::{process, workspace};

/// Given here, so that a board in any workspace is built alike.
const PROFILE: [&str; 5] = [
    "profile.release.opt-level='z'",
    "profile.release.lto=true",
    "profile.release.codegen-units=1",
    "profile.release.debug='line-tables-only'",
    "profile.release.strip=false",
];

impl Board {
    /// Its bootloader, if it has one, and its firmware.
    pub fn roles(&self) -> impl Iterator<Item = Role> {
        self.description.flash.iter().map(|_| Role::Bootloader).chain([Role::Firmware])
    }

    pub fn compile(&self, role: Role) -> Result<Program> {
        // Two descriptions may name one binary, and cargo gives that one place.
        fs::create_dir_all(target_folder())?;
        let lock = File::create(target_folder().join("xtask.lock"))?;
        lock.lock()?;

        let (mut cargo, script) = self.cargo("rustc", role)?;
        cargo.arg("--").arg(format!("-Clink-arg=-T{}", script.display()));
        process::run_aloud(&mut cargo, process::DEADLINE)
            .with_context(|| format!("the {} of {} does not build", role.name(), self.name()))?;
        let folder = target_folder().join(&self.description.build.target).join("release");
        Program::new(fs::read(folder.join(self.binary(role)))?)
    }

    pub fn check(&self, role: Role) -> Result<Command> {
        Ok(self.cargo("check", role)?.0)
    }

    pub fn clippy(&self, role: Role) -> Result<Command> {
        let (mut cargo, _) = self.cargo("clippy", role)?;
        cargo.args(["--", "--deny", "warnings"]);
        Ok(cargo)
    }

    /// The version of the package that holds the board.
    pub fn version(&self) -> Result<String> {
        let manifest = self.manifest()?;
        let mut cargo = workspace::cargo();
        cargo.args(["metadata", "--no-deps", "--format-version=1", "--manifest-path"]);
        let metadata: Value = serde_json::from_slice(&cargo.arg(&manifest).output()?.stdout)?;
        let mut packages = metadata["packages"].as_array().into_iter().flatten();
        let package = packages.find(|it| it["manifest_path"].as_str() == manifest.to_str());
        let version = package.and_then(|package| package["version"].as_str());
        version.map(str::to_owned).with_context(|| format!("{} has no version", manifest.display()))
    }

    fn binary(&self, role: Role) -> &str {
        match (role, &self.description.flash) {
            (Role::Bootloader, Some(flash)) => &flash.bootloader,
            _ => &self.description.build.binary,
        }
    }

    fn manifest(&self) -> Result<PathBuf> {
        let mut manifests = self.file.ancestors().map(|folder| folder.join("Cargo.toml"));
        let found = manifests.find(|manifest| manifest.is_file());
        found.with_context(|| format!("{} lies in no Cargo package", self.file.display()))
    }

    /// Also returns the linker script.
    fn cargo(&self, verb: &str, role: Role) -> Result<(Command, PathBuf)> {
        let script = linker_script(&self.description, role);
        // Cargo watches what a program includes, and not its linker script.
        let sum = checksum(script.as_bytes());
        let source = format!("// Linker script {sum:08x}\n{}", constants(&self.description));
        let [script_path, source_path] =
            ["ld", "rs"].map(|kind| self.output(role.name()).with_extension(kind));
        write_if_changed(&script_path, &script)?;
        write_if_changed(&source_path, &source)?;

        let build = &self.description.build;
        let mut cargo = workspace::cargo();
        cargo.args([verb, "--quiet", "--release", "--target", &build.target]);
        cargo.args(["--bin", self.binary(role), "--features", &build.features.join(",")]);
        cargo.arg("--manifest-path").arg(self.manifest()?).arg("--target-dir").arg(target_folder());
        cargo.args(PROFILE.iter().flat_map(|setting| ["--config", setting]));
        let package = self.manifest()?.parent().context("a manifest has no folder")?.to_owned();
        let remap = PathRemap::of_this_machine()?.with_package(&package);
        cargo.env("CARGO_ENCODED_RUSTFLAGS", remap.rustflags(&build.rustflags));
        cargo.env("FOREBAY_BOARD", source_path);
        cargo.envs(self.description.image.environment());
        Library::provide(&build.target)?.configure(&mut cargo, "core");
        Ok((cargo, script_path))
    }
}

fn target_folder() -> PathBuf {
    workspace::target().join("firmware")
}

fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    workspace::write(path, text.as_bytes())
}
