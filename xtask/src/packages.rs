//! `cargo xtask package`: the crates that are published, as a registry would hold them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::artifacts::{self, Artifact};
use crate::{process, workspace};

/// What every package and every archive holds.
pub const DOCUMENTS: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// More arguments for `cargo package`, such as --no-verify
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<String>,
}

#[derive(Deserialize)]
pub struct Package {
    pub name: String,
    version: String,
    manifest_path: PathBuf,
    /// The registries that may have it, if not all.
    publish: Option<Vec<String>>,
}

pub fn run(args: &Args) -> Result<()> {
    let arguments: Vec<_> = args.arguments.iter().map(String::as_str).collect();
    for package in make(&arguments)? {
        println!("{}", package.file().display());
    }
    Ok(())
}

/// Packages them in one run, in which each finds the others without a registry.
pub fn make(arguments: &[&str]) -> Result<Vec<Package>> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Package>,
    }
    let metadata = ["metadata", "--no-deps", "--format-version=1"];
    let Metadata { mut packages } = process::run(workspace::cargo().args(metadata))?.json()?;
    packages.retain(|package| package.publish.is_none());

    let mut cargo = workspace::cargo();
    cargo.args(["package", "--locked"]).args(arguments);
    cargo.args(packages.iter().flat_map(|it| ["--package", &it.name]));
    process::run_aloud(&mut cargo, process::DEADLINE)?;
    Ok(packages)
}

/// Checks the packages without building them. `cargo_test` has built the workspace, and beside each
/// library rustc has listed the files that it read.
pub fn check(mut cargo_test: Command) -> Result<()> {
    let finished = process::run(cargo_test.args(["--no-run", artifacts::MESSAGES]))?;
    let built = artifacts::in_messages(&finished.check()?.stdout)?;
    needs_no_profile()?;
    let folder = tempfile::tempdir()?;
    for package in make(&["--quiet", "--no-verify", "--allow-dirty", "--exclude-lockfile"])? {
        let name = &package.name;
        let unpacked = package.unpack(folder.path())?;
        for document in DOCUMENTS {
            let ours = fs::read(workspace::root().join(document))?;
            let is_there = fs::read(unpacked.join(document)).is_ok_and(|it| it == ours);
            ensure!(is_there, "the package {name} lacks {document}");
        }
        let sources = package.sources(&built)?;
        ensure!(!sources.is_empty(), "the tests have not built {name}");
        for source in sources {
            let inside = source.strip_prefix(package.folder().canonicalize()?);
            let is_there = inside.is_ok_and(|path| unpacked.join(path).is_file());
            ensure!(is_there, "the package {name} needs {}, and lacks it", source.display());
        }
    }
    Ok(())
}

/// A package drops the workspace's profiles, and its program must be as fast as the checkout's.
fn needs_no_profile() -> Result<()> {
    let manifest: toml::Table =
        fs::read_to_string(workspace::root().join("Cargo.toml"))?.parse()?;
    let release = manifest.get("profile").and_then(|it| it.get("release")?.as_table());
    for (key, value) in release.into_iter().flatten() {
        let crates = value.as_table().filter(|_| key == "package");
        let is_another_crate = |name: &String| name != "*" && !name.starts_with("forebay");
        ensure!(
            crates.is_some_and(|crates| crates.keys().all(is_another_crate)),
            "`{key}` of [profile.release] changes Forebay's own code, and a package drops it"
        );
    }
    Ok(())
}

impl Package {
    /// Unpacks it into `parent`, and returns its folder.
    pub fn unpack(&self, parent: &Path) -> Result<PathBuf> {
        workspace::run(Command::new("tar").arg("-xzf").arg(self.file()).arg("-C").arg(parent))?;
        Ok(parent.join(self.stem()))
    }

    fn stem(&self) -> String {
        format!("{}-{}", self.name, self.version)
    }

    fn file(&self) -> PathBuf {
        workspace::target().join(format!("package/{}.crate", self.stem()))
    }

    fn folder(&self) -> &Path {
        self.manifest_path.parent().expect("a manifest lies in a folder")
    }

    /// The files that its library is compiled from.
    fn sources(&self, built: &[Artifact]) -> Result<BTreeSet<PathBuf>> {
        let is_library = |it: &&Artifact| {
            it.manifest_path == self.manifest_path && it.target.kind == ["lib"] && !it.profile.test
        };
        let mut sources = BTreeSet::new();
        for file in built.iter().filter(is_library).filter_map(|it| it.filenames.last()) {
            let stem = file.file_stem().unwrap_or_default().to_string_lossy();
            let list = file.with_file_name(format!("{}.d", stem.trim_start_matches("lib")));
            let rules = fs::read_to_string(&list)
                .with_context(|| format!("cannot read {}", list.display()))?;
            // Each file has a rule of its own, with no prerequisites.
            let paths = rules.lines().filter_map(|line| line.strip_suffix(':'));
            for path in paths.filter(|it| !it.starts_with('#')) {
                sources.insert(workspace::root().join(path.replace("\\ ", " ")).canonicalize()?);
            }
        }
        Ok(sources)
    }
}
