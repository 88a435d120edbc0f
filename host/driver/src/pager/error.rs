//! How paging can fail.

use std::io;
use std::path::PathBuf;

/// Why a page could not be read or written back.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum PagerError {
    #[error("could not open {}: {source}", .path.display())]
    Open { path: PathBuf, source: io::Error },
    #[error("could not read {} at byte {offset}: {source}", .path.display())]
    Read { path: PathBuf, offset: u64, source: io::Error },
    #[error(
        "{} was cut short while in use: it should have {expected} bytes, and has {actual}\nrestore it, and run again",
        .path.display()
    )]
    Truncated { path: PathBuf, expected: u64, actual: u64 },
    #[error("{} changed while in use\nlet whatever writes it finish, and run again", .path.display())]
    Changed { path: PathBuf },
    #[error(
        "could not spill the KV cache to {}: {source}\nfree some space there, name another --spill-dir, or try a smaller --context",
        .folder.display()
    )]
    Spill { folder: PathBuf, source: io::Error },
    #[error("{} is kept in RAM, so spilling there would break the memory cap\nname a folder on a disk with --spill-dir", .folder.display())]
    SpillInMemory { folder: PathBuf },
    #[error("FOREBAY_READER is `{0}`\nuse io-uring, threads or buffered")]
    UnknownReader(String),
    #[error("could not set up {what}: {source}")]
    Setup { what: &'static str, source: io::Error },
    #[error("the disk has not answered for {0} s")]
    Stalled(u64),
}
