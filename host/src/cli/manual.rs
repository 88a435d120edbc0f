//! For tests: finds the manual's command lines, and holds them to a program's flags. xtask includes
//! this file for its own.
//!
//! A line of a shell block must be complete. One in running text may only name a command or a flag.
//! A word in capitals is a placeholder.

use std::fs;
use std::path::{Path, PathBuf};

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// Programs that start another.
const LAUNCHERS: [&str; 2] = ["mpirun", "systemd-run"];
const OPERATORS: [&str; 7] = ["|", "||", "&&", "&", ";", ">", "<"];

pub(crate) fn pages(root: &Path) -> Vec<PathBuf> {
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let docs = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
    docs.chain([root.join("README.md")]).collect()
}

/// `programs` are the ways to start `command`.
pub(crate) fn assert_command_lines_parse(root: &Path, programs: &[&str], command: &clap::Command) {
    let check = |text: &str| errors(text, programs, command);
    let wrong = format!("```sh\n$ true | {0} --no-such-flag\n```\nOr `{0} no-verb`.", programs[0]);
    assert_eq!(check(&wrong).len(), 2, "the check finds nothing");

    let mut all = Vec::new();
    for page in pages(root) {
        let found = check(&fs::read_to_string(&page).unwrap());
        all.extend(found.iter().map(|error| format!("{}: {error}", page.display())));
    }
    assert!(all.is_empty(), "{}", all.join("\n"));
}

fn errors(page: &str, programs: &[&str], command: &clap::Command) -> Vec<String> {
    let mut command = command.clone().no_binary_name(true);
    let mut errors = Vec::new();
    for (index, part) in page.split("```").enumerate() {
        let is_block = index % 2 == 1;
        for line in if is_block { shell_lines(part) } else { code_spans(part) } {
            for arguments in programs.iter().flat_map(|program| calls(&line, program)) {
                let error = command.try_get_matches_from_mut(arguments).err();
                let error = error.filter(|error| !is_allowed(error, is_block));
                errors.extend(error.map(|error| format!("`{line}`\n{error}")));
            }
        }
    }
    errors
}

/// Every line of an `sh` block, and those of any other that follow a prompt.
fn shell_lines(block: &str) -> Vec<String> {
    let joined = block.replace("\\\n", " ");
    let is_shell = joined.lines().next() == Some("sh");
    let lines = joined.lines().filter_map(|it| it.strip_prefix("$ ").or(is_shell.then_some(it)));
    lines.map(String::from).collect()
}

/// Without the brackets around what is optional.
fn code_spans(text: &str) -> Vec<String> {
    text.split('`').skip(1).step_by(2).map(|span| span.replace(['[', ']'], "")).collect()
}

/// The arguments of each call of `program` in a line of shell.
fn calls(line: &str, program: &str) -> Vec<Vec<String>> {
    let words = shell_words::split(line).unwrap_or_default();
    let program: Vec<_> = program.split(' ').collect();
    let arguments = |call: &[String]| {
        let start = call.windows(program.len()).position(|words| words == program)?;
        let is_launched = LAUNCHERS.contains(&call[0].as_str());
        let is_first = call[..start].iter().all(|word| word.contains('='));
        (is_launched || is_first).then(|| call[start + program.len()..].to_vec())
    };
    words.split(|word| OPERATORS.contains(&word.as_str())).filter_map(arguments).collect()
}

fn is_allowed(error: &clap::Error, is_block: bool) -> bool {
    let kinds = [ContextKind::InvalidValue, ContextKind::InvalidSubcommand];
    let refused = kinds.into_iter().find_map(|kind| match error.get(kind) {
        Some(ContextValue::String(word)) => Some(word.as_str()),
        _ => None,
    });
    let is_placeholder = |word: &str| word.chars().all(|it| it.is_ascii_uppercase() || it == '.');
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => true,
        ErrorKind::MissingRequiredArgument
        | ErrorKind::MissingSubcommand
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => !is_block,
        _ if refused == Some("") => !is_block,
        _ => refused.is_some_and(is_placeholder),
    }
}
