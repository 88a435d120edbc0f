//! What can be wrong with a checkpoint's files, in words that say what to do about it.

use std::io;
use std::path::{Path, PathBuf};

const FETCH_AGAIN: &str = "download or copy the file again";

/// How to make a model of an adapter.
pub(crate) const MERGE_ADAPTER: &str = "merge it into its base model, with PEFT's \
    `merge_and_unload` and `save_pretrained` or with `llama-export-lora`, and run the result";

/// A format error, and the file that has it.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct CheckpointError {
    /// The file or folder.
    pub path: PathBuf,
    /// What is wrong with it.
    pub reason: FormatError,
}

/// What is wrong with one file or folder.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum FormatError {
    #[error("no such file or folder")]
    Absent,
    #[error("this link points to {}, which does not exist\n  {FETCH_AGAIN}", target.display())]
    DanglingLink { target: PathBuf },
    #[error("not a regular file\n  weights are read in place, so they must be files on a disk")]
    NotRegular,
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error(
        "this folder has no .safetensors or .gguf file\n  pass the folder that has the weights"
    )]
    NoWeights,
    #[error("this folder has several models: {}\n  pass the file that you want", names.join(", "))]
    SeveralModels { names: Vec<String> },
    #[error(
        "a Git LFS pointer, not the file itself\n  \
         run `git lfs pull` in its repository, or pass the model's Hugging Face name"
    )]
    LfsPointer,
    #[error(
        "pickled PyTorch weights cannot be read in place\n  \
         save them as safetensors with transformers' `save_pretrained`"
    )]
    Pickle,
    #[error("holds a LoRA adapter, which Forebay does not apply\n  {MERGE_ADAPTER}")]
    Adapter,
    #[error(
        "a LoRA adapter, which Forebay does not apply\n  {MERGE_ADAPTER}\n  \
         to run weights that lie beside it as they are, pass their file and not the folder"
    )]
    AdapterInFolder,
    #[error("neither a safetensors nor a GGUF file\n  if it should be one, {FETCH_AGAIN}")]
    UnknownFormat,
    #[error("truncated: expected at least {expected} bytes, found {found}\n  {FETCH_AGAIN}")]
    Truncated { expected: u64, found: u64 },
    #[error(
        "changed after it was opened: it had {expected} bytes and now has {found}\n  \
         open the model again once nothing is writing to it"
    )]
    Changed { expected: u64, found: u64 },
    #[error("{found} {what} exceed the limit of {max}\n  if the file is damaged, {FETCH_AGAIN}")]
    OverLimit { what: &'static str, found: u64, max: u64 },
    #[error("not valid JSON: {0}\n  correct it, or {FETCH_AGAIN}")]
    Json(serde_json::Error),
    #[error("damaged header: {0}\n  {FETCH_AGAIN}")]
    Header(String),
    #[error("part {part} of {parts} is missing\n  download it into the same folder as the others")]
    MissingPart { part: usize, parts: usize },
    #[error(
        "expected part {part} of {parts}, but its header says otherwise\n  \
         download all the parts of one model again"
    )]
    WrongPart { part: usize, parts: usize },
    #[error(
        "one of {parts} parts, but its name does not lead to the others\n  \
         name them NAME-00001-of-{parts:05}.gguf and so on"
    )]
    RenamedPart { parts: usize },
    #[error("missing, and the shards beside it need it\n  download it into the same folder")]
    MissingIndex,
    #[error("names the shard {shard:?}, which is outside its folder\n  correct the index")]
    ShardOutsideFolder { shard: String },
    #[error(
        "the index puts tensor {tensor} in this shard, which does not have it\n  \
         download the index and the shards of one revision again"
    )]
    NotInShard { tensor: String },
    #[error(
        "GGUF version {version} is not supported, only little-endian versions 2 and 3\n  \
         convert the model again with a current llama.cpp"
    )]
    GgufVersion { version: u32 },
    #[error(
        "a big-endian GGUF file, and only little-endian ones are supported\n  \
         use the model's little-endian file"
    )]
    BigEndian,
    #[error(
        "too long: its header accounts for {expected} bytes, but it has {found}\n  {FETCH_AGAIN}"
    )]
    TooLong { expected: u64, found: u64 },
    #[error("metadata key {key} is not {expected}\n  convert the model again")]
    MetadataType { key: String, expected: &'static str },
    #[error(
        "tensor {tensor} has type {found}, which is not supported\n  \
         use a file whose types are among {supported}"
    )]
    UnsupportedType { tensor: String, found: String, supported: String },
}

impl FormatError {
    /// Names the file that has this error.
    pub fn at(self, path: &Path) -> CheckpointError {
        CheckpointError { path: path.to_owned(), reason: self }
    }
}

impl From<io::Error> for FormatError {
    fn from(error: io::Error) -> Self {
        Self::Unreadable(error)
    }
}
