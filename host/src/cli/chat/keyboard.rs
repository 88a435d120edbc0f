//! The user's messages: a line each from stdin.

use std::io::{self, IsTerminal, Write};

use crate::Error;
use crate::cli::note;

pub(super) struct Keyboard {
    is_terminal: bool,
}

impl Keyboard {
    pub fn new(greeting: &str) -> Self {
        let is_terminal = io::stdin().is_terminal();
        if is_terminal {
            note(greeting);
        }
        Self { is_terminal }
    }

    /// `None` at the end of the input.
    pub fn read(&mut self) -> Result<Option<String>, Error> {
        let mut message = String::new();
        loop {
            if self.is_terminal {
                let _ = io::stderr().write_all(if message.is_empty() { b"> " } else { b". " });
            }
            let line =
                io::stdin().lines().next().transpose().map_err(Error::file("read", "stdin"))?;
            let Some(line) = line else { return Ok((!message.is_empty()).then_some(message)) };
            let line = line.trim_start_matches('\u{feff}');
            match line.strip_suffix('\\') {
                Some(start) => message += &format!("{start}\n"),
                None => return Ok(Some(message + line)),
            }
        }
    }
}
