//! The command's two streams: results on stdout, and everything else on stderr.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Error;

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// For `-q`, which leaves out notes, progress and reasoning.
pub(super) fn set_quiet(is_quiet: bool) {
    IS_QUIET.store(is_quiet, Relaxed);
}

pub(super) fn is_quiet() -> bool {
    IS_QUIET.load(Relaxed)
}

/// Writes to stdout at once.
pub(super) fn print(text: impl std::fmt::Display) -> Result<(), Error> {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}")
        .and_then(|()| stdout.flush())
        .map_err(Error::file("write to", "stdout"))
}

pub(super) fn print_json(value: &serde_json::Value) -> Result<(), Error> {
    print(format_args!("{value}\n"))
}

/// Writes a line to stderr, unless the command is quiet.
pub(super) fn note(line: impl std::fmt::Display) {
    if !is_quiet() {
        tell(line);
    }
}

/// Writes a line that was asked for, or that says what was lost, to stderr. Nobody could be told if
/// that failed.
pub(super) fn tell(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Writes an error to stderr, with its advice indented below it.
pub(super) fn note_error(error: impl std::fmt::Display) {
    let message = error.to_string();
    let lines: Vec<_> = message.lines().map(str::trim).collect();
    tell(format_args!("error: {}", lines.join("\n  ")));
}
