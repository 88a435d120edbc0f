//! Shows an answer: content on stdout, and reasoning on stderr.

use crate::Error;
use crate::chat::ReplyDelta;
use crate::cli::answer_text::Reasoning;
use crate::cli::console::print;

pub(super) struct Screen {
    /// Stdout is kept for a report.
    is_json: bool,
    reasoning: Reasoning,
    content: String,
}

impl Screen {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, reasoning: Reasoning::new(), content: String::new() }
    }

    pub fn show(&mut self, deltas: Vec<ReplyDelta>) -> Result<(), Error> {
        for delta in deltas {
            match delta {
                ReplyDelta::Reasoning(text) => self.reasoning.show(&text),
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
        self.content.shrink_to_fit();
        self.write("\n").map(|()| self.content)
    }

    fn write(&mut self, text: &str) -> Result<(), Error> {
        self.reasoning.end();
        if self.is_json { Ok(()) } else { print(text) }
    }
}
