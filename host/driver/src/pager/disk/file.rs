//! An open file, with direct I/O (`O_DIRECT`) for as long as its file system allows it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forebay_os::platform;

/// A file that pages lie in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileId {
    Weights(u32),
    Spill,
}

/// A file that bypasses the page cache for as long as its file system lets it.
#[derive(Debug)]
pub struct DiskFile {
    file: Arc<File>,
    /// The disk that it lies on.
    pub device: u64,
    is_direct: AtomicBool,
}

impl DiskFile {
    pub fn new(file: File, direct: bool) -> Arc<Self> {
        let is_direct = direct && platform::set_direct(&file, true).is_ok();
        if !is_direct {
            // This only turns read-ahead off, which would take memory outside the budget.
            let _ = platform::set_direct(&file, false);
        }
        let device = file.metadata().map_or(0, |metadata| metadata.dev());
        Arc::new(Self { file: Arc::new(file), device, is_direct: is_direct.into() })
    }

    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// Falls back to buffered I/O.
    pub fn stop_direct(&self) -> io::Result<()> {
        platform::set_direct(&self.file, false)?;
        self.is_direct.store(false, Ordering::Relaxed);
        Ok(())
    }

    pub fn is_direct(&self) -> bool {
        self.is_direct.load(Ordering::Relaxed)
    }
}
