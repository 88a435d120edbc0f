//! The stages that change text: Unicode normalization, a prefix, a replaced character, and GPT-2's
//! alphabet.

use std::iter::once;

use unicode_normalization_alignments::char::canonical_combining_class;
use unicode_normalization_alignments::{
    IsNormalized, UnicodeNormalization, is_nfc_quick, is_nfkc_quick,
};

use super::{Pipeline, Stage};
use crate::byte_level::character_of;
use crate::error::TextError;

/// A run of combining marks is decomposed, sorted and composed in lists of 16 bytes a mark.
const NORMALIZING_BYTES_PER_BYTE: usize = 96;

#[derive(Clone, Copy)]
pub(crate) enum NormalForm {
    Nfc,
    Nfkc,
}

impl NormalForm {
    fn surely_holds(self, characters: impl Iterator<Item = char>) -> bool {
        let answer = match self {
            Self::Nfc => is_nfc_quick(characters),
            Self::Nfkc => is_nfkc_quick(characters),
        };
        answer == IsNormalized::Yes
    }

    /// Nothing is reordered or composed across the start of such a character (UAX #15, section 9).
    fn is_stable(self, character: char) -> bool {
        canonical_combining_class(character) == 0 && self.surely_holds(once(character))
    }

    fn pass(
        self,
        text: &str,
        ends: bool,
        next: &mut Pipeline<'_, '_, '_>,
    ) -> Result<(), TextError> {
        let bytes = text.len().saturating_mul(NORMALIZING_BYTES_PER_BYTE);
        next.words.meter.charge(bytes, "a run of combining marks")?;
        let characters = match self {
            Self::Nfc => text.nfc(),
            Self::Nfkc => text.nfkc(),
        };
        next.push_chars(characters.map(|(character, _)| character), ends)?;
        next.words.meter.release(bytes);
        Ok(())
    }
}

impl Stage for NormalForm {
    fn process(
        &mut self,
        text: &str,
        ends: bool,
        next: &mut Pipeline<'_, '_, '_>,
    ) -> Result<usize, TextError> {
        if ends && self.surely_holds(text.chars()) {
            return next.push(text, true).map(|()| text.len());
        }
        let mut done = 0;
        loop {
            let from = text.ceil_char_boundary(done + next.words.piece_bytes);
            match text[from..].find(|it| self.is_stable(it)) {
                Some(offset) => {
                    self.pass(&text[done..from + offset], false, next)?;
                    done = from + offset;
                }
                None if ends => return self.pass(&text[done..], true, next).map(|()| text.len()),
                None => return Ok(done),
            }
        }
    }
}

/// Which words get a prefix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PrefixRule {
    Always,
    /// Those that do not start with it.
    IfMissing,
    /// As `IfMissing`, and only at the start of the whole text.
    IfMissingAtStart,
}

pub(super) struct Prepend<'a> {
    pub prefix: &'a str,
    pub rule: PrefixRule,
    pub is_inside_word: bool,
}

impl Stage for Prepend<'_> {
    fn process(
        &mut self,
        text: &str,
        ends: bool,
        next: &mut Pipeline<'_, '_, '_>,
    ) -> Result<usize, TextError> {
        let is_due = match self.rule {
            _ if self.is_inside_word || text.is_empty() => false,
            PrefixRule::Always => true,
            PrefixRule::IfMissingAtStart if next.words.has_added_token => false,
            _ => !text.starts_with(self.prefix),
        };
        if is_due {
            next.push(self.prefix, false)?;
        }
        self.is_inside_word = !ends && (self.is_inside_word || !text.is_empty());
        next.push(text, ends).map(|()| text.len())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Replace {
    pub(super) from: char,
    pub(super) to: char,
}

impl Stage for Replace {
    fn process(
        &mut self,
        text: &str,
        ends: bool,
        next: &mut Pipeline<'_, '_, '_>,
    ) -> Result<usize, TextError> {
        let characters = text.chars().map(|it| if it == self.from { self.to } else { it });
        next.push_chars(characters, ends).map(|()| text.len())
    }
}

pub(super) struct ByteLevel;

impl Stage for ByteLevel {
    fn process(
        &mut self,
        text: &str,
        ends: bool,
        next: &mut Pipeline<'_, '_, '_>,
    ) -> Result<usize, TextError> {
        next.push_chars(text.bytes().map(character_of), ends).map(|()| text.len())
    }
}
