//! macOS's own calls, where plain POSIX has none. The names in the comments are XNU's man pages and
//! headers.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::LazyLock;
use std::{io, ptr};

use nix::errno::Errno;
use nix::sys::statfs::statfs;

unsafe extern "C" {
    safe fn mach_host_self() -> libc::mach_port_t;
    fn malloc_zone_pressure_relief(zone: *mut c_void, goal: usize) -> usize;
}

/// Whether files in `folder` take RAM.
pub fn is_in_memory(folder: &Path) -> bool {
    statfs(folder).is_ok_and(|found| found.filesystem_type_name() == "tmpfs")
}

/// Turns direct I/O (`F_NOCACHE`) on or off, and read-ahead off. See fcntl(2).
pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    for (command, value) in [(libc::F_NOCACHE, c_int::from(direct)), (libc::F_RDAHEAD, 0)] {
        // SAFETY: both commands take an integer, and the descriptor is open.
        Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, value) })?;
    }
    Ok(())
}

/// macOS has no `posix_fadvise`, and no cgroup that the page cache would count against.
pub fn drop_cached(_file: &File, _offset: u64, _bytes: u64) {}

/// Returns the heap's free memory to the system.
pub fn trim_heap() {
    // SAFETY: a null zone means all zones, and a goal of 0 as much as possible.
    unsafe { malloc_zone_pressure_relief(ptr::null_mut(), 0) };
}

/// Free, purgeable and file-backed pages: those that can be had with no compression and no swap. See
/// `mach/vm_statistics.h`.
pub(crate) fn free_memory() -> Option<u64> {
    // Each call adds a reference to the port.
    static HOST: LazyLock<libc::mach_port_t> = LazyLock::new(|| mach_host_self());
    // SAFETY: the record is all integers.
    let mut pages: libc::vm_statistics64 = unsafe { std::mem::zeroed() };
    let mut words = libc::HOST_VM_INFO64_COUNT;
    // SAFETY: the kernel writes at most `words` words, which is the record's size.
    let status = unsafe {
        libc::host_statistics64(
            *HOST,
            libc::HOST_VM_INFO64,
            (&raw mut pages).cast(),
            &raw mut words,
        )
    };
    // Pages that were read ahead count as free, and as file-backed too.
    let free = pages.free_count.saturating_sub(pages.speculative_count);
    let counts = [free, pages.purgeable_count, pages.external_page_count].map(u64::from);
    (status == libc::KERN_SUCCESS).then(|| counts.iter().sum::<u64>() * crate::page_bytes())
}

/// The physical cores of the fastest kind. A parallel-for would wait for an efficiency core. An older
/// system names no kinds.
pub(crate) fn performance_cores() -> Option<usize> {
    count(c"hw.perflevel0.physicalcpu").or_else(|| count(c"hw.physicalcpu"))
}

/// A 32-bit value of sysctlbyname(3), if it is there and above 0.
fn count(name: &CStr) -> Option<usize> {
    let mut value: c_int = 0;
    let mut bytes = size_of_val(&value);
    let out = (&raw mut value).cast();
    // SAFETY: the kernel writes at most `bytes` bytes, and is given no new value.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), out, &raw mut bytes, ptr::null_mut(), 0) };
    usize::try_from(value).ok().filter(|&count| status == 0 && count > 0)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn sysctl(name: &str) -> Option<u64> {
        let output = Command::new("/usr/sbin/sysctl").args(["-n", name]).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().parse().ok()
    }

    #[test]
    fn cores_and_memory_agree_with_the_sysctl_command() {
        let cores = sysctl("hw.perflevel0.physicalcpu").or_else(|| sysctl("hw.physicalcpu"));
        assert_eq!(performance_cores().unwrap() as u64, cores.unwrap());
        assert!((1..sysctl("hw.memsize").unwrap()).contains(&free_memory().unwrap()));
    }
}
