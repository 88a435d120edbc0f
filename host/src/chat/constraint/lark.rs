//! Writes a grammar in Lark, within a number of bytes. Each method returns an expression.
//!
//! The lexer is greedy and never goes back. So each alternative is one whole string, and free text
//! ends either lazily, with its marker, or at a special token.

use std::fmt::Write;

use forebay_text::TextError;

use crate::chat::json::json_text;
use crate::error::Error;
use crate::grammar::Grammar;

/// A text is held in a buffer that doubles, and again in the grammar.
const COPIES: usize = 4;

pub(super) struct Lark<'a> {
    special_markers: &'a [(u32, &'static str)],
    rules: String,
    count: usize,
    parts: Vec<Grammar>,
    bytes_left: usize,
}

impl<'a> Lark<'a> {
    pub fn new(special_markers: &'a [(u32, &'static str)], max_bytes: usize) -> Self {
        Self {
            special_markers,
            rules: String::new(),
            count: 0,
            parts: Vec::new(),
            bytes_left: max_bytes,
        }
    }

    pub fn finish(mut self, start: &str) -> Result<Grammar, Error> {
        self.charge(start.len())?;
        let whole = Grammar::lark(&format!("start: {start}\n{}", self.rules));
        Ok((0..)
            .zip(self.parts)
            .fold(whole, |whole, (at, part)| whole.with(&format!("p{at}"), part)))
    }

    pub fn charge(&mut self, text_bytes: usize) -> Result<(), Error> {
        let left = self.bytes_left.checked_sub(COPIES * text_bytes);
        self.bytes_left = left.ok_or(TextError::NoRoom { what: "the grammar of the tools" })?;
        Ok(())
    }

    pub fn rule(&mut self, body: &str) -> Result<String, Error> {
        self.define("r", "", body)
    }

    /// `body` gets the rule's own name.
    pub fn recursive_rule(&mut self, body: impl FnOnce(&str) -> String) -> Result<String, Error> {
        self.rule(&body(&format!("r{}", self.count + 1)))
    }

    /// No rule, for an empty `body`.
    pub fn optional_rule(&mut self, body: &str) -> Result<String, Error> {
        if body.trim().is_empty() { Ok(String::new()) } else { self.rule(body) }
    }

    pub fn terminal(&mut self, body: &str) -> Result<String, Error> {
        self.define("T", "", body)
    }

    fn define(&mut self, prefix: &str, attributes: &str, body: &str) -> Result<String, Error> {
        self.charge(body.len() + 16)?;
        self.count += 1;
        let name = format!("{prefix}{}", self.count);
        let _ = writeln!(self.rules, "{name}{attributes}: {body}");
        Ok(name)
    }

    pub fn part(&mut self, grammar: Grammar) -> String {
        self.parts.push(grammar);
        format!("@p{}", self.parts.len() - 1)
    }

    /// The token of a marker that is a special one.
    pub fn token(&self, marker: &str) -> Option<String> {
        let (token, _) = self.special_markers.iter().find(|(_, it)| *it == marker)?;
        Some(format!("<[{token}]>"))
    }

    /// The plain start of `text` and an expression for the rest, if a special token lies in it.
    pub fn split_at_token<'t>(&self, text: &'t str) -> Option<(&'t str, String)> {
        let at = self.special_markers.iter().filter_map(|&(_, it)| text.find(it)).min()?;
        Some((&text[..at], self.text(&text[at..])))
    }

    /// Exactly `text`, with the markers in it as their tokens.
    pub fn text(&self, mut text: &str) -> String {
        let mut items = Vec::new();
        while !text.is_empty() {
            let found =
                self.special_markers.iter().filter_map(|&(_, it)| Some((text.find(it)?, it)));
            let (at, marker) = found.min().unwrap_or((text.len(), ""));
            items.extend((at > 0).then(|| literal(&text[..at])));
            items.extend(self.token(marker));
            text = &text[at + marker.len()..];
        }
        items.join(" ")
    }

    /// Any text up to and including `marker`, be that spelled out or with a special token.
    pub fn through(&mut self, marker: &str) -> Result<String, Error> {
        let spelled = self.define("r", "[lazy]", &format!("/(?s:.*)/ {}", literal(marker)))?;
        Ok(match self.split_at_token(marker) {
            Some(("", rest)) => format!("({spelled} | {ANY_TEXT}? {rest})"),
            Some((start, rest)) => {
                let text = self.terminal(&format!("/(?s:.*)/ {}", literal(start)))?;
                format!("({spelled} | {text} {rest})")
            }
            None => spelled,
        })
    }
}

pub(super) const ANY_TEXT: &str = "/(?s:.+)/";

pub(super) fn literal(text: &str) -> String {
    json_text(&text.into()).replace('\x7f', "\\u007f")
}

/// The texts of `pattern` that do not contain `marker`, as a terminal's body.
pub(super) fn without(pattern: &str, marker: &str) -> String {
    format!("{pattern} & ~(/(?s:.*)/ {} /(?s:.*)/)", literal(marker))
}

pub(super) fn any_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", options.into_iter().collect::<Vec<_>>().join(" | "))
}
