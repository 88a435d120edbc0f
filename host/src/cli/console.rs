//! The command's two streams: results on stdout, and everything else on stderr.

use std::io::{self, Write};

use crate::Error;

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

/// Writes a line to stderr. Nobody could be told if that failed.
pub(super) fn note(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Writes an error to stderr, with its advice indented below it.
pub(super) fn note_error(error: impl std::fmt::Display) {
    let message = error.to_string();
    let lines: Vec<_> = message.lines().map(str::trim).collect();
    note(format_args!("error: {}", lines.join("\n  ")));
}
