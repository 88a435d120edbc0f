//! The user's messages: edited on a terminal, or else a line each from stdin.

use std::io::{self, BufRead, IsTerminal, Read};

use forebay_os::signals::Interrupts;
use rustyline::error::ReadlineError;
use rustyline::history::MemHistory;
use rustyline::{Behavior, Config, Editor};

use crate::Error;
use crate::cli::console::note;
use crate::cli::text_file::TextFile;

const HISTORY_LINES: usize = 100;
/// A longer line is not kept for the up arrow.
const HISTORY_LINE_BYTES: usize = 2 << 10;
pub(super) const HISTORY_BYTES: usize = HISTORY_LINES * HISTORY_LINE_BYTES;

enum Source {
    /// On a terminal Ctrl-C never ends the program, whenever it comes.
    Terminal {
        editor: Box<Editor<(), MemHistory>>,
        _interrupts: Interrupts,
    },
    Pipe(TextFile),
}

pub(super) struct Keyboard {
    source: Source,
    max_bytes: usize,
}

pub(super) enum Input {
    Message(String),
    /// A message that was skipped.
    TooLong,
}

/// A line without its end. Of one that is too long, this is the start.
struct Line {
    text: String,
    is_continued: bool,
}

fn unreadable(error: ReadlineError) -> Error {
    Error::file("read", "stdin")(io::Error::other(error))
}

fn remember(editor: &mut Editor<(), MemHistory>, line: &str) -> Result<(), ReadlineError> {
    if line.len() <= HISTORY_LINE_BYTES { editor.add_history_entry(line).map(drop) } else { Ok(()) }
}

impl Keyboard {
    /// A message may have `max_bytes`.
    pub fn new<'a>(
        mut history: impl Iterator<Item = &'a str>,
        greeting: &str,
        max_bytes: usize,
    ) -> Result<Self, Error> {
        if !io::stdin().is_terminal() {
            return Ok(Self { source: Source::Pipe(TextFile::new(io::stdin())), max_bytes });
        }
        // The prompt goes to the terminal even if the answers go to a file.
        let behavior =
            if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let config = Config::builder().max_history_size(HISTORY_LINES).map_err(unreadable)?;
        let config = config.behavior(behavior).build();
        let mut editor =
            Box::new(Editor::with_history(config, MemHistory::new()).map_err(unreadable)?);
        history.try_for_each(|entry| remember(&mut editor, entry)).map_err(unreadable)?;
        note(greeting);
        Ok(Self {
            source: Source::Terminal { editor, _interrupts: Interrupts::catch() },
            max_bytes,
        })
    }

    /// `None` at the end of the input.
    pub fn read(&mut self) -> Result<Option<Input>, Error> {
        let mut input = None;
        loop {
            let line = match self.line(if input.is_none() { "> " } else { ". " }) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => {
                    input = None;
                    continue;
                }
                Err(ReadlineError::Eof) => return Ok(input),
                Err(error) => return Err(unreadable(error)),
            };
            input = Some(match input.unwrap_or(Input::Message(String::new())) {
                Input::Message(start) if start.len() + line.text.len() <= self.max_bytes => {
                    Input::Message(start + &line.text + if line.is_continued { "\n" } else { "" })
                }
                _ => Input::TooLong,
            });
            if !line.is_continued {
                return Ok(input);
            }
        }
    }

    fn line(&mut self, prompt: &str) -> Result<Line, ReadlineError> {
        match &mut self.source {
            Source::Terminal { editor, .. } => {
                let mut text = editor.readline(prompt)?;
                remember(editor, &text)?;
                let is_continued = text.ends_with('\\');
                text.truncate(text.len() - usize::from(is_continued));
                Ok(Line { text, is_continued })
            }
            Source::Pipe(file) => piped_line(file, self.max_bytes)?.ok_or(ReadlineError::Eof),
        }
    }
}

/// Reads a whole line, and keeps a little more than `max_bytes` of it at most.
fn piped_line(file: &mut TextFile, max_bytes: usize) -> io::Result<Option<Line>> {
    const PIECE_BYTES: u64 = 4 << 10;
    if file.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut kept = Vec::new();
    let mut is_continued = false;
    let mut piece = Vec::new();
    loop {
        piece.clear();
        let count = file.take(PIECE_BYTES).read_until(b'\n', &mut piece)?;
        let is_last = count == 0 || piece.pop_if(|last| *last == b'\n').is_some();
        is_continued = piece.last().map_or(is_continued, |last| *last == b'\\');
        if kept.len() <= max_bytes + PIECE_BYTES as usize {
            kept.extend(&piece);
        }
        if is_last {
            break;
        }
    }
    kept.truncate(kept.len() - usize::from(is_continued));
    // Files that were joined have a byte-order mark on a later line too.
    let text = String::from_utf8_lossy(&kept).trim_start_matches('\u{feff}').to_owned();
    Ok(Some(Line { text, is_continued }))
}
