//! The server's stderr. A thread of its own writes it, so that a full pipe or a paused terminal
//! stalls no request. Lines that find the backlog full are dropped, and counted.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use crate::Error;

const MAX_BACKLOG_BYTES: usize = 32 << 10;
const STACK_BYTES: usize = 64 << 10;
/// How long the last lines may take when the server stops.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static BACKLOG: Mutex<Backlog> =
    Mutex::new(Backlog { text: String::new(), dropped_lines: 0, is_writing: false });
static CHANGED: Condvar = Condvar::new();

struct Backlog {
    text: String,
    dropped_lines: usize,
    is_writing: bool,
}

fn backlog() -> MutexGuard<'static, Backlog> {
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn start() -> Result<(), Error> {
    let builder = thread::Builder::new().name("log".into()).stack_size(STACK_BYTES);
    builder.spawn(write_lines).map(drop).map_err(Error::file("start", "the server's log"))
}

/// Never waits for stderr.
pub(super) fn note(line: fmt::Arguments<'_>) {
    let mut backlog = backlog();
    match backlog.text.len() < MAX_BACKLOG_BYTES {
        true => _ = writeln!(backlog.text, "{line}"),
        false => backlog.dropped_lines += 1,
    }
    CHANGED.notify_all();
}

pub(super) fn flush() {
    let is_busy = |backlog: &mut Backlog| backlog.is_writing || !backlog.text.is_empty();
    drop(CHANGED.wait_timeout_while(backlog(), FLUSH_TIMEOUT, is_busy));
}

fn write_lines() {
    loop {
        let waited = CHANGED.wait_while(backlog(), |backlog| backlog.text.is_empty());
        let mut waiting = waited.unwrap_or_else(PoisonError::into_inner);
        let mut text = mem::take(&mut waiting.text);
        if let count @ 1.. = mem::take(&mut waiting.dropped_lines) {
            _ = writeln!(text, "warning: {count} lines were dropped, since stderr took none");
        }
        waiting.is_writing = true;
        drop(waiting);
        let _ = io::stderr().write_all(text.as_bytes());
        backlog().is_writing = false;
        CHANGED.notify_all();
    }
}
