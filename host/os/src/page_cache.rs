//! Keeps files that pass through once out of the page cache, which counts against a memory cgroup.

use std::fs::File;
use std::io;

/// Writes `file` to the disk, then drops its cached pages. The kernel keeps dirty ones.
pub fn sync_and_drop(file: &File) -> io::Result<()> {
    file.sync_data()?;
    #[cfg(target_os = "linux")]
    nix::fcntl::posix_fadvise(file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    Ok(())
}
