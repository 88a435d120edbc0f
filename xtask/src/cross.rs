//! Builds the host's programs for another system.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::toolchain::Library;
use crate::{install, workspace};

pub const ARM_LINUX: &str = "aarch64-unknown-linux-gnu";
pub const MACOS: &str = "aarch64-apple-darwin";

pub const ARM_GCC: &str = "aarch64-linux-gnu-gcc";
/// Runs a program for Arm Linux on another CPU.
pub const ARM_QEMU: &str = "qemu-aarch64";

/// What cargo needs for one target.
pub struct Toolchain {
    target: String,
    library: Library,
    c_code: CCode,
}

/// What becomes of the C and the assembly in `ring`.
enum CCode {
    /// This GCC compiles them, and links.
    Compiled(&'static str),
    /// This setting of cargo's stands in for the build script.
    LeftOut(String),
}

impl Toolchain {
    /// Installs Rust's `std` and a C compiler for a Linux target on AArch64.
    pub fn install(target: &str) -> Result<Self> {
        install::programs(&[
            (ARM_GCC, "gcc-aarch64-linux-gnu"),
            (ARM_GCC, "libc6-dev-arm64-cross"),
        ])?;
        let library = Library::provide(target)?;
        Ok(Self { target: target.to_owned(), library, c_code: CCode::Compiled(ARM_GCC) })
    }

    /// Installs `std` alone. That does for `cargo check` and clippy, and needs no SDK.
    pub fn install_for_checks(target: &str) -> Result<Self> {
        let lock: toml::Table =
            fs::read_to_string(workspace::root().join("Cargo.lock"))?.parse()?;
        let mut packages = lock["package"].as_array().into_iter().flatten();
        let ring = packages.find(|package| package["name"].as_str() == Some("ring"));
        let version = ring.and_then(|ring| ring["version"].as_str()).context("ring is gone")?;
        let links = format!("ring_core_{}_", version.replace('.', "_"));
        let c_code = CCode::LeftOut(format!("target.{target}.{links}.rustc-link-lib=[]"));
        Ok(Self { target: target.to_owned(), library: Library::provide(target)?, c_code })
    }

    /// `cargo` has its verb, and no `--` yet.
    pub fn configure(&self, cargo: &mut Command) {
        let target = &self.target;
        let setting = match &self.c_code {
            CCode::Compiled(gcc) => {
                cargo.env(format!("CC_{}", target.replace('-', "_")), gcc);
                &format!("target.{target}.linker='{gcc}'")
            }
            CCode::LeftOut(setting) => setting,
        };
        cargo.args(["--target", target, "--config", setting]);
        self.library.configure(cargo, "std");
    }
}
