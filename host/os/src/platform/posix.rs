//! Plain POSIX in place of what `linux.rs` uses. The `posix` feature builds it on Linux too.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use nix::fcntl::OFlag;
use nix::sys::mman::{shm_open, shm_unlink};
use nix::sys::stat::Mode;

/// The start of the name that this run's memory has for a moment.
pub const MEMORY_NAME: &str = "forebay";

static PARKING: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());

/// Shared memory whose name is gone at once.
pub fn anonymous_memory() -> io::Result<File> {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let number = MADE.fetch_add(1, Ordering::Relaxed);
    let name = format!("/{MEMORY_NAME}-{}-{number}", std::process::id());
    let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL;
    let memory = shm_open(name.as_str(), flags, Mode::S_IRUSR | Mode::S_IWUSR)?;
    shm_unlink(name.as_str())?;
    Ok(memory.into())
}

/// The same: no other run sees how much of it will be touched.
pub(crate) fn sparse_memory(_used_bytes: u64) -> io::Result<File> {
    anonymous_memory()
}

/// A file in `folder` whose name is gone at once.
pub fn unlinked_file(folder: &Path) -> io::Result<File> {
    tempfile::tempfile_in(folder)
}

/// POSIX has no file that gets its first name later.
pub(crate) fn linkable_file(_folder: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

/// So there is none to link.
pub(crate) fn link(_file: &File, _path: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// POSIX cannot tell whether files take RAM.
pub fn is_in_memory(_folder: &Path) -> bool {
    false
}

/// Turns direct I/O on or off. Only macOS has it here, as `F_NOCACHE`.
pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    #[cfg(target_os = "macos")]
    {
        use std::os::fd::AsRawFd;
        // SAFETY: `F_NOCACHE` takes an integer, and the descriptor is open.
        let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_NOCACHE, i32::from(direct)) };
        Ok(nix::errno::Errno::result(status).map(drop)?)
    }
    #[cfg(not(target_os = "macos"))]
    {
        use nix::fcntl::PosixFadviseAdvice::POSIX_FADV_RANDOM;
        use nix::fcntl::posix_fadvise;
        posix_fadvise(file, 0, 0, POSIX_FADV_RANDOM)?;
        if direct { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
    }
}

/// Drops a clean range of a file from the page cache.
#[cfg_attr(target_os = "macos", allow(unused_variables))]
pub fn drop_cached(file: &File, offset: u64, bytes: u64) {
    #[cfg(not(target_os = "macos"))]
    {
        use nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED;
        use nix::fcntl::posix_fadvise;
        // It is advice: a refusal leaves pages that the kernel can still reclaim.
        let _ = posix_fadvise(file, offset as _, bytes as _, POSIX_FADV_DONTNEED);
    }
}

/// Whether [`die_with_parent`] does anything.
pub(crate) const DIES_WITH_PARENT: bool = false;

/// POSIX has no such thing.
pub fn die_with_parent() -> io::Result<()> {
    Ok(())
}

/// Sleeps while `word` holds `value`.
pub fn park(word: &AtomicU32, value: u32) {
    let lock = PARKING.0.lock().unwrap_or_else(PoisonError::into_inner);
    if word.load(Ordering::SeqCst) == value {
        drop(PARKING.1.wait(lock));
    }
}

/// Wakes every parked thread.
pub fn unpark(_word: &AtomicU32) {
    drop(PARKING.0.lock());
    PARKING.1.notify_all();
}

/// POSIX has no huge pages.
///
/// # Safety
/// As on Linux.
pub unsafe fn use_huge_pages(_start: *mut u8, _bytes: usize) {}

/// POSIX has no way to shrink the heap.
pub fn trim_heap() {}

/// POSIX has no settings for the heap.
pub fn use_one_malloc_arena() {}

/// POSIX cannot tell what a process has mapped.
pub(crate) fn mapped_bytes() -> Option<u64> {
    None
}

/// The most that this process has held, the device's memory included. Others cannot be asked.
pub fn private_bytes(process: u32) -> Option<u64> {
    use nix::sys::resource::{UsageWho, getrusage};
    let usage = getrusage(UsageWho::RUSAGE_SELF).ok().filter(|_| process == std::process::id())?;
    Some(usage.max_rss() as u64 * if cfg!(target_os = "macos") { 1 } else { 1024 })
}
