//! Keeps this machine's folders out of what it builds, so that every machine builds the same bytes.
//!
//! Panic messages and debug information then name a file from the checkout's root, as in
//! `firmware/src/lib.rs`, or from its crate's folder, as in `heapless-0.9.4/src/lib.rs`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::toolchain::{cargo_home, rustc_detail, sysroot};
use crate::workspace;

/// Each folder, and what stands for it. Where several match, rustc takes the last.
pub struct PathRemap(Vec<(PathBuf, String)>);

impl PathRemap {
    pub fn of_this_machine() -> Result<Self> {
        let cargo_home = cargo_home()?;
        let mut folders = vec![
            (workspace::root().to_owned(), String::new()),
            (workspace::target(), "target".to_owned()),
            (cargo_home.join("git/checkouts"), String::new()),
        ];
        // A registry's folder is named after its address, which a mirror changes.
        let registries = fs::read_dir(cargo_home.join("registry/src")).into_iter().flatten();
        let mut registries: Vec<_> = registries.flatten().map(|it| it.path()).collect();
        registries.sort();
        folders.extend(registries.into_iter().map(|folder| (folder, String::new())));
        // With `rust-src` installed, rustc puts its folder in place of the library's neutral one.
        let sources = sysroot()?.join("lib/rustlib/src/rust");
        folders.push((sources, format!("/rustc/{}", rustc_detail("commit-hash")?)));

        // Cargo passes a file's path as it is, and rustc reads its own folder with links resolved.
        let mut remaps = Vec::new();
        for (folder, name) in folders {
            let resolved = folder.canonicalize().ok().filter(|resolved| *resolved != folder);
            remaps.extend(resolved.map(|resolved| (resolved, name.clone())));
            remaps.push((folder, name));
        }
        Ok(Self(remaps))
    }

    /// Also for the folder of a port outside the checkout.
    pub fn with_package(mut self, folder: &Path) -> Self {
        if !folder.starts_with(workspace::root()) {
            self.0.insert(0, (folder.to_owned(), String::new()));
        }
        self
    }

    /// The value of `CARGO_ENCODED_RUSTFLAGS` that has `others` too. That variable also keeps out
    /// the flags that the user has set.
    pub fn rustflags(&self, others: &[String]) -> String {
        let remaps = self.0.iter();
        let remaps =
            remaps.map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
        remaps.chain(others.iter().cloned()).collect::<Vec<_>>().join("\x1f")
    }

    /// Fails if `program` names a file in one of the folders.
    pub fn check(&self, program: &[u8]) -> Result<()> {
        let text = String::from_utf8_lossy(program);
        for (folder, _) in self.0.iter().filter(|(it, _)| text.contains(&*it.to_string_lossy())) {
            // With the name of an entry, because a folder such as `/work` is part of other paths.
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let path = format!("{}/", entry.path().display());
                ensure!(!text.contains(&path), "it holds the path {path}");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn a_path_of_the_checkout_or_of_a_dependency_is_found() {
        let remap = PathRemap::of_this_machine().unwrap();
        let holding = |path: &Path| [b"\xff\0", path.as_os_str().as_encoded_bytes()].concat();
        let ours = Path::new("firmware/src/lib.rs");
        assert!(remap.check(&holding(ours)).is_ok());
        assert!(remap.check(&holding(&workspace::root().join(ours))).is_err());

        let registry = tempfile::tempdir().unwrap();
        fs::create_dir(registry.path().join("crc-3.4.0")).unwrap();
        let remap = PathRemap(vec![(registry.path().to_owned(), String::new())]);
        assert!(remap.check(&holding(&registry.path().join("crc-3.4.0/src/lib.rs"))).is_err());
    }
}
