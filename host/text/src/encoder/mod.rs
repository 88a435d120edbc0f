//! Encodes text in bounded memory, with the ids that encoding it in one piece gives.
//!
//! Text flows through a pipeline of stages: added tokens, normalizers, pre-tokenizers, and then
//! BPE. A stage passes on what no later text can change and holds back the rest, so no cut is ever
//! guessed. What is held back is metered, and a text that needs more than its [`Limits`] is refused.
//!
//! [`Limits`]: crate::Limits

mod added;
mod one_piece;
mod pattern;
mod rewrite;
mod split;
mod steps;
#[cfg(test)]
mod tests;
mod words;

use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};

use self::one_piece::OnePiece;
use self::steps::Step;
pub use self::words::Overflow;
pub(crate) use self::words::WordEncoder;
use crate::error::TextError;

/// The bytes that a stage takes at a time, where it has the choice.
pub(crate) const PIECE_BYTES: usize = 256;

const LONG_WORD: &str = "a word that cannot be cut";

/// All that comes before BPE.
pub(crate) enum Encoder {
    Streaming(Vec<Step>),
    /// For a tokenizer with a component that has no stage.
    OnePiece(Box<OnePiece>),
}

impl Encoder {
    pub fn new(
        added: Vec<(u32, AddedToken)>,
        normalizer: Option<NormalizerWrapper>,
        pre_tokenizer: Option<PreTokenizerWrapper>,
    ) -> tokenizers::Result<Self> {
        Ok(match steps::of(&added, normalizer.as_ref(), pre_tokenizer.as_ref()) {
            Some(steps) => Self::Streaming(steps),
            None => Self::OnePiece(Box::new(OnePiece::new(added, normalizer, pre_tokenizer)?)),
        })
    }

    /// Encodes the text that `pieces` and then `last` make. Only the pieces may have to be copied.
    pub fn encode(
        &self,
        mut pieces: impl Iterator<Item = String>,
        last: &str,
        words: &mut WordEncoder<'_>,
    ) -> Result<(), TextError> {
        match self {
            Self::Streaming(steps) => {
                let buffered = |stage| Buffered { stage, held: String::new(), retry_at: 0 };
                let mut stages: Vec<_> = steps.iter().map(Step::start).map(buffered).collect();
                let mut pipeline = Pipeline { stages: &mut stages, words };
                pieces.try_for_each(|piece| pipeline.push(&piece, false))?;
                pipeline.push(last, true)
            }
            Self::OnePiece(encoder) => encoder.encode(pieces, last, words),
        }
    }
}

/// One step at work on one text.
trait Stage {
    /// Passes on what is certain of `text`, and returns how many bytes it is done with. The rest
    /// comes again, with more behind it. If `ends`, a word ends with `text`, and nothing may stay.
    fn process(
        &mut self,
        text: &str,
        ends: bool,
        next: &mut Pipeline<'_, '_, '_>,
    ) -> Result<usize, TextError>;
}

struct Buffered<'s> {
    stage: Box<dyn Stage + 's>,
    held: String,
    /// Held text is scanned again only when it has doubled, which keeps a long word's time linear.
    retry_at: usize,
}

/// The stages that are still to come.
struct Pipeline<'a, 's, 'b> {
    stages: &'a mut [Buffered<'s>],
    words: &'a mut WordEncoder<'b>,
}

impl Pipeline<'_, '_, '_> {
    /// Takes more of a word, or with `ends` the last of it.
    fn push(&mut self, mut text: &str, ends: bool) -> Result<(), TextError> {
        let Some((first, stages)) = self.stages.split_first_mut() else {
            return self.words.push(text, ends);
        };
        let Buffered { stage, held, retry_at } = first;
        let next = &mut Pipeline { stages, words: self.words };
        while !held.is_empty() {
            let (piece, rest) = text.split_at(text.ceil_char_boundary(next.words.piece_bytes));
            next.words.meter.append(held, piece, LONG_WORD)?;
            let ends = ends && rest.is_empty();
            if ends || held.len() >= *retry_at {
                let done = stage.process(held, ends, next)?;
                held.drain(..done);
                *retry_at = 2 * held.len();
            }
            if rest.is_empty() {
                return Ok(());
            }
            text = rest;
        }
        let done = stage.process(text, ends, next)?;
        *retry_at = 2 * (text.len() - done);
        next.words.meter.append(held, &text[done..], LONG_WORD)
    }

    /// As [`push`](Self::push), for text that is made as it is needed.
    fn push_chars(
        &mut self,
        characters: impl Iterator<Item = char>,
        ends: bool,
    ) -> Result<(), TextError> {
        let mut piece = [0; PIECE_BYTES + char::MAX_LEN_UTF8];
        let mut length = 0;
        fn text(bytes: &[u8]) -> &str {
            str::from_utf8(bytes).expect("only whole characters are written")
        }
        for character in characters {
            if length >= self.words.piece_bytes.min(PIECE_BYTES) {
                self.push(text(&piece[..length]), false)?;
                length = 0;
            }
            length += character.encode_utf8(&mut piece[length..]).len();
        }
        self.push(text(&piece[..length]), ends)
    }
}
