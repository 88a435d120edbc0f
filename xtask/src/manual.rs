//! Tests of the manual: its links hold, also those from the code, and its `cargo xtask` lines parse.

#[path = "../../host/src/cli/manual.rs"]
mod command_lines;

use std::fs;
use std::path::{Path, PathBuf};

use clap::CommandFactory;

use crate::{Verb, workspace};

const SOURCE_FOLDERS: [&str; 7] =
    ["examples", "firmware", "fuzz", "host", "scripts", "shared", "xtask"];
const SOURCE_EXTENSIONS: [&str; 4] = ["py", "rs", "sh", "toml"];

#[test]
fn every_xtask_line_in_the_manual_parses() {
    let command = Verb::command();
    command_lines::assert_command_lines_parse(workspace::root(), &["cargo xtask"], &command);
}

#[test]
fn every_link_in_the_manual_holds() {
    let mut broken = Vec::new();
    for page in command_lines::pages(workspace::root()) {
        let text = prose(&page);
        let outside_code: String = text.split('`').step_by(2).collect();
        let links = outside_code.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        let bad = links.filter(|link| !link.contains("://") && !holds(&page, link));
        broken.extend(bad.map(|link| format!("{}: {link}", page.display())));
    }
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[test]
fn every_page_that_the_code_names_exists() {
    let readme = workspace::root().join("README.md");
    let is_in_link = |it: char| it.is_ascii_alphanumeric() || "/.-_#".contains(it);
    let mut named = 0;
    for file in SOURCE_FOLDERS.iter().flat_map(|it| sources(&workspace::root().join(it))) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        // Unit tests make up names.
        let lines = text.lines().take_while(|&line| line != "mod tests {");
        for line in lines.filter(|line| line.contains(".md")) {
            let words = line.split(|it| !is_in_link(it)).map(|word| word.trim_end_matches('.'));
            for link in words.filter(|word| word.starts_with("docs/") && word.contains(".md")) {
                assert!(holds(&readme, link), "{}: {link}", file.display());
                named += 1;
            }
        }
    }
    assert!(named > 0);
}

#[test]
fn a_link_needs_its_file_and_its_heading() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("a.md");
    fs::write(&page, "# 4. The `--kv_type` flag (F16)\n```sh\n# comment\n```\n").unwrap();
    let links = ["a.md", "#4-the---kv_type-flag-f16", "b.md", "a.md#flag", "#comment"];
    assert_eq!(links.map(|link| holds(&page, link)), [true, true, false, false, false]);
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

fn holds(page: &Path, link: &str) -> bool {
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    let has_heading = || prose(&target).lines().filter_map(anchor).any(|it| it == heading);
    target.exists() && (heading.is_empty() || has_heading())
}

/// GitHub's anchor for a line that is a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    let kept = title.chars().filter(|&it| it.is_alphanumeric() || " -_".contains(it));
    Some(kept.collect::<String>().replace(' ', "-"))
}

fn sources(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() && !path.ends_with("target") {
        return fs::read_dir(path).unwrap().flat_map(|it| sources(&it.unwrap().path())).collect();
    }
    let is_source = SOURCE_EXTENSIONS.iter().any(|it| path.extension() == Some(it.as_ref()));
    Vec::from_iter(is_source.then(|| path.to_owned()))
}
