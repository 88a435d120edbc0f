//! Shows an answer: content on stdout, and reasoning on stderr, faint where colour is welcome.

use std::io::{self, IsTerminal, Write};

use crate::Error;
use crate::chat::ReplyDelta;
use crate::cli::console::{note, print};

pub(super) struct Screen {
    is_quiet: bool,
    has_colour: bool,
    is_reasoning: bool,
    content: String,
}

impl Screen {
    pub fn new(is_quiet: bool) -> Self {
        let no_colour = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let has_colour = io::stderr().is_terminal() && !no_colour;
        Self { is_quiet, has_colour, is_reasoning: false, content: String::new() }
    }

    pub fn show(&mut self, deltas: Vec<ReplyDelta>) -> Result<(), Error> {
        for delta in deltas {
            match delta {
                ReplyDelta::Reasoning(text) => {
                    let [faint, normal] =
                        if self.has_colour { ["\x1b[2m", "\x1b[0m"] } else { [""; 2] };
                    let _ = write!(io::stderr(), "{faint}{text}{normal}");
                    self.is_reasoning = true;
                }
                ReplyDelta::Content(text) => {
                    self.write(&text)?;
                    self.content += &text;
                }
                // A chat offers no tools.
                ReplyDelta::ToolCall(_) => {}
            }
        }
        Ok(())
    }

    /// The length of the content so far.
    pub fn content_bytes(&self) -> usize {
        self.content.len()
    }

    pub fn finish(mut self) -> Result<String, Error> {
        self.write("\n").map(|()| self.content)
    }

    fn write(&mut self, text: &str) -> Result<(), Error> {
        if std::mem::take(&mut self.is_reasoning) {
            note('\n');
        }
        if self.is_quiet { Ok(()) } else { print(text) }
    }
}
