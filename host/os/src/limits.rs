//! What this process may use: free memory, inside its cgroup too, and physical cores.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crate::platform::MEMORY_NAME;
use crate::procfs::number_after;
use crate::ulimit::{self, Ulimit};

/// The physical cores that the affinity mask and the CPU quota allow. On macOS, the performance cores.
pub fn physical_cores() -> usize {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    #[cfg(target_os = "macos")]
    if let Some(cores) = crate::platform::performance_cores() {
        return cores.min(allowed);
    }
    let siblings =
        |cpu: fs::DirEntry| fs::read(cpu.path().join("topology/thread_siblings_list")).ok();
    let cpus = fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    match cpus.filter_map(siblings).collect::<BTreeSet<_>>().len() {
        0 => allowed,
        cores => cores.min(allowed),
    }
}

/// Keeps other runs from measuring free memory until this one has created its own.
#[derive(Debug)]
pub struct FreeMemoryLock(#[expect(dead_code, reason = "closing it unlocks")] Option<File>);

impl FreeMemoryLock {
    /// A lock on a file that is always there leaves nothing behind. It is only advisory, so the
    /// wait for it is short.
    pub fn acquire() -> Self {
        let file = File::open("/proc/meminfo").ok();
        for _ in 0..300 {
            match file.as_ref().map(File::try_lock) {
                Some(Err(fs::TryLockError::WouldBlock)) => thread::sleep(Duration::from_millis(10)),
                _ => break,
            }
        }
        Self(file)
    }
}

/// Memory that is neither in use nor reserved by another run, and that `ulimit -v` lets this process
/// map. The page cache counts as free.
pub fn free_memory() -> Option<u64> {
    let free = free_memory_under(Path::new("/"));
    #[cfg(target_os = "macos")]
    let free = free.or_else(crate::platform::free_memory);
    let free = free.or_else(|| {
        // Nothing says what is free, so take half of what there is.
        // SAFETY: `sysconf` has no preconditions.
        let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
        Some(u64::try_from(pages).ok()? * crate::page_bytes() / 2)
    })?;
    Some(ulimit::free_address_space().map_or(free, |mappable| mappable.min(free)))
}

fn free_memory_under(root: &Path) -> Option<u64> {
    let untouched_reservations = untouched_reservations(root);
    let reserved_in = |group: Option<&Path>| -> u64 {
        let inside = |(_, own): &&(u64, Option<Cgroup>)| {
            group.is_none_or(|group| own.as_ref().is_some_and(|own| own.folder.starts_with(group)))
        };
        untouched_reservations.iter().filter(inside).map(|(bytes, _)| bytes).sum()
    };
    let meminfo = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let machine =
        (number_after(&meminfo, "MemAvailable:")? << 10).saturating_sub(reserved_in(None));
    let cgroup = Cgroup::of(root, &root.join("proc/self"));
    let headrooms = cgroup.iter().flat_map(Cgroup::headrooms);
    Some(
        headrooms
            .map(|(group, room)| room.saturating_sub(reserved_in(Some(group))))
            .fold(machine, u64::min),
    )
}

/// For each other run, the part of its memory that it has created and not yet touched.
fn untouched_reservations(root: &Path) -> Vec<(u64, Option<Cgroup>)> {
    let mut found = BTreeMap::new();
    let entries = |folder: PathBuf| {
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    let is_process = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes()[0].is_ascii_digit())
    };
    for process in entries(root.join("proc")).filter(is_process) {
        for descriptor in entries(process.join("fd")) {
            if let Some(limit) = fs::read_link(&descriptor).ok().and_then(|it| touch_limit(&it))
                && let Ok(memory) = fs::metadata(&descriptor)
            {
                let untouched = memory.len().min(limit).saturating_sub(512 * memory.blocks());
                found.insert(memory.ino(), (untouched, Cgroup::of(root, &process)));
            }
        }
    }
    found.into_values().collect()
}

/// If a descriptor with this target is a run's memory, the most bytes of it that will be touched.
fn touch_limit(target: &Path) -> Option<u64> {
    let name = target.to_str()?.strip_prefix("/memfd:")?.strip_suffix(" (deleted)")?;
    match name.strip_prefix(MEMORY_NAME)? {
        "" => Some(u64::MAX),
        sparse => sparse.strip_prefix(':')?.parse().ok(),
    }
}

/// The memory cgroup of a process.
struct Cgroup {
    mount: PathBuf,
    folder: PathBuf,
    is_v1: bool,
}

impl Cgroup {
    fn of(root: &Path, process: &Path) -> Option<Self> {
        let text = fs::read_to_string(process.join("cgroup")).ok()?;
        let path_for = |controller: &str| {
            let mut lines = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            lines
                .find(|(names, _)| names.split(',').any(|name| name == controller))
                .map(|line| line.1)
        };
        let (path, is_v1) = path_for("memory")
            .map(|path| (path, true))
            .or(path_for("").map(|path| (path, false)))?;
        let mount = root.join(if is_v1 { "sys/fs/cgroup/memory" } else { "sys/fs/cgroup" });
        Some(Self { folder: mount.join(path.trim_start_matches('/')), mount, is_v1 })
    }

    /// The headroom under each limit from this cgroup up. In a container the path may not exist, and
    /// the mount itself holds the limit.
    fn headrooms(&self) -> impl Iterator<Item = (&Path, u64)> {
        // Above `memory.high` the kernel kills nothing, but throttles a run to a crawl.
        let limits: &[&str] =
            if self.is_v1 { &["memory.limit_in_bytes"] } else { &["memory.max", "memory.high"] };
        let usage = if self.is_v1 { "memory.usage_in_bytes" } else { "memory.current" };
        let prefix = if self.is_v1 { "total_" } else { "" };
        let folders = self.folder.ancestors().take_while(|folder| folder.starts_with(&self.mount));
        folders.filter_map(move |folder| {
            let read = |name| fs::read_to_string(folder.join(name)).ok();
            let number = |name| read(name)?.trim().parse::<u64>().ok();
            let statistics = read("memory.stat").unwrap_or_default();
            let cached =
                |list| number_after(&statistics, &format!("{prefix}{list}_file")).unwrap_or(0);
            let used = number(usage)?.saturating_sub(cached("active") + cached("inactive"));
            let limit = limits.iter().filter_map(|&limit| number(limit)).min()?;
            Some((folder, limit.saturating_sub(used)))
        })
    }
}

/// What a user may still write to the file system of `folder`, if that says.
#[allow(clippy::useless_conversion, reason = "the types differ between systems")]
pub fn free_disk(folder: &Path) -> Option<u64> {
    // Some network and user-space file systems report no blocks at all.
    let disk = nix::sys::statvfs::statvfs(folder).ok().filter(|disk| disk.blocks() > 0)?;
    Some(u64::from(disk.blocks_available()).saturating_mul(disk.fragment_size().into()))
}

/// The most descriptors that this process may have.
pub fn open_files() -> usize {
    Ulimit::OpenFiles.get().and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// The descriptors that this process may still open.
pub fn free_descriptors() -> usize {
    /// For a system that does not list them.
    const ASSUMED_OPEN: usize = 64;
    let listing = fs::read_dir("/proc/self/fd").or_else(|_| fs::read_dir("/dev/fd"));
    open_files().saturating_sub(listing.map_or(ASSUMED_OPEN, Iterator::count))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn free_mib(cgroup: &str, files: &[(&str, String)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        let machine = [
            ("proc/meminfo", "MemTotal: 8388608 kB\nMemAvailable:    1048576 kB\n".to_owned()),
            ("proc/self/cgroup", cgroup.to_owned()),
        ];
        for (name, text) in machine.iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        free_memory_under(root.path()).unwrap() / MIB
    }

    #[test]
    fn a_cgroup_without_a_limit_leaves_what_the_machine_has() {
        let files = [
            ("sys/fs/cgroup/a/memory.max", "max\n".into()),
            ("sys/fs/cgroup/a/memory.current", "5\n".into()),
        ];
        assert_eq!(free_mib("0::/a\n", &files), 1024);
    }

    #[test]
    fn a_throttle_counts_as_a_limit() {
        let files = [
            ("sys/fs/cgroup/a/memory.max", "max\n".into()),
            ("sys/fs/cgroup/a/memory.high", (256 * MIB).to_string()),
            ("sys/fs/cgroup/a/memory.current", (6 * MIB).to_string()),
        ];
        assert_eq!(free_mib("0::/a\n", &files), 250);
    }

    #[test]
    fn page_cache_counts_as_free_under_the_limit_of_an_ancestor() {
        let files = [
            ("sys/fs/cgroup/a/memory.max", (256 * MIB).to_string()),
            ("sys/fs/cgroup/a/memory.current", (250 * MIB).to_string()),
            (
                "sys/fs/cgroup/a/memory.stat",
                format!("inactive_file {}\nactive_file {}\n", 200 * MIB, 40 * MIB),
            ),
        ];
        assert_eq!(free_mib("0::/a/b\n", &files), 246);
    }

    #[test]
    fn a_container_finds_its_v1_limit_at_the_mount() {
        let files = [
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", (256 * MIB).to_string()),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", (100 * MIB).to_string()),
            (
                "sys/fs/cgroup/memory/memory.stat",
                format!("inactive_file 0\ntotal_inactive_file {}\n", 60 * MIB),
            ),
        ];
        assert_eq!(free_mib("5:cpu,cpuacct:/x\n4:memory:/docker/1\n0::/\n", &files), 216);
    }

    #[cfg(all(target_os = "linux", not(feature = "posix")))]
    #[test]
    fn memory_that_a_run_has_yet_to_touch_is_not_free() {
        let bytes = 123 * MIB + crate::page_bytes();
        let _memory = crate::SharedMemory::new(bytes).unwrap();
        assert!(
            untouched_reservations(Path::new("/")).iter().any(|(reserved, _)| *reserved == bytes)
        );
    }

    #[cfg(all(target_os = "linux", not(feature = "posix")))]
    #[test]
    fn sparse_memory_reserves_only_what_will_be_touched() {
        let bytes = 2049 * MIB;
        let used_bytes = 77 * MIB + 4096;
        let _memory = crate::SharedMemory::sparse(bytes, used_bytes).unwrap();
        let reservations = untouched_reservations(Path::new("/"));
        assert!(reservations.iter().any(|(reserved, _)| *reserved == used_bytes));
        assert!(reservations.iter().all(|(reserved, _)| *reserved != bytes));
    }
}
