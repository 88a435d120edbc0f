//! `cargo xtask dist`: the archives of a release, and their checksums.

mod archive;
mod check;
mod licenses;
mod program;
mod user;

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use sha2::{Digest, Sha256};

use self::archive::Archive;
use self::program::{Linkage, Target};
use crate::{packages, workspace};

const CHECKSUMS: &str = "SHA256SUMS";

/// Each shell, and the name under which it looks for a completion script.
const COMPLETIONS: [(&str, &str); 3] =
    [("bash", "forebay.bash"), ("fish", "forebay.fish"), ("zsh", "_forebay")];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Build only for this machine, even if the cross tools are there
    #[arg(long)]
    native: bool,
    /// Then try what users get, or only these parts of it. It downloads a model of 269 MB
    #[arg(long, value_name = "PART", num_args = 0.., value_delimiter = ',')]
    check: Option<Vec<check::Part>>,
}

/// One archive of the release.
struct Build<'a> {
    target: &'a Target,
    linkage: Linkage,
}

pub fn run(args: &Args) -> Result<()> {
    let native = Target::native()?;
    let cross = if args.native { None } else { Target::cross(&native)? };
    let mut builds = Vec::new();
    for target in [&native].into_iter().chain(&cross) {
        builds.extend(target.linkages().iter().map(|&linkage| Build { target, linkage }));
    }
    write_archives(&builds)?;
    args.check.as_ref().map_or(Ok(()), |parts| check::run(parts, &native, &builds))
}

/// The first of `builds` runs on this machine, and writes the completions of all.
fn write_archives(builds: &[Build]) -> Result<()> {
    let mut common = Archive::default();
    for document in packages::DOCUMENTS {
        common.add(document, fs::read(workspace::root().join(document))?);
    }
    for page in fs::read_dir(workspace::root().join("docs"))? {
        let page = page?;
        if page.file_type()?.is_file() {
            common.add(&format!("docs/{}", page.file_name().display()), fs::read(page.path())?);
        }
    }

    let mut files = Vec::new();
    for build in builds {
        let program = build.target.build(build.linkage)?;
        if files.is_empty() {
            add_completions(&mut common, &program.file)?;
        }
        let mut archive = common.clone();
        archive.add_program("forebay", fs::read(&program.file)?);
        licenses::add(&mut archive, build, &program.manifests)?;
        files.push((build.file_name(), archive.to_tar_gz(&build.name())?));
    }

    // No archive of an earlier run may lie beside checksums that leave it out.
    if folder().is_dir() {
        fs::remove_dir_all(folder())?;
    }
    let mut checksums = String::new();
    for (name, bytes) in files {
        workspace::write(&folder().join(&name), &bytes)?;
        writeln!(checksums, "{:x}  {name}", Sha256::digest(&bytes))?;
        println!("{}", folder().join(name).display());
    }
    workspace::write(&folder().join(CHECKSUMS), checksums.as_bytes())
}

fn add_completions(archive: &mut Archive, program: &Path) -> Result<()> {
    for (shell, name) in COMPLETIONS {
        let script = workspace::output(Command::new(program).args(["completions", shell]))?;
        archive.add(&format!("completions/{name}"), script);
    }
    Ok(())
}

fn folder() -> PathBuf {
    workspace::target().join("dist")
}

impl Build<'_> {
    /// The name of the one folder in the archive.
    fn name(&self) -> String {
        let loads_vulkan = self.target.is_linux() && self.linkage == Linkage::Dynamic;
        let product = if loads_vulkan { "forebay-vulkan" } else { "forebay" };
        format!("{product}-{}-{}", env!("CARGO_PKG_VERSION"), self.target.triple)
    }

    fn file_name(&self) -> String {
        format!("{}.tar.gz", self.name())
    }
}
