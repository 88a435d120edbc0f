//! What can be wrong with a tokenizer or a chat template, and what to do about each.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use forebay_checkpoint::CheckpointError;

const USE_IDS: &str = "--tokens takes token ids, and needs no tokenizer";
const USE_RAW: &str = "--raw sends the prompt as it is";

/// Why text could not be turned into tokens.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum TextError {
    #[error(
        "{} has no tokenizer\n  put the model's tokenizer.json beside its weights, or use a GGUF \
         of it; {USE_IDS}",
        path.display()
    )]
    NoTokenizer { path: PathBuf },
    #[error(
        "{}: Mistral's own tokenizer format is not supported\n  put a tokenizer.json and a \
         chat_template.jinja of this model beside it, or use a GGUF of the model; {USE_IDS}",
        path.display()
    )]
    Tekken { path: PathBuf },
    #[error("{}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: String },
    #[error("{}: the tokenizer is damaged: {reason}\n  download or copy it again", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{}: the tokenizer's {what} is not supported\n  {USE_IDS}", path.display())]
    Unsupported { path: PathBuf, what: String },
    #[error("the text could not be split into tokens: {reason}")]
    Encoding { reason: String },
    #[error("the prompt's tokens do not fit in a context of {max}\n  shorten the prompt")]
    TooManyTokens { max: usize },
    #[error(
        "{what} does not fit in the memory that is left for text\n  \
         shorten the text, or raise --memory"
    )]
    NoRoom { what: &'static str },
    #[error("this model has no chat template\n  {USE_RAW}")]
    NoChatTemplate,
    #[error("the chat template of {} failed: {reason}\n  {USE_RAW}", path.display())]
    Template { path: PathBuf, reason: String },
}

impl TextError {
    pub(crate) fn damaged(path: &Path, reason: impl Display) -> Self {
        Self::Damaged { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn unsupported(path: &Path, what: impl Display) -> Self {
        Self::Unsupported { path: path.into(), what: what.to_string() }
    }

    pub(crate) fn unreadable(error: CheckpointError) -> Self {
        Self::Unreadable { path: error.path, reason: error.reason.to_string() }
    }
}
