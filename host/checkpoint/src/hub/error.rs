//! What can go wrong between a model's name and its files, and what to do about each.

use std::io;
use std::path::{Path, PathBuf};

use forebay_shared::size::Size;

use crate::error::MERGE_ADAPTER;

/// Why a model could not be found or downloaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum HubError {
    #[error(
        "{0}: no such file or folder\n  \
         a model is a folder, a .safetensors or .gguf file, or a hub name such as owner/name"
    )]
    NoSuchPath(String),
    #[error(
        "{0} is not an address of the Hugging Face hub\n  \
         download the file and give its path, or set HF_ENDPOINT if this is a mirror"
    )]
    ForeignAddress(String),
    #[error(
        "{0} is not the address of a model, nor of a GGUF file or a folder in one\n  \
         give owner/name, owner/name:Q4_K_M or owner/name:file.gguf"
    )]
    NotAModelPage(String),
    #[error("the cache has several models called {model}; choose from:\n  {}", choices.join("\n  "))]
    SeveralOwners { model: String, choices: Vec<String> },
    #[error("there is no home folder to keep downloads in; set HF_HOME")]
    NoCache,
    #[error("{name} is not usable: {reason}")]
    Setting { name: &'static str, reason: String },
    #[error(
        "{model} is not whole in {}, and HF_HUB_OFFLINE forbids a download\n  \
         unset it, or give the path of a local copy",
        cache.display()
    )]
    Offline { model: String, cache: PathBuf },
    #[error(
        "{repo} is neither a local path nor a model that {endpoint} will serve (HTTP {status})\n  \
         check the spelling; for a private model, set HF_TOKEN to a token that may read it"
    )]
    NoSuchRepository { repo: String, endpoint: String, status: u16 },
    #[error(
        "{endpoint} has no revision {revision} of {repo}\n  \
         check the spelling of both; a revision is a branch, a tag or a commit"
    )]
    NoSuchRevision { repo: String, revision: String, endpoint: String },
    #[error(
        "{repo} is gated\n  \
         accept its terms at {endpoint}/{repo}, then set HF_TOKEN to a token of that account"
    )]
    Gated { repo: String, endpoint: String },
    #[error("{repo} has no {file}")]
    NoSuchFile { repo: String, file: String },
    #[error("{repo} has no weights that Forebay reads: safetensors with a config.json, or GGUF")]
    NoWeights { repo: String },
    #[error(
        "{repo} has {file}, a LoRA adapter, which Forebay does not apply\n  {MERGE_ADAPTER}\n  \
         to run weights that lie beside it as they are, download them and pass their file"
    )]
    Adapter { repo: String, file: &'static str },
    #[error("{model} does not name exactly one GGUF model; choose from:\n  {}", choices.join("\n  "))]
    Choose { model: String, choices: Vec<String> },
    #[error("refusing the file name {0:?}, which could lead out of the cache")]
    UnsafeName(String),
    #[error("{} is not an index of shards: {reason}", path.display())]
    BadIndex { path: PathBuf, reason: String },
    #[error("{url} gave an answer that makes no sense: {reason}")]
    BadAnswer { url: String, reason: String },
    #[error("{url} has {size}, and the limit for such a file is {max}\n  check the model's name")]
    TooLarge { url: String, size: Size, max: Size },
    #[error("{url} answered with HTTP {status}; try again later")]
    Status { url: String, status: u16 },
    #[error("cannot reach {url}: {reason}\n  check the network, or give the path of a local copy")]
    Unreachable { url: String, reason: String },
    #[error(
        "the download of {file} stopped at {done_bytes} of {total_bytes} bytes: {reason}\n  \
         run the command again to resume it"
    )]
    Interrupted { file: String, done_bytes: u64, total_bytes: u64, reason: String },
    #[error("{file} arrived damaged (hash {actual}, not {expected}) and was discarded; try again")]
    Damaged { file: String, expected: String, actual: String },
    #[error(
        "another process is downloading {file}, but has made no progress for {seconds} s\n  \
         end the process that holds {}",
        lock.display()
    )]
    Locked { file: String, lock: PathBuf, seconds: u64 },
    #[error(
        "{model} needs {needed} more on the disk, and {} has {free} free\n  \
         free some space, or set HF_HOME to a folder on a larger disk",
        folder.display()
    )]
    NoDiskSpace { model: String, folder: PathBuf, needed: Size, free: Size },
    #[error("cannot write {}: {cause}\n  HF_HOME chooses where downloads go", path.display())]
    Cache { path: PathBuf, cause: io::Error },
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot remove {}: {cause}", path.display())]
    Unremovable { path: PathBuf, cause: io::Error },
    #[error(
        "{0} is not a hub name, and this command works only on the hub cache\n  \
         give owner/name, owner/name:Q4_K_M or owner/name:file.gguf"
    )]
    NotAName(String),
    #[error("{model} is not in {}\n  `forebay list` shows what is", cache.display())]
    NotCached { model: String, cache: PathBuf },
    #[error(
        "the cached files of {model} are sound, but make no whole model\n  \
         `forebay pull {model}` gets the rest"
    )]
    NoWholeModel { model: String },
    #[error("HF_HUB_OFFLINE forbids a download\n  unset it; `forebay verify` needs no network")]
    OfflinePull,
    #[error(
        "another process is downloading a file of {repo}, so nothing was removed\n  \
         wait for it, or end the process that holds {}",
        lock.display()
    )]
    Busy { repo: String, lock: PathBuf },
}

impl HubError {
    /// For `map_err`: blames a file in the cache.
    pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Cache { path: path.into(), cause }
    }
}
