//! Finds a checkpoint's tokenizer and reads it: from GGUF metadata, `tokenizer.json`,
//! `tiktoken.model` or `tokenizer.model`.

mod added_tokens;
mod gguf;
mod json;
mod json_tables;
mod ollama;
mod pre_tokenizers;
mod protobuf;
mod sentencepiece;
#[cfg(test)]
mod tests;
mod tiktoken;

use std::path::{Path, PathBuf};

use forebay_checkpoint::{Checkpoint, GgufMetadata};

pub(crate) use self::ollama::GEMMA3_TEMPLATE;
pub(crate) use self::pre_tokenizers::GPT2 as GPT2_PATTERN;
#[cfg(test)]
pub(crate) use self::pre_tokenizers::PreTokenizerKind;
use crate::error::TextError;
use crate::spec::TokenizerSpec;

type Reader = fn(&Path) -> Result<TokenizerSpec, TextError>;

/// The files that may lie beside the weights. The first that does applies.
const FILES: [(&str, Reader); 3] = [
    ("tokenizer.json", json::read),
    ("tiktoken.model", tiktoken::read),
    (sentencepiece::FILE, sentencepiece::read),
];

/// Whether the checkpoint comes with a tokenizer, be it a usable one or not. A `tokenizer.model`
/// counts only if it can be read, because other formats have that name too.
pub fn has_tokenizer(checkpoint: &Checkpoint) -> bool {
    let counts = |(path, read): (PathBuf, Reader)| {
        !path.ends_with(sentencepiece::FILE) || read(&path).is_ok()
    };
    embedded(checkpoint).is_some() || beside(checkpoint).is_some_and(counts)
}

fn beside(checkpoint: &Checkpoint) -> Option<(PathBuf, Reader)> {
    let files = FILES.map(|(name, read)| (checkpoint.folder().join(name), read));
    files.into_iter().find(|(path, _)| path.symlink_metadata().is_ok())
}

/// The metadata of a GGUF that holds its own tokenizer.
pub(crate) fn embedded(checkpoint: &Checkpoint) -> Option<&GgufMetadata> {
    checkpoint.gguf().filter(|metadata| metadata.array_len(gguf::TOKENS).is_some())
}

pub(crate) fn read(checkpoint: &Checkpoint) -> Result<TokenizerSpec, TextError> {
    let tekken = checkpoint.folder().join("tekken.json");
    match (embedded(checkpoint), beside(checkpoint)) {
        (Some(metadata), _) => gguf::read(metadata),
        (None, Some((path, read))) => read(&path),
        (None, None) if tekken.exists() => Err(TextError::Tekken { path: tekken }),
        (None, None) => Err(TextError::NoTokenizer { path: checkpoint.files()[0].path.clone() }),
    }
}
