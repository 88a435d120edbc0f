//! Cuts added tokens out of the text: the leftmost first, and of those the longest.

use daachorse::{DoubleArrayAhoCorasick, DoubleArrayAhoCorasickBuilder, MatchKind};
use tokenizers::AddedToken;

use super::{Pipeline, Stage};
use crate::error::TextError;

#[derive(Clone, Copy)]
struct Entry {
    id: u32,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
}

pub(crate) struct AddedTokens {
    matcher: DoubleArrayAhoCorasick<Entry>,
    longest_bytes: usize,
    any_lstrip: bool,
}

impl AddedTokens {
    /// Each token comes with the text that stands for it. `None` if no matcher can be built.
    pub(super) fn new(tokens: &[(String, u32, &AddedToken)]) -> Option<Self> {
        let entries = tokens.iter().map(|&(ref text, id, token)| {
            let AddedToken { single_word, lstrip, rstrip, .. } = *token;
            (text, Entry { id, single_word, lstrip, rstrip })
        });
        let builder = DoubleArrayAhoCorasickBuilder::new().match_kind(MatchKind::LeftmostLongest);
        Some(Self {
            matcher: builder.build_with_values(entries).ok()?,
            longest_bytes: tokens.iter().map(|(text, ..)| text.len()).max()?,
            any_lstrip: tokens.iter().any(|(.., token)| token.lstrip),
        })
    }

    pub(super) fn start(&self) -> impl Stage {
        Search { tokens: self, searched: 0, passed: 0 }
    }
}

/// Both offsets count from the start of the text that was held back.
struct Search<'a> {
    tokens: &'a AddedTokens,
    /// The next match starts here or later.
    searched: usize,
    /// The text before this has been passed on, or stripped.
    passed: usize,
}

impl Stage for Search<'_> {
    fn process(
        &mut self,
        text: &str,
        ends: bool,
        next: &mut Pipeline<'_, '_, '_>,
    ) -> Result<usize, TextError> {
        let AddedTokens { matcher, longest_bytes, any_lstrip } = self.tokens;
        let is_word = |it: Option<char>| it.is_some_and(regex_syntax::is_word_character);
        // A match that starts before this cannot lose to another, and has a character after it.
        let mut horizon = match ends {
            true => text.len(),
            false => text.floor_char_boundary(text.len().saturating_sub(*longest_bytes)),
        };
        let from = self.searched;
        for found in matcher.leftmost_find_iter(&text[from..]) {
            let Entry { id, single_word, lstrip, rstrip } = found.value();
            let before = &text[..from + found.start()];
            let after = &text[from + found.end()..];
            let rest = if rstrip { after.trim_start() } else { after };
            if !ends && (before.len() >= horizon || rest.is_empty()) {
                horizon = horizon.min(before.len());
                break;
            }
            self.searched = from + found.end();
            if single_word && (is_word(before.chars().next_back()) || is_word(after.chars().next()))
            {
                continue;
            }
            let start =
                if lstrip { before.trim_end().len().max(self.passed) } else { before.len() };
            let end = text.len() - rest.len();
            next.push(text.get(self.passed..start).unwrap_or_default(), true)?;
            if start < end {
                next.words.push_added(id)?;
            }
            self.passed = end;
        }
        if ends {
            self.searched = 0;
            return next.push(&text[std::mem::take(&mut self.passed)..], true).map(|()| text.len());
        }

        self.searched = self.searched.max(horizon);
        let searched = &text[..self.searched];
        let certain = if *any_lstrip { searched.trim_end() } else { searched }.len();
        if self.passed < certain {
            next.push(&text[self.passed..certain], false)?;
            self.passed = certain;
        }
        // One more character stays, for `single_word`.
        let done = text.floor_char_boundary(self.passed.min(self.searched).saturating_sub(1));
        self.searched -= done;
        self.passed -= done;
        Ok(done)
    }
}
