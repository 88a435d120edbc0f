//! The text of an answer: its tokens as they decode, or parsed into content and reasoning.

use std::fmt;
use std::io::{self, IsTerminal, Write};

use super::console::{is_quiet, note};
use super::summary::finish_name;
use crate::chat::{ReplyDelta, ReplyParser};
use crate::{Decoder, Finish, Vocabulary};

#[derive(Clone)]
pub(super) enum AnswerText {
    /// The model has no tokenizer.
    None,
    /// All of it is content.
    Decoded(Decoder),
    /// Stop strings and formats apply to the content alone, so that is told from the reasoning.
    Parsed(Box<ReplyParser>),
}

impl AnswerText {
    /// An answer that is not a chat's continues its prompt.
    pub fn decoded(vocabulary: &Vocabulary, is_chat: bool) -> Self {
        Self::Decoded(if is_chat { vocabulary.decoder() } else { vocabulary.continuing_decoder() })
    }

    pub fn parsed(reply: ReplyParser, stops: &[String]) -> Self {
        Self::Parsed(Box::new(reply.stop_at(stops.to_vec())))
    }

    pub fn push(&mut self, token: u32) -> Vec<ReplyDelta> {
        match self {
            Self::None => Vec::new(),
            Self::Decoded(decoder) => vec![ReplyDelta::Content(decoder.push(token))],
            Self::Parsed(reply) => reply.push(token),
        }
    }

    /// What was held back.
    pub fn finish(&mut self) -> Vec<ReplyDelta> {
        match self {
            Self::None => Vec::new(),
            Self::Decoded(decoder) => vec![ReplyDelta::Content(decoder.finish())],
            Self::Parsed(reply) => reply.finish(),
        }
    }

    /// Whether a stop string has come.
    pub fn is_stopped(&self) -> bool {
        matches!(self, Self::Parsed(reply) if reply.is_stopped())
    }

    /// Why it ended, for `--json`. `finish` is what the scheduler says.
    pub fn finish_name(&self, finish: Option<Finish>) -> &'static str {
        if self.is_stopped() { "stop-string" } else { finish_name(finish) }
    }

    /// The content of an answer of `tokens`, which is decoded while it is written.
    pub fn content(&self, tokens: &[u32]) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            let mut write = |deltas: Vec<ReplyDelta>| {
                deltas.iter().try_for_each(|delta| match delta {
                    ReplyDelta::Content(text) => f.write_str(text),
                    _ => Ok(()),
                })
            };
            let mut text = self.clone();
            tokens.iter().try_for_each(|&token| write(text.push(token)))?;
            write(text.finish())
        })
    }
}

/// Shows reasoning on stderr, faint where colour is welcome.
pub(super) struct Reasoning {
    has_colour: bool,
    is_line_open: bool,
}

impl Reasoning {
    pub fn new() -> Self {
        let no_colour = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        Self { has_colour: io::stderr().is_terminal() && !no_colour, is_line_open: false }
    }

    pub fn show(&mut self, text: &str) {
        if !is_quiet() {
            let [faint, normal] = if self.has_colour { ["\x1b[2m", "\x1b[0m"] } else { [""; 2] };
            let _ = write!(io::stderr(), "{faint}{text}{normal}");
            self.is_line_open = true;
        }
    }

    /// Before anything else is shown.
    pub fn end(&mut self) {
        if std::mem::take(&mut self.is_line_open) {
            note('\n');
        }
    }
}
