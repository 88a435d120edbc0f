//! Identifies a weight file, so that the pager can tell when it has changed since its header was read.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

/// A file that holds tensors.
#[derive(Clone, Debug)]
pub struct WeightFile {
    pub path: PathBuf,
    /// Of the descriptor that the header was read from. Whoever opens `path` again compares.
    pub identity: FileIdentity,
}

/// Tells a file from one that has replaced it, and from itself after a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileIdentity {
    pub bytes: u64,
    pub device: u64,
    pub inode: u64,
    pub modified: Option<SystemTime>,
}

impl FileIdentity {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            bytes: metadata.len(),
            device: metadata.dev(),
            inode: metadata.ino(),
            modified: metadata.modified().ok(),
        }
    }
}
