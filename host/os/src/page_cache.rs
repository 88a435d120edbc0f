//! Keeps files that pass through once out of the page cache, which counts against a memory cgroup.

use std::fs::File;
use std::io::{self, Write};

/// Dirty pages count against a cgroup, and cannot be reclaimed until they are written.
const MAX_DIRTY_BYTES: usize = 1 << 20;

/// Writes `file` to the disk, then drops its cached pages. The kernel keeps dirty ones.
pub fn sync_and_drop(file: &File) -> io::Result<()> {
    file.sync_data()?;
    #[cfg(target_os = "linux")]
    nix::fcntl::posix_fadvise(file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    Ok(())
}

/// Drops a clean range of a file from the page cache. With 0 `bytes` the range reaches the file's end.
#[cfg(not(target_os = "macos"))]
pub fn drop_cached(file: &File, offset: u64, bytes: u64) {
    use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
    // The kernel keeps a page that lies partly outside the range, and a block may be less than a page.
    let page = crate::page_bytes();
    let start = offset / page * page;
    let bytes = if bytes == 0 { 0 } else { (offset + bytes).next_multiple_of(page) - start };
    // It is advice: a refusal leaves pages that the kernel can still reclaim.
    let _ = posix_fadvise(file, start as _, bytes as _, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
}

/// Writes to a file, and keeps at most 1 MiB of that in the page cache.
#[derive(Debug)]
pub struct UncachedWriter {
    file: File,
    /// `None` for a pipe or a device, which has no pages.
    dirty_bytes: Option<usize>,
}

impl UncachedWriter {
    /// `file` may be a pipe or a device too.
    pub fn new(file: File) -> Self {
        let is_regular = file.metadata().is_ok_and(|found| found.is_file());
        Self { file, dirty_bytes: is_regular.then_some(0) }
    }

    /// The file that it writes.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Puts all that was written on the disk.
    pub fn sync(&mut self) -> io::Result<()> {
        let Some(dirty_bytes) = &mut self.dirty_bytes else { return Ok(()) };
        *dirty_bytes = 0;
        sync_and_drop(&self.file)
    }
}

impl Write for UncachedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(dirty_bytes) = &mut self.dirty_bytes else { return self.file.write(bytes) };
        let written = self.file.write(&bytes[..bytes.len().min(MAX_DIRTY_BYTES - *dirty_bytes)])?;
        *dirty_bytes += written;
        if *dirty_bytes == MAX_DIRTY_BYTES {
            self.sync()?;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
