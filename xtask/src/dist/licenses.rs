//! The licences of all that is linked into a program: crates, Rust's library, and a static glibc.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Build;
use super::archive::Archive;
use super::program::Linkage;
use crate::toolchain::sysroot;
use crate::workspace;

/// How the names of licence files begin, in upper case.
const LICENSE_NAMES: [&str; 6] =
    ["LICENSE", "LICENCE", "UNLICENSE", "COPYING", "COPYRIGHT", "NOTICE"];

/// Where Debian, Fedora and Arch keep the text of glibc's licence.
const LGPL_TEXTS: [&str; 3] = [
    "/usr/share/common-licenses/LGPL-2.1",
    "/usr/share/licenses/glibc/COPYING.LIB",
    "/usr/share/licenses/spdx/LGPL-2.1-or-later.txt",
];

/// Where Debian and Fedora keep the notices of glibc's parts that have other licences.
const GLIBC_NOTICES: [&str; 2] =
    ["/usr/share/doc/libc6/copyright", "/usr/share/licenses/glibc/LICENSES"];

#[derive(Deserialize)]
struct Manifest {
    package: Crate,
}

#[derive(Deserialize)]
struct Crate {
    name: String,
    version: String,
    license: Option<String>,
    #[serde(default)]
    authors: Vec<String>,
}

pub fn add(archive: &mut Archive, build: &Build, manifests: &BTreeSet<PathBuf>) -> Result<()> {
    let is_ours = |manifest: &Path| {
        manifest.starts_with(workspace::root()) && !manifest.with_extension("toml.orig").exists()
    };
    let others: Vec<_> = manifests.iter().map(PathBuf::as_path).filter(|it| !is_ours(it)).collect();
    archive.add("licenses/crates.txt", of_crates(&others)?.into());

    let notice = sysroot()?.join("share/doc/rust/COPYRIGHT-library.html");
    let cannot_read = || format!("cannot read {}\nuse a Rust from rustup", notice.display());
    archive.add("licenses/rust-std.html", fs::read(&notice).with_context(cannot_read)?);

    if build.linkage == Linkage::Static {
        archive.add("licenses/glibc.txt", of_glibc(build.target.glibc_version()?)?.into());
    }
    Ok(())
}

/// A list of the crates, then each text once with the crates that have it.
fn of_crates(manifests: &[&Path]) -> Result<String> {
    let mut list = BTreeSet::new();
    let mut users: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for manifest in manifests {
        let Crate { name, version, license, authors } =
            toml::from_str::<Manifest>(&fs::read_to_string(manifest)?)?.package;
        let license = license.unwrap_or_else(|| "see its text below".to_owned());
        let files = license_files(manifest.parent().unwrap_or(manifest))?;
        let mut line = format!("{name} {version}: {license}");
        if files.is_empty() {
            // The archive has these two texts as our own.
            let is_known = |choice| ["MIT", "Apache-2.0"].contains(&choice);
            let has_text = !license.contains(" AND ") && license.split([' ', '/']).any(is_known);
            ensure!(has_text, "{name} {version} has no licence file, and its licence is {license}");
            let authors = Some(authors.join(", ")).filter(|it| !it.is_empty());
            write!(line, "; copyright {}", authors.as_deref().unwrap_or("its authors"))?;
        }
        list.insert(line);
        for file in files {
            let text = String::from_utf8_lossy(&fs::read(file)?).trim().replace("\r\n", "\n");
            users.entry(text).or_default().insert(format!("{name} {version}"));
        }
    }

    let mut notice = "The program holds code of these crates.\n\n".to_owned();
    list.iter().try_for_each(|line| writeln!(notice, "{line}"))?;
    let mut sections: Vec<_> = users.into_iter().map(|(text, crates)| (crates, text)).collect();
    sections.sort();
    for (crates, text) in sections {
        let crates = Vec::from_iter(crates).join(", ");
        write!(notice, "\n{:=<100}\n{crates}\n{:=<100}\n\n{text}\n", "", "")?;
    }
    Ok(notice)
}

/// At any depth, because a crate may hold code that has another licence.
fn license_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if entry.file_type()?.is_dir() {
            files.extend(license_files(&entry.path())?);
        } else if LICENSE_NAMES.iter().any(|it| name.starts_with(it)) && !name.ends_with(".RS") {
            files.push(entry.path());
        }
    }
    Ok(files)
}

fn of_glibc([major, minor]: [u32; 2]) -> Result<String> {
    let first = |paths: &[&str]| paths.iter().find_map(|path| fs::read_to_string(path).ok());
    let license = first(&LGPL_TEXTS)
        .with_context(|| format!("glibc's licence is in none of {}", LGPL_TEXTS.join(", ")))?;
    let notices = first(&GLIBC_NOTICES).unwrap_or_default();
    Ok(format!(
        "The program is linked statically with the GNU C Library {major}.{minor}, which is under the \
         licence below.\nIts source is at https://sourceware.org/glibc/. To link the program with \
         another glibc, run\n`cargo xtask dist` in Forebay's source on a system that has it.\n\n\
         {license}\n{notices}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crate_in(parent: &Path, name: &str, license: &str, files: &[(&str, &str)]) -> PathBuf {
        let text = format!("[package]\nname = '{name}'\nversion = '1.0.0'\nlicense = '{license}'");
        for (path, text) in files.iter().chain(&[("Cargo.toml", &*text)]) {
            workspace::write(&parent.join(name).join(path), text.as_bytes()).unwrap();
        }
        parent.join(name).join("Cargo.toml")
    }

    #[test]
    fn every_text_is_given_once_with_its_crates() {
        let parent = tempfile::tempdir().unwrap();
        let nested = [("LICENSE", "shared terms"), ("src/tables/Notice.txt", "inner terms")];
        let first = crate_in(parent.path(), "first", "MIT", &nested);
        let second = crate_in(parent.path(), "second", "ISC", &[("COPYING", "shared terms\r\n")]);
        let notice = of_crates(&[&second, &first]).unwrap();
        assert!(notice.contains("first 1.0.0: MIT\nsecond 1.0.0: ISC\n"), "{notice}");
        assert!(notice.contains("\nfirst 1.0.0, second 1.0.0\n"), "{notice}");
        assert_eq!(notice.matches("shared terms").count(), 1);
        assert_eq!(notice.matches("inner terms").count(), 1);
    }

    #[test]
    fn a_crate_without_a_text_must_offer_one_of_our_licences() {
        let parent = tempfile::tempdir().unwrap();
        for (license, is_accepted) in
            [("Zlib OR MIT", true), ("Zlib AND MIT", false), ("ISC", false)]
        {
            let manifest = crate_in(parent.path(), "bare", license, &[]);
            assert_eq!(of_crates(&[&manifest]).is_ok(), is_accepted, "{license}");
        }
    }
}
