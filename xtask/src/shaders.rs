//! `cargo xtask shaders`: compiles the Vulkan engine's GLSL. The SPIR-V is committed, so that
//! `cargo build` needs no SDK, with a checksum that shows when it is stale.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use crc::{CRC_64_XZ, Crc};

use crate::{vulkan, workspace};

const FOLDER: &str = "host/vulkan/shaders";
const CHECKSUM: &str = "checksum";

pub fn run() -> Result<()> {
    let glslc = vulkan::glslc()?;
    let folder = workspace::root().join(FOLDER);
    for source in files(&folder, &["comp"])? {
        let mut command = Command::new(&glslc);
        // Not optimised: that would inline every call, and the driver optimises after specializing.
        command.args(["--target-env=vulkan1.3", "-Werror"]).arg(&source);
        workspace::run(command.arg("-o").arg(source.with_extension("spv")))?;
    }
    workspace::write(&folder.join(CHECKSUM), checksum(&folder)?.as_bytes())
}

/// Of the sources and the SPIR-V together.
fn checksum(folder: &Path) -> Result<String> {
    let crc = Crc::<u64>::new(&CRC_64_XZ);
    let mut digest = crc.digest();
    for file in files(folder, &["comp", "glsl", "spv"])? {
        digest.update(&fs::read(file)?);
    }
    Ok(format!("{:016x}\n", digest.finalize()))
}

fn files(folder: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let mut files =
        fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension().is_some_and(|it| extensions.iter().any(|&ours| it == ours))
    });
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_spirv_is_that_of_the_sources() {
        let folder = workspace::root().join(FOLDER);
        let recorded = fs::read_to_string(folder.join(CHECKSUM)).unwrap();
        assert_eq!(checksum(&folder).unwrap(), recorded, "run `cargo xtask shaders`");
    }
}
