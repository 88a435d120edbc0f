//! Splits text into words at the matches of a pattern.

use tokenizers::SplitDelimiterBehavior::{self, *};

use super::pattern::{Found, Regex};
use super::{Pipeline, Stage};
use crate::error::TextError;

pub(crate) enum Delimiter {
    Character(char),
    Class(fn(char) -> bool),
    /// `\s+$`, which DeepSeek LLM and DeepSeek Coder split at.
    TrailingSpace,
    Regex(Box<Regex>),
}

pub(crate) struct Split {
    pub(super) delimiter: Delimiter,
    pub(super) behavior: SplitDelimiterBehavior,
    /// The text between the matches is the delimiter.
    pub(super) invert: bool,
}

impl Split {
    pub(super) fn start(&self) -> Box<dyn Stage + '_> {
        match &self.delimiter {
            Delimiter::Character(wanted) => self.with(one_character(move |it| it == *wanted)),
            Delimiter::Class(is_member) => self.with(one_character(is_member)),
            Delimiter::TrailingSpace => self.with(trailing_space),
            Delimiter::Regex(regex) => {
                let mut searcher = regex.searcher();
                self.with(move |text, ends| searcher.match_start(text, ends))
            }
        }
    }

    fn with<'a>(
        &'a self,
        match_start: impl FnMut(&str, bool) -> Found + 'a,
    ) -> Box<dyn Stage + 'a> {
        Box::new(Splitter { split: self, match_start, open: None })
    }

    /// Whether two neighbouring parts belong to one word.
    fn joins(&self, left: Part, right: Part) -> bool {
        match (self.behavior, self.is_delimiter(left), self.is_delimiter(right)) {
            _ if (left, right) == (Part::Gap, Part::Gap) => true,
            (Contiguous, left, right) => left == right,
            (MergedWithPrevious, false, true) | (MergedWithNext, true, false) => true,
            _ => false,
        }
    }

    fn is_delimiter(&self, part: Part) -> bool {
        (part == Part::Match) != self.invert
    }
}

fn one_character(is_match: impl Fn(char) -> bool) -> impl FnMut(&str, bool) -> Found {
    move |text, _| match text.chars().next() {
        Some(first) if is_match(first) => Found::Match { bytes: first.len_utf8() },
        _ => Found::Nothing { bytes: 1 },
    }
}

/// White space that something follows is skipped whole, which keeps its time linear.
fn trailing_space(text: &str, ends: bool) -> Found {
    match text.find(|it: char| !it.is_whitespace()) {
        Some(spaces) => Found::Nothing { bytes: spaces + 1 },
        None if ends => Found::Match { bytes: text.len() },
        None => Found::Undecided,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Match,
    /// Text between matches. It may come in several pieces.
    Gap,
}

struct Splitter<'a, F> {
    split: &'a Split,
    match_start: F,
    /// The last part of a word that has not ended.
    open: Option<Part>,
}

impl<F> Splitter<'_, F> {
    fn pass(
        &mut self,
        part: Part,
        text: &str,
        is_whole: bool,
        next: &mut Pipeline<'_, '_, '_>,
    ) -> Result<(), TextError> {
        if text.is_empty() {
            return Ok(());
        }
        if self.open.take().is_some_and(|open| !self.split.joins(open, part)) {
            next.push("", true)?;
        }
        if self.split.behavior == Removed && self.split.is_delimiter(part) {
            return Ok(());
        }
        // A word that comes with its end need not be copied by the next stage.
        let ends = is_whole && matches!(self.split.behavior, Isolated | Removed);
        self.open = (!ends).then_some(part);
        next.push(text, ends)
    }
}

impl<F: FnMut(&str, bool) -> Found> Stage for Splitter<'_, F> {
    fn process(
        &mut self,
        text: &str,
        ends: bool,
        next: &mut Pipeline<'_, '_, '_>,
    ) -> Result<usize, TextError> {
        let mut gap = 0;
        let mut at = 0;
        while at < text.len() {
            match (self.match_start)(&text[at..], ends) {
                Found::Undecided => break,
                Found::Nothing { bytes } => at = text.ceil_char_boundary(at + bytes),
                Found::Match { bytes } => {
                    self.pass(Part::Gap, &text[gap..at], true, next)?;
                    self.pass(Part::Match, &text[at..at + bytes], true, next)?;
                    at += bytes;
                    gap = at;
                }
            }
        }
        self.pass(Part::Gap, &text[gap..at], ends, next)?;
        if ends && self.open.take().is_some() {
            next.push("", true)?;
        }
        Ok(at)
    }
}
