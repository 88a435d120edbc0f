//! Shows on stderr how far a long wait has come: in place on a terminal, else a line now and then.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use forebay_shared::size::Size;

use super::console::is_quiet;
use crate::Download;

pub(super) struct Progress {
    is_terminal: bool,
    task: String,
    /// When the task was first seen, and how much of it was done by then.
    began: Instant,
    done_before: u64,
    shown: Instant,
    has_line: bool,
}

impl Progress {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            is_terminal: io::stderr().is_terminal(),
            task: String::new(),
            began: now,
            done_before: 0,
            shown: now,
            has_line: false,
        }
    }

    pub fn download(&mut self, file: Download<'_>) {
        self.file("downloading", file);
    }

    pub fn check(&mut self, file: Download<'_>) {
        self.file("checking", file);
    }

    fn file(&mut self, verb: &str, Download { file, done_bytes, total_bytes, .. }: Download<'_>) {
        let amount = format_args!("{} of {}", Size(done_bytes), Size(total_bytes));
        self.show(&format!("{verb} {file}"), done_bytes, total_bytes, amount);
    }

    pub fn prefill(&mut self, done: usize, total: usize) {
        self.show("prefill", done as u64, total as u64, format_args!("{done} of {total} tokens"));
    }

    pub fn batch(&mut self, done: usize, total: usize) {
        self.show(
            "answering",
            done as u64,
            total as u64,
            format_args!("{done} of {total} prompts"),
        );
    }

    fn show(&mut self, task: &str, done: u64, total: u64, amount: std::fmt::Arguments<'_>) {
        if self.task != task {
            self.task = task.to_owned();
            self.began = Instant::now();
            self.done_before = done;
        }
        let Self { began, done_before, .. } = *self;
        let pause = Duration::from_millis(if self.is_terminal { 100 } else { 2000 });
        if done <= done_before || done >= total || self.shown.elapsed() < pause || is_quiet() {
            return;
        }
        let left =
            began.elapsed().as_secs_f64() * (total - done) as f64 / (done - done_before) as f64;
        let left =
            if left < 120.0 { format!("{left:.0} s") } else { format!("{:.0} min", left / 60.0) };
        let (start, end) = if self.is_terminal { ("\r", "\x1b[K") } else { ("", "\n") };
        let _ = write!(io::stderr(), "{start}{task}: {amount}, {left} left{end}");
        self.shown = Instant::now();
        self.has_line = self.is_terminal;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.has_line {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
