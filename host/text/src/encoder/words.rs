//! The end of the pipeline: turns words into ids, up to a limit.
//!
//! A long word is merged in runs, cut between two symbols that no token spans. Only a run with no
//! such place, such as one letter over and over, is held whole, at 16 bytes a symbol at most.

use super::{LONG_WORD, PIECE_BYTES};
use crate::bpe::Bpe;
use crate::error::TextError;
use crate::limits::{Limits, Meter};

const IDS: &str = "the list of token ids";
/// The stages themselves, and the table of cuts if this text is the first to need it.
const FIXED_BYTES: usize = (4 << 10) + crate::cuts::TABLE_BYTES;

/// What becomes of a text that has too many tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    /// It is an error, which a long run can show by its length alone.
    Refuse,
    /// Its first tokens are the result.
    KeepStart,
}

pub(crate) struct WordEncoder<'a> {
    bpe: &'a Bpe,
    max_tokens: usize,
    overflow: Overflow,
    pub(super) meter: Meter,
    pub(super) piece_bytes: usize,
    pub(super) has_added_token: bool,
    word_bytes: usize,
    /// The word so far, while it may still be taken whole as one token.
    short_word: String,
    /// The symbols since the last cut.
    run: Vec<u32>,
    scratch: Vec<u32>,
    ids: Vec<u32>,
}

impl<'a> WordEncoder<'a> {
    pub fn new(bpe: &'a Bpe, limits: Limits, overflow: Overflow) -> Result<Self, TextError> {
        Ok(Self {
            bpe,
            max_tokens: limits.tokens,
            overflow,
            meter: Meter::new(limits.less(FIXED_BYTES, "the tokenizer")?.bytes),
            piece_bytes: PIECE_BYTES,
            has_added_token: false,
            word_bytes: 0,
            short_word: String::new(),
            run: Vec::new(),
            scratch: Vec::new(),
            ids: Vec::new(),
        })
    }

    pub fn into_ids(mut self) -> Vec<u32> {
        self.ids.shrink_to_fit();
        self.ids
    }

    /// Appends as many as the limit allows, and fails if that is not all.
    pub fn push_ids(&mut self, ids: &[u32]) -> Result<(), TextError> {
        let count = ids.len().min(self.tokens_left());
        self.meter.reserve(&mut self.ids, count, IDS)?;
        self.ids.extend(&ids[..count]);
        if count < ids.len() { Err(self.too_many()) } else { Ok(()) }
    }

    pub(super) fn push_added(&mut self, id: u32) -> Result<(), TextError> {
        self.has_added_token = true;
        self.push_ids(&[id])
    }

    /// Takes more of a word, or with `ends` the last of it.
    pub(super) fn push(&mut self, text: &str, ends: bool) -> Result<(), TextError> {
        let bpe = self.bpe;
        self.word_bytes += text.len();
        let may_be_whole = bpe.ignores_merges() && self.word_bytes <= bpe.longest_bytes();
        if may_be_whole {
            self.meter.append(&mut self.short_word, text, LONG_WORD)?;
            if !ends {
                return Ok(());
            }
        }
        let mut start = std::mem::take(&mut self.short_word);
        match may_be_whole.then(|| bpe.token(start.as_bytes())).flatten() {
            Some(token) => self.push_ids(&[token])?,
            None => {
                self.spell(&start)?;
                self.spell(if may_be_whole { "" } else { text })?;
            }
        }
        start.clear();
        self.short_word = start;
        if ends {
            self.word_bytes = 0;
            self.merge_run()?;
        }
        Ok(())
    }

    /// Appends the symbols of `text` to the run.
    fn spell(&mut self, text: &str) -> Result<(), TextError> {
        let bpe = self.bpe;
        for character in text.chars() {
            for symbol in bpe.symbols(character, self.run.last().copied()).into_iter().flatten() {
                if self.run.len() >= self.piece_bytes {
                    if self.run.last().is_some_and(|&last| bpe.can_cut(last, symbol)) {
                        self.merge_run()?;
                    } else if self.overflow == Overflow::Refuse
                        && self.run.len() / bpe.longest_bytes() > self.tokens_left()
                    {
                        return Err(self.too_many());
                    }
                }
                self.meter.reserve(&mut self.run, 1, LONG_WORD)?;
                self.run.push(symbol);
            }
        }
        Ok(())
    }

    fn merge_run(&mut self) -> Result<(), TextError> {
        let mut run = std::mem::take(&mut self.run);
        let words = Bpe::scratch_words(run.len()).ok_or(TextError::NoRoom { what: LONG_WORD })?;
        if words > self.scratch.capacity() {
            // Its contents are not needed, so the old block goes first.
            self.meter.release(size_of::<u32>() * std::mem::take(&mut self.scratch).capacity());
            self.meter.reserve(&mut self.scratch, words, LONG_WORD)?;
        }
        self.bpe.merge_all(&mut run, &mut self.scratch);
        self.push_ids(&run)?;
        run.clear();
        self.run = run;
        Ok(())
    }

    fn tokens_left(&self) -> usize {
        self.max_tokens - self.ids.len()
    }

    fn too_many(&self) -> TextError {
        TextError::TooManyTokens { max: self.max_tokens }
    }
}
