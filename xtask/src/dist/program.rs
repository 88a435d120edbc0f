//! Builds the `forebay` program for a release.
//!
//! The static and the dynamic program are two links of the same compiled libraries. Both have glibc:
//! `--memory` relies on its `malloc_trim` and `mallopt`, and it picks `memcpy` for the CPU at run time.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use object::Object;

use crate::cross::{ARM_GCC, ARM_LINUX, Toolchain};
use crate::path_remap::PathRemap;
use crate::toolchain::{has_target, rustc_detail};
use crate::{artifacts, install, workspace};

/// The first that resolves names without loading a library.
const MIN_STATIC_GLIBC: [u32; 2] = [2, 34];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linkage {
    Static,
    Dynamic,
}

pub struct Target {
    pub triple: String,
    cross: Option<Toolchain>,
}

pub struct Program {
    /// The next build for the same target replaces it.
    pub file: PathBuf,
    /// Those of the crates that are linked in.
    pub manifests: BTreeSet<PathBuf>,
}

impl Target {
    pub fn native() -> Result<Self> {
        Ok(Self { triple: rustc_detail("host")?, cross: None })
    }

    /// Arm Linux, if this is another Linux and has the tools.
    pub fn cross(native: &Self) -> Result<Option<Self>> {
        if !native.is_linux() || native.triple == ARM_LINUX {
            return Ok(None);
        }
        if !has_target(ARM_LINUX)? || install::on_path(ARM_GCC).is_none() {
            eprintln!(
                "leaving out Arm Linux: it needs {ARM_GCC} and `rustup target add {ARM_LINUX}`"
            );
            return Ok(None);
        }
        Ok(Some(Self { triple: ARM_LINUX.to_owned(), cross: Some(Toolchain::install(ARM_LINUX)?) }))
    }

    pub fn is_native(&self) -> bool {
        self.cross.is_none()
    }

    pub fn is_linux(&self) -> bool {
        self.triple.contains("-linux-")
    }

    pub fn linkages(&self) -> &'static [Linkage] {
        if self.is_linux() { &[Linkage::Static, Linkage::Dynamic] } else { &[Linkage::Dynamic] }
    }

    /// `cargo VERB`, with the flags and the folder that let all of a release's builds share work.
    pub fn cargo(&self, verb: &str) -> Result<Command> {
        let mut cargo = workspace::cargo();
        cargo.args([verb, "--locked", "--target-dir"]).arg(build_folder());
        match &self.cross {
            Some(toolchain) => toolchain.configure(&mut cargo),
            None => _ = cargo.args(["--target", &self.triple]),
        }
        cargo.env("CARGO_ENCODED_RUSTFLAGS", PathRemap::of_this_machine()?.rustflags(&[]));
        Ok(cargo)
    }

    pub fn build(&self, linkage: Linkage) -> Result<Program> {
        let mut cargo = self.cargo("rustc")?;
        cargo.args(["--release", "--package=forebay", "--bin=forebay", artifacts::MESSAGES]);
        cargo.args(["--", "-Cstrip=symbols"]);
        if linkage == Linkage::Static {
            let [major, minor] = self.glibc_version()?;
            ensure!(
                [major, minor] >= MIN_STATIC_GLIBC,
                "glibc {major}.{minor} is too old for a static program\nbuild on a system with 2.34"
            );
            cargo.arg("-Ctarget-feature=+crt-static");
        }
        let mut artifacts = artifacts::of(&mut cargo)?;
        // The rest are macros and build scripts, and what they use.
        let for_target = build_folder().join(&self.triple);
        artifacts.retain(|it| it.filenames.iter().any(|file| file.starts_with(&for_target)));
        let file = artifacts.iter().find_map(|it| it.executable.clone());
        let file = file.context("cargo built no program")?;

        let bytes = fs::read(&file)?;
        let cannot_ship = || format!("cannot ship {}", file.display());
        PathRemap::of_this_machine()?.check(&bytes).with_context(cannot_ship)?;
        if linkage == Linkage::Static {
            ensure!(!needs_libraries(&bytes)?, "{} needs shared libraries", file.display());
        }
        Ok(Program { file, manifests: artifacts.into_iter().map(|it| it.manifest_path).collect() })
    }

    /// The major and the minor version of the glibc that the linker takes.
    pub fn glibc_version(&self) -> Result<[u32; 2]> {
        let mut source = tempfile::Builder::new().suffix(".c").tempfile()?;
        source.write_all(b"#include <features.h>\n__GLIBC__ __GLIBC_MINOR__\n")?;
        let mut compiler = Command::new(if self.is_native() { "cc" } else { ARM_GCC });
        let expanded = workspace::output(compiler.args(["-E", "-P"]).arg(source.path()))?;
        let expanded = String::from_utf8(expanded)?;
        let numbers: Vec<u32> = expanded.split_whitespace().flat_map(str::parse).collect();
        numbers.try_into().ok().context("a static program needs glibc, and this system has another")
    }
}

fn build_folder() -> PathBuf {
    workspace::target().join("dist-build")
}

fn needs_libraries(elf: &[u8]) -> Result<bool> {
    Ok(object::File::parse(elf)?.section_by_name(".interp").is_some())
}
