//! Holds the host's imports to one direction: a stage may name only those above it in `lib.rs`.
//!
//! It reads the source as rustfmt leaves it. Comments and tests may name any stage.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::workspace;

pub fn check() -> Result<()> {
    let root = workspace::root().join("host/src");
    let read = |path: &Path| {
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let library = read(&root.join("lib.rs"))?;
    let stages = Stages::of(&library);
    ensure!(!stages.order.is_empty(), "host/src/lib.rs lists no stages");
    let mut faults = Vec::new();
    for path in sources(&root)? {
        let file = path.strip_prefix(&root)?.to_string_lossy();
        for later in stages.later_ones(&file, &read(&path)?) {
            faults.push(format!("host/src/{file} imports `{later}`, which is a later stage"));
        }
    }
    ensure!(faults.is_empty(), "{}\nmove what both need to the earlier one", faults.join("\n"));
    Ok(())
}

struct Stages<'a> {
    order: Vec<&'a str>,
    /// Each name that the root exports, with its stage.
    exports: Vec<(&'a str, &'a str)>,
}

impl<'a> Stages<'a> {
    fn of(library: &'a str) -> Self {
        let module =
            |line: &'a str| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';');
        let exports = library.split("\npub use ").skip(1).filter_map(|it| it.split_once("::"));
        let exports = exports
            .flat_map(|(stage, rest)| heads(rest).into_iter().map(move |name| (name, stage)));
        Self { order: library.lines().filter_map(module).collect(), exports: exports.collect() }
    }

    /// The stages that `file` names, and that come after its own.
    fn later_ones(&self, file: &str, source: &str) -> Vec<&'a str> {
        let module = file.trim_end_matches(".rs").trim_end_matches("/mod");
        let module: Vec<_> = module.split('/').collect();
        let own = self.order.iter().position(|&stage| stage == module[0]);
        let Some(own) = own.filter(|_| !module.contains(&"tests")) else { return Vec::new() };

        let lines = source.lines().take_while(|&line| line != "mod tests {");
        let code: Vec<_> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
        let code = code.join("\n").replace(&"super::".repeat(module.len()), "crate::");
        let named: Vec<_> =
            code.split("crate::").skip(1).flat_map(heads).map(|name| self.stage_of(name)).collect();
        self.order[own + 1..].iter().copied().filter(|stage| named.contains(stage)).collect()
    }

    fn stage_of<'n>(&'n self, name: &'n str) -> &'n str {
        self.exports.iter().find(|(export, _)| *export == name).map_or(name, |(_, stage)| stage)
    }
}

/// The first name of the path at the start of `text`, or of each path in a `{...}` there.
fn heads(text: &str) -> Vec<&str> {
    let (mut starts, mut depth) = (Vec::new(), 0);
    for (at, letter) in text.char_indices() {
        match (letter, depth) {
            (',', 1) => starts.push(at + 1),
            ('{', 0) => {
                starts.push(at + 1);
                depth = 1;
            }
            (_, 0) => {
                starts.push(at);
                break;
            }
            ('}', 1) => break,
            ('{', _) => depth += 1,
            ('}', _) => depth -= 1,
            _ => {}
        }
    }
    let is_outside = |letter: char| !letter.is_alphanumeric() && letter != '_';
    starts.into_iter().filter_map(|at| text[at..].trim_start().split(is_outside).next()).collect()
}

fn sources(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(sources(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIBRARY: &str = "mod low;\nmod middle;\npub mod high;\n\npub use high::{Peak, Top};\n";

    #[test]
    fn the_hosts_stages_import_only_earlier_ones() {
        check().unwrap();
    }

    #[test]
    fn a_later_stage_is_found_however_it_is_named() {
        for (file, source) in [
            ("middle.rs", "use crate::high::Thing;"),
            ("middle.rs", "fn top() -> crate::Top {}"),
            ("middle.rs", "use crate::{\n    low::{A, B},\n    Peak,\n};"),
            ("middle/mod.rs", "use super::high;"),
            ("middle/part.rs", "use super::super::high;"),
        ] {
            assert_eq!(Stages::of(LIBRARY).later_ones(file, source), ["high"], "{source}");
        }
    }

    #[test]
    fn earlier_stages_comments_and_tests_are_let_be() {
        for (file, source) in [
            ("middle.rs", "use crate::{low::{A, high}, middle};"),
            ("middle.rs", "/// See [`crate::Top`]."),
            ("middle.rs", "#[cfg(test)]\nmod tests {\n    use crate::Top;\n}"),
            ("middle/tests.rs", "use crate::Top;"),
            ("middle/part.rs", "use super::high;"),
        ] {
            assert_eq!(Stages::of(LIBRARY).later_ones(file, source), [""; 0], "{source}");
        }
    }
}
