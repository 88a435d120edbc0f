//! The text that the reply parser holds back.

use std::ops::Range;

/// A special token prints nothing, yet a stop string may spell it. Its name is then put here, where
/// the stop string can match it, and is left out again if that does not.
#[derive(Clone, Debug, Default)]
pub(super) struct Pending {
    text: String,
    hidden: Vec<Range<usize>>,
}

impl Pending {
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn push(&mut self, text: &str) {
        self.text.push_str(text);
    }

    /// Adds a special token's name, if it starts or continues a match of `stop`. A stop string that
    /// ends inside the name must take two of its characters at least.
    pub fn push_hidden(&mut self, name: &str, stop: &str) -> bool {
        let continues = stop.char_indices().any(|(at, _)| {
            let (before, rest) = stop.split_at(at);
            let ends_inside = name.starts_with(rest) && rest.chars().nth(1).is_some();
            (rest.starts_with(name) || ends_inside) && self.text.ends_with(before)
        });
        if continues {
            self.hidden.push(self.text.len()..self.text.len() + name.len());
            self.text.push_str(name);
        }
        continues
    }

    pub fn has_hidden(&self) -> bool {
        !self.hidden.is_empty()
    }

    /// Removes the text before `end`, and returns what of it is printed.
    pub fn take(&mut self, end: usize) -> String {
        let mut text: String = self.text.drain(..end).collect();
        for range in self.hidden.iter_mut().rev() {
            text.drain(range.start.min(end)..range.end.min(end));
            *range = range.start.saturating_sub(end)..range.end.saturating_sub(end);
        }
        self.hidden.retain(|range| !range.is_empty());
        text
    }

    pub fn trim_start(&mut self) {
        self.take(self.text.len() - self.text.trim_start().len());
    }

    /// The start of the longest suffix that could grow into one of `strings`.
    pub fn partial_match_start<'a>(&self, strings: impl Iterator<Item = &'a str>) -> usize {
        let starts = strings.flat_map(|it| it.char_indices().map(move |(end, _)| &it[..end]));
        let longest = starts.filter(|start| self.text.ends_with(start)).map(str::len).max();
        self.text.len() - longest.unwrap_or(0)
    }
}
