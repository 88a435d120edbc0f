//! A tokenizer as its file describes it, in one form for every format.

use std::path::PathBuf;

use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};

use crate::bpe::{MergeRule, Options};
use crate::strings::Strings;

pub(crate) struct TokenizerSpec {
    pub path: PathBuf,
    /// By token id; empty for an id that is not in use.
    pub pieces: Strings,
    pub rule: MergeRule,
    pub options: Options,
    /// Tokens that are cut out of the text before the rest is split, in the order of their ids.
    pub added: Vec<(u32, AddedToken)>,
    /// How many of the last pieces only a file beside the tokenizer lists.
    pub appended_pieces: usize,
    pub normalizer: Option<NormalizerWrapper>,
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
    pub affixes: Affixes,
    pub decode_rules: DecodeRules,
    /// The peak that reading held beside these tables.
    pub scratch_bytes: usize,
}

/// What the post-processor puts around a raw text, such as BOS.
#[derive(Default)]
pub(crate) struct Affixes {
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

/// What the decoder does to turn a token's piece into bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct DecodeRules {
    /// GPT-2: each character of a piece is one byte.
    pub byte_level: bool,
    /// SentencePiece: `▁` is a space.
    pub metaspace: bool,
    /// `<0x0A>` is that byte.
    pub byte_fallback: bool,
    /// Encoding puts a space before the text, which decoding takes off again.
    pub leading_space: bool,
}
