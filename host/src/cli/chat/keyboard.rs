//! The user's messages: edited on a terminal, or else a line each from stdin.

use std::io::{self, IsTerminal};

use forebay_os::signals::Interrupts;
use rustyline::error::ReadlineError;
use rustyline::history::MemHistory;
use rustyline::{Behavior, Config, Editor};

use crate::Error;
use crate::cli::console::note;

pub(super) struct Keyboard {
    /// On a terminal Ctrl-C never ends the program, whenever it comes.
    editor: Option<(Editor<(), MemHistory>, Interrupts)>,
}

fn unreadable(error: ReadlineError) -> Error {
    Error::file("read", "stdin")(io::Error::other(error))
}

impl Keyboard {
    pub fn new<'a>(history: impl Iterator<Item = &'a str>, greeting: &str) -> Result<Self, Error> {
        if !io::stdin().is_terminal() {
            return Ok(Self { editor: None });
        }
        // The prompt goes to the terminal even if the answers go to a file.
        let behavior =
            if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let config = Config::builder().behavior(behavior).auto_add_history(true).build();
        let mut editor = Editor::with_history(config, MemHistory::new()).map_err(unreadable)?;
        for entry in history {
            editor.add_history_entry(entry).map_err(unreadable)?;
        }
        note(greeting);
        Ok(Self { editor: Some((editor, Interrupts::catch())) })
    }

    /// `None` at the end of the input.
    pub fn read(&mut self) -> Result<Option<String>, Error> {
        let mut message = String::new();
        loop {
            match self.line(if message.is_empty() { "> " } else { ". " }) {
                Ok(line) => match line.strip_suffix('\\') {
                    Some(start) => message += &format!("{start}\n"),
                    None => return Ok(Some(message + &line)),
                },
                Err(ReadlineError::Interrupted) => message.clear(),
                Err(ReadlineError::Eof) => return Ok((!message.is_empty()).then_some(message)),
                Err(error) => return Err(unreadable(error)),
            }
        }
    }

    fn line(&mut self, prompt: &str) -> Result<String, ReadlineError> {
        match &mut self.editor {
            Some((editor, _)) => editor.readline(prompt),
            None => {
                let line = io::stdin().lines().next().ok_or(ReadlineError::Eof)??;
                Ok(line.trim_start_matches('\u{feff}').to_owned())
            }
        }
    }
}
