//! Finds a checkpoint's tokenizer and reads it: from GGUF metadata, `tokenizer.json` or
//! `tiktoken.model`.

mod gguf;
mod json;
mod json_tables;
mod pre_tokenizers;
mod tiktoken;

use std::path::{Path, PathBuf};

use forebay_checkpoint::{Checkpoint, GgufMetadata};

pub(crate) use self::pre_tokenizers::GPT2 as GPT2_PATTERN;
#[cfg(test)]
pub(crate) use self::pre_tokenizers::PreTokenizerKind;
use crate::error::TextError;
use crate::spec::TokenizerSpec;

type Reader = fn(&Path) -> Result<TokenizerSpec, TextError>;

/// The files that may lie beside the weights. The first that does applies.
const FILES: [(&str, Reader); 2] =
    [("tokenizer.json", json::read), ("tiktoken.model", tiktoken::read)];

/// Whether the checkpoint comes with a tokenizer, be it a usable one or not.
pub fn has_tokenizer(checkpoint: &Checkpoint) -> bool {
    embedded(checkpoint).is_some() || beside(checkpoint).is_some()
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
    match (embedded(checkpoint), beside(checkpoint)) {
        (Some(metadata), _) => gguf::read(metadata),
        (None, Some((path, read))) => read(&path),
        (None, None) => Err(TextError::NoTokenizer { path: checkpoint.files()[0].path.clone() }),
    }
}
