//! Plain POSIX in place of what `linux.rs` uses, with `macos.rs` where that system has more. The
//! `posix` feature builds it on Linux too.

#[cfg(target_os = "macos")]
mod macos;

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use nix::fcntl::OFlag;
use nix::sys::mman::{shm_open, shm_unlink};
use nix::sys::stat::Mode;

#[cfg(target_os = "macos")]
pub use self::macos::{drop_cached, is_in_memory, set_direct, trim_heap};
#[cfg(target_os = "macos")]
pub(crate) use self::macos::{free_memory, performance_cores};
#[cfg(not(target_os = "macos"))]
pub use crate::page_cache::drop_cached;

/// The start of the name that this run's memory has for a moment.
pub const MEMORY_NAME: &str = "forebay";

static PARKING: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());

/// Shared memory whose name is gone at once. macOS takes a name of at most 31 bytes, lets it be sized
/// once and to whole pages, and refuses `read` and `write`.
pub(crate) fn anonymous_memory() -> io::Result<File> {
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

/// A small file to read and write, with no name.
pub fn anonymous_file() -> io::Result<File> {
    tempfile::tempfile()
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
#[cfg(not(target_os = "macos"))]
pub fn is_in_memory(_folder: &Path) -> bool {
    false
}

/// POSIX has no direct I/O, so this only turns read-ahead off.
#[cfg(not(target_os = "macos"))]
pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    nix::fcntl::posix_fadvise(file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_RANDOM)?;
    if direct { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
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
#[cfg(not(target_os = "macos"))]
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
