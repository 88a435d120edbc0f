//! A tokenizer as its file describes it, in one form for every format.

mod gguf;
mod json;
mod json_tables;
mod tiktoken;
mod word_patterns;

use std::path::{Path, PathBuf};

use forebay_checkpoint::{Checkpoint, GgufMetadata};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};

use super::TextError;
use super::bpe::{MergeRule, Options};
use super::strings::Strings;

type Reader = fn(&Path) -> Result<Source, TextError>;

/// The files that may lie beside the weights. The first that does applies.
const FILES: [(&str, Reader); 2] =
    [("tokenizer.json", json::read), ("tiktoken.model", tiktoken::read)];

pub(super) struct Source {
    pub path: PathBuf,
    /// By token id; empty for an id that is not in use.
    pub pieces: Strings,
    pub rule: MergeRule,
    pub options: Options,
    /// Tokens that are cut out of the text before the rest is split, in the order of their ids.
    pub added: Vec<(u32, AddedToken)>,
    pub normalizer: Option<NormalizerWrapper>,
    pub word_splitter: Option<PreTokenizerWrapper>,
    pub frame: Frame,
    pub spelling: Spelling,
    /// The most that reading held beside these tables.
    pub scratch_bytes: usize,
}

/// The special tokens around a raw text.
#[derive(Default)]
pub(super) struct Frame {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
}

/// How a token's piece stands for the bytes that it prints.
#[derive(Clone, Copy, Default)]
pub(super) struct Spelling {
    /// GPT-2: each character of a piece is one byte.
    pub byte_level: bool,
    /// SentencePiece: `▁` is a space.
    pub marked_spaces: bool,
    /// `<0x0A>` is that byte.
    pub byte_tokens: bool,
    /// Encoding puts a space before the text, which decoding takes off again.
    pub leading_space: bool,
}

/// Whether the checkpoint comes with a tokenizer, be it a usable one or not.
pub fn has_tokenizer(checkpoint: &Checkpoint) -> bool {
    embedded(checkpoint).is_some() || beside(checkpoint).is_some()
}

fn beside(checkpoint: &Checkpoint) -> Option<(PathBuf, Reader)> {
    let files = FILES.map(|(name, read)| (checkpoint.folder().join(name), read));
    files.into_iter().find(|(path, _)| path.symlink_metadata().is_ok())
}

/// The metadata of a GGUF that holds its own tokenizer.
pub(super) fn embedded(checkpoint: &Checkpoint) -> Option<&GgufMetadata> {
    checkpoint.gguf().filter(|metadata| metadata.array_len(gguf::TOKENS).is_some())
}

impl Source {
    pub fn read(checkpoint: &Checkpoint) -> Result<Self, TextError> {
        match (embedded(checkpoint), beside(checkpoint)) {
            (Some(metadata), _) => gguf::read(metadata),
            (None, Some((path, read))) => read(&path),
            (None, None) => {
                Err(TextError::NoTokenizer { path: checkpoint.files()[0].path.clone() })
            }
        }
    }
}
