//! Stdin, which one flag at most may read, and a note for piped input that none does.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

use super::console::note;
use crate::Error;

/// A flag that names a file to read, with its value.
pub(super) type FileFlag<'a> = (&'static str, Option<&'a Path>);

fn is_stdin(path: &Path) -> bool {
    ["-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].iter().any(|name| path == *name)
}

/// The one of `flags` that reads stdin.
pub(super) fn reader<'a>(
    flags: impl IntoIterator<Item = FileFlag<'a>>,
) -> Result<Option<&'static str>, Error> {
    let mut readers = flags.into_iter().filter(|(_, path)| path.is_some_and(is_stdin));
    match [readers.next(), readers.next()] {
        [Some((first, _)), Some((second, _))] => Err(Error::usage(format!(
            "{first} and {second} cannot both read stdin\ngive one of them a file"
        ))),
        [first, _] => Ok(first.map(|(flag, _)| flag)),
    }
}

/// Says so if input waits that nothing will read. It never waits for any, since a script's stdin may
/// stay open for ever.
pub(super) fn note_if_unread(advice: &str) {
    let stdin = io::stdin();
    if !stdin.is_terminal() && forebay_os::pending_bytes(stdin.as_fd()) > 0 {
        note(format_args!("note: the input on stdin was not read; {advice}"));
    }
}
