//! Identifies a weight file, so that the pager can tell when it has changed since its header was read.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

/// A file that holds tensors.
#[derive(Clone, Debug)]
pub struct WeightFile {
    /// Where the pager opens it.
    pub path: PathBuf,
    /// Of the descriptor that the header was read from. Whoever opens `path` again compares.
    pub identity: FileIdentity,
}

impl WeightFile {
    /// The file that is at `path` now.
    pub fn at(path: impl Into<PathBuf>) -> io::Result<Self> {
        let path = path.into();
        Ok(Self { identity: FileIdentity::of(&fs::metadata(&path)?), path })
    }
}

/// Tells a file from one that has replaced it, and from itself after a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileIdentity {
    /// Its size.
    pub bytes: u64,
    /// The file system that holds it.
    pub device: u64,
    /// Its inode there.
    pub inode: u64,
    /// When it was last written, if the system says.
    pub modified: Option<SystemTime>,
}

impl FileIdentity {
    /// The identity of the file that has this `metadata`.
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            bytes: metadata.len(),
            device: metadata.dev(),
            inode: metadata.ino(),
            modified: metadata.modified().ok(),
        }
    }
}
