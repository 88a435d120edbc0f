//! Linux's own calls: memfd, direct I/O, futexes and huge pages. `posix.rs` has the same functions.

use std::fs::{self, File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::{io, ptr};

use forebay_shared::plan::BLOCK_BYTES;
use nix::fcntl::{AT_FDCWD, AtFlags, FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use nix::sys::statfs::{FsType, TMPFS_MAGIC, statfs};
use nix::unistd::linkat;

pub use crate::page_cache::drop_cached;

/// The name under which other runs find this one's memory.
pub const MEMORY_NAME: &str = "forebay";

/// Memory with no name in any file system, so that it needs no `/dev/shm` and leaves nothing.
pub(crate) fn anonymous_memory() -> io::Result<File> {
    Ok(memfd_create(MEMORY_NAME, MFdFlags::MFD_CLOEXEC)?.into())
}

/// The same, with the bytes that will be touched in its name, where other runs read them.
pub(crate) fn sparse_memory(used_bytes: u64) -> io::Result<File> {
    let name = format!("{MEMORY_NAME}:{used_bytes}");
    Ok(memfd_create(name.as_str(), MFdFlags::MFD_CLOEXEC)?.into())
}

/// A small file to read and write, with no name. It needs no folder.
pub fn anonymous_file() -> io::Result<File> {
    anonymous_memory()
}

/// A file in `folder` that never has a name.
pub fn unlinked_file(folder: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
    options.open(folder).or_else(|_| tempfile::tempfile_in(folder))
}

/// A file in `folder` that has no name until it is [linked](link). Not every file system has them.
pub(crate) fn linkable_file(folder: &Path) -> io::Result<File> {
    let file = OpenOptions::new().write(true).custom_flags(libc::O_TMPFILE).open(folder)?;
    fs::metadata(descriptor_path(&file)).map(|_| file)
}

/// Gives such a file a path that does not exist yet.
pub(crate) fn link(file: &File, path: &Path) -> io::Result<()> {
    let source = descriptor_path(file);
    Ok(linkat(AT_FDCWD, source.as_str(), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?)
}

/// Linking by this path needs no privilege, and `AT_EMPTY_PATH` does.
fn descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Whether files in `folder` take RAM.
pub fn is_in_memory(folder: &Path) -> bool {
    const RAMFS_MAGIC: FsType = FsType(0x8584_58f6_u32 as _);
    statfs(folder).is_ok_and(|found| [TMPFS_MAGIC, RAMFS_MAGIC].contains(&found.filesystem_type()))
}

/// Turns direct I/O (`O_DIRECT`) on, or uses the page cache with no read-ahead.
pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    if direct {
        turn_direct_on(file, direct_alignments(file))?;
    } else {
        set_direct_flag(file, false)?;
    }
    Ok(posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM)?)
}

/// ZFS reports its record size, 128 KiB, which only writes need. So an alignment that a block does
/// not meet is put to the test. One of 0 means that there is no direct I/O.
fn turn_direct_on(file: &File, alignments: Option<[u32; 2]>) -> io::Result<()> {
    set_direct_flag(file, true)?;
    if alignments.is_none_or(|it| suit_blocks(it) || (!it.contains(&0) && reads_one_block(file))) {
        return Ok(());
    }
    set_direct_flag(file, false)?;
    Err(io::ErrorKind::Unsupported.into())
}

fn set_direct_flag(file: &File, direct: bool) -> io::Result<()> {
    let mut flags = OFlag::from_bits_retain(fcntl(file, FcntlArg::F_GETFL)?);
    flags.set(OFlag::O_DIRECT, direct);
    fcntl(file, FcntlArg::F_SETFL(flags))?;
    Ok(())
}

/// Whether a read works whose offset, length and address are aligned to a block and to nothing larger.
/// A new file has nothing to read, so one that will be written, as the spill file is, never passes.
fn reads_one_block(file: &File) -> bool {
    const BLOCK: usize = BLOCK_BYTES as usize;
    let mut memory = vec![0; 4 * BLOCK];
    let start = memory.as_ptr().align_offset(2 * BLOCK) + BLOCK;
    file.read_at(&mut memory[start..][..BLOCK], BLOCK_BYTES).is_ok_and(|bytes| bytes > 0)
}

/// What direct I/O asks of addresses and of offsets, if the file system says (`STATX_DIOALIGN`, Linux
/// 6.1). It may accept `O_DIRECT` for a file that has none, and then fills the page cache in silence.
#[cfg(target_env = "gnu")]
fn direct_alignments(file: &File) -> Option<[u32; 2]> {
    let descriptor = file.as_raw_fd();
    let wanted = libc::STATX_DIOALIGN;
    // SAFETY: the record is all integers.
    let mut found: libc::statx = unsafe { std::mem::zeroed() };
    // SAFETY: the path is a C string, and the kernel writes one record.
    let status = unsafe {
        let path = c"".as_ptr();
        libc::syscall(
            libc::SYS_statx,
            descriptor,
            path,
            libc::AT_EMPTY_PATH,
            wanted,
            &raw mut found,
        )
    };
    (status == 0 && found.stx_mask & wanted != 0)
        .then_some([found.stx_dio_mem_align, found.stx_dio_offset_align])
}

/// `libc` has the record for glibc alone.
#[cfg(not(target_env = "gnu"))]
fn direct_alignments(_file: &File) -> Option<[u32; 2]> {
    None
}

/// Whether whole blocks meet these alignments.
fn suit_blocks(alignments: [u32; 2]) -> bool {
    alignments.into_iter().all(|bytes| BLOCK_BYTES.is_multiple_of(bytes.into()))
}

/// Whether [`die_with_parent`] does anything.
pub(crate) const DIES_WITH_PARENT: bool = true;

/// Has the kernel kill this process when the thread that started it ends. Async-signal-safe.
pub fn die_with_parent() -> io::Result<()> {
    Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)
}

/// Sleeps while `word` holds `value`.
pub fn park(word: &AtomicU32, value: u32) {
    futex(word, libc::FUTEX_WAIT, value);
}

/// Wakes every thread that is parked on `word`.
pub fn unpark(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, i32::MAX as u32);
}

fn futex(word: &AtomicU32, operation: libc::c_int, value: u32) {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    let no_timeout = ptr::null::<libc::timespec>();
    // SAFETY: `word` is a live, aligned 32-bit word, and these two operations only read it.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, no_timeout) };
}

/// Backs a huge-page-aligned range of shared memory with huge pages, where the kernel can.
///
/// Shared memory gets none by default, but `MADV_COLLAPSE` (Linux 6.1) does not ask that setting.
///
/// # Safety
/// The range lies in a shared, writable mapping.
pub unsafe fn use_huge_pages(start: *mut u8, bytes: usize) {
    const MADV_COLLAPSE: libc::c_int = 25;
    // With larger pages a huge one has 32 or 512 MiB.
    if crate::page_bytes() != crate::mapping::SMALLEST_PAGE_BYTES {
        return;
    }
    // SAFETY: neither call changes the contents. The first gives the second a page to start from.
    unsafe {
        libc::madvise(start.cast(), 1, libc::MADV_POPULATE_WRITE);
        libc::madvise(start.cast(), bytes, MADV_COLLAPSE);
    }
}

/// Returns the heap's free memory to the system.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has all threads share one heap. Each further arena of glibc's takes 64 MiB of address space.
pub fn use_one_malloc_arena() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` has no preconditions.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// The address space that this process has mapped.
pub(crate) fn mapped_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    Some(crate::procfs::number_after(&status, "VmSize:")? << 10)
}

/// What a process holds beside the device's memory: its heap, stacks and page tables. Its mapped code
/// is page cache, which the kernel hands out in large pieces when it is spare and takes back under a cap.
pub fn private_bytes(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let fields = ["RssAnon:", "VmPTE:"].into_iter();
    fields.map(|field| Some(crate::procfs::number_after(&status, field)? << 10)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn direct_reads_need_alignments_that_a_block_meets() {
        assert!(suit_blocks([4, 512]) && suit_blocks([4096, 4096]));
        assert!(!suit_blocks([0, 0]) && !suit_blocks([512, 16384]));
    }

    #[test]
    fn a_larger_alignment_is_settled_by_a_direct_read() {
        const ZFS: Option<[u32; 2]> = Some([4096, 128 << 10]);
        let is_direct = |file: &File, alignments| {
            let is_on = turn_direct_on(file, alignments).is_ok();
            let flags = OFlag::from_bits_retain(fcntl(file, FcntlArg::F_GETFL).unwrap());
            assert_eq!(flags.contains(OFlag::O_DIRECT), is_on);
            is_on
        };
        let program = std::env::current_exe().unwrap();
        let open = || File::open(&program).unwrap();
        assert_eq!(is_direct(&open(), ZFS), is_direct(&open(), Some([512, 512])));
        assert!(!is_direct(&open(), Some([0, 0])));
        assert!(!is_direct(&tempfile::tempfile().unwrap(), ZFS));

        let unreadable = tempfile::NamedTempFile::new().unwrap();
        fs::write(&unreadable, [1; 3 * BLOCK_BYTES as usize]).unwrap();
        assert!(!is_direct(&File::options().write(true).open(&unreadable).unwrap(), ZFS));
    }
}
