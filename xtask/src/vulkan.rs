//! Installs Vulkan's tools from conda-forge: lavapipe, a device in software, and the shader compiler.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::{process, workspace};

/// Lavapipe, with a loader and the validation layer. A distribution's Mesa may be too old for
/// cooperative matrices.
pub struct Lavapipe {
    prefix: PathBuf,
}

impl Lavapipe {
    pub fn install() -> Result<Self> {
        let packages =
            ["mesa-lavapipe=26.2", "libvulkan-loader=1.4", "vulkan-validation-layers=1.4"];
        let prefix = install("lavapipe", &packages)?;
        isolate_loader(&prefix)?;
        Ok(Self { prefix })
    }

    /// Makes it the only Vulkan device of a command and its children. Any message of the validation
    /// layer aborts them.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .env("LD_LIBRARY_PATH", self.prefix.join("loader"))
            .env("VK_DRIVER_FILES", self.prefix.join("share/vulkan/icd.d"))
            .env("VK_LAYER_PATH", self.prefix.join("loader"))
            .env("MESA_SHADER_CACHE_DIR", self.prefix.join("cache"))
            .env("FOREBAY_VULKAN_VALIDATE", "1")
    }
}

pub fn glslc() -> Result<PathBuf> {
    Ok(install("shaderc", &["shaderc=2026"])?.join("bin/glslc"))
}

/// The folder under `target` with these packages.
fn install(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = workspace::target().join(name);
    // Written last, so that an installation that was cut short is done again.
    let receipt = prefix.join("packages");
    let list = packages.join(", ");
    if fs::read_to_string(&receipt).is_ok_and(|installed| installed == list) {
        return Ok(prefix);
    }
    eprintln!("installing {list} with micromamba");
    let _ = fs::remove_dir_all(&prefix);
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--channel", "conda-forge", "--prefix"]).arg(&prefix);
    process::run_aloud(micromamba.args(packages).stdout(Stdio::null()), process::DEADLINE)
        .with_context(|| format!("cannot install {list}: that takes micromamba, on Linux"))?;
    workspace::write(&receipt, list.as_bytes())?;
    Ok(prefix)
}

/// Makes a folder with the loader alone, and a manifest that names the layer by its path. All of `lib`
/// on the search path would replace the system's libraries for cargo and its linker.
fn isolate_loader(prefix: &Path) -> Result<()> {
    const LOADER: &str = "libvulkan.so.1";
    const LAYER: &str = "libVkLayer_khronos_validation.so";
    const MANIFEST: &str = "VkLayer_khronos_validation.json";
    let folder = prefix.join("loader");
    let manifest = fs::read(prefix.join("share/vulkan/explicit_layer.d").join(MANIFEST))?;
    let mut manifest: serde_json::Value = serde_json::from_slice(&manifest)?;
    manifest["layer"]["library_path"] = prefix.join("lib").join(LAYER).to_string_lossy().into();
    workspace::write(&folder.join(MANIFEST), &serde_json::to_vec(&manifest)?)?;
    workspace::write(&folder.join(LOADER), &fs::read(prefix.join("lib").join(LOADER))?)
}
