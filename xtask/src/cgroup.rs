//! Cgroups that limit memory and reads, v1 or v2: children of the one that this process is in,
//! removed when dropped.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::libc::{major, minor};

use crate::workspace;

const MOUNT: &str = "/sys/fs/cgroup";
const ADVICE: &str = "cannot make a memory cgroup; run as root, or on cgroup v2 as \
    `systemd-run --user --scope -p Delegate=yes cargo xtask ...`";

/// The names that differ between the two versions.
struct Interface {
    limit: &'static str,
    no_swap: &'static str,
    peak: &'static str,
    events: &'static str,
    anonymous: &'static str,
}

const V1: Interface = Interface {
    limit: "memory.limit_in_bytes",
    no_swap: "memory.swappiness",
    peak: "memory.max_usage_in_bytes",
    events: "memory.oom_control",
    anonymous: "rss",
};
const V2: Interface = Interface {
    limit: "memory.max",
    no_swap: "memory.swap.max",
    peak: "memory.peak",
    events: "memory.events",
    anonymous: "anon",
};

/// This process's own cgroup, made ready to have limited children.
pub struct Cgroups {
    folder: PathBuf,
    interface: &'static Interface,
    /// Where this process waits: a v2 cgroup cannot both hold processes and limit its children.
    shelter: Option<PathBuf>,
}

impl Cgroups {
    pub fn open() -> Result<Self> {
        let membership = fs::read_to_string("/proc/self/cgroup").context(ADVICE)?;
        let (folder, is_v1) = own_folder(&membership, "memory").context(ADVICE)?;
        let interface = if is_v1 { &V1 } else { &V2 };
        // A container may mount its own cgroup as the root.
        let folder =
            if is_v1 && !folder.exists() { Path::new(MOUNT).join("memory") } else { folder };
        let mut cgroups = Self { folder, interface, shelter: None };

        let controllers = cgroups.folder.join("cgroup.subtree_control");
        if !is_v1 && fs::write(&controllers, "+memory").is_err() {
            let shelter = cgroups.folder.join(unique_name());
            fs::create_dir(&shelter).context(ADVICE)?;
            fs::write(cgroups.shelter.insert(shelter).join("cgroup.procs"), "0").context(ADVICE)?;
            fs::write(&controllers, "+memory").context(ADVICE)?;
        }
        Ok(cgroups)
    }

    /// Fails unless a program can run in a child. In a container, the tree may be read-only.
    pub fn proven(self) -> Result<Self> {
        let cgroup = self.limited_to(64 << 20)?;
        workspace::run(&mut cgroup.enclose(&Command::new("true"))).context(ADVICE)?;
        cgroup.has_killed()?;
        drop(cgroup);
        Ok(self)
    }

    /// A new, empty cgroup of `bytes`, without swap.
    pub fn limited_to(&self, bytes: u64) -> Result<Cgroup<'_>> {
        let folder = self.folder.join(unique_name());
        fs::create_dir(&folder).context(ADVICE)?;
        let cgroup = Cgroup { folder, interface: self.interface, blkio: None };
        fs::write(cgroup.folder.join(self.interface.limit), bytes.to_string()).context(ADVICE)?;
        // A kernel without swap has no such file.
        let no_swap = cgroup.folder.join(self.interface.no_swap);
        if no_swap.exists() {
            fs::write(no_swap, "0").context(ADVICE)?;
        }
        Ok(cgroup)
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        if let Some(shelter) = &self.shelter {
            for controller in ["-memory", "-io"] {
                let _ = fs::write(self.folder.join("cgroup.subtree_control"), controller);
            }
            let _ = fs::write(self.folder.join("cgroup.procs"), "0");
            remove(shelter);
        }
    }
}

pub struct Cgroup<'a> {
    folder: PathBuf,
    interface: &'a Interface,
    /// In v1, reads are limited in a hierarchy of their own.
    blkio: Option<PathBuf>,
}

impl Cgroup<'_> {
    /// Holds reads from the disk under `file` to so many MB/s. The kernel adds no latency, and
    /// allows a short burst after a pause.
    pub fn reading(mut self, file: &Path, megabytes_per_second: Option<u64>) -> Result<Self> {
        const ADVICE: &str = "cannot limit a cgroup's reads; that needs the io controller";
        let Some(rate) = megabytes_per_second.map(|it| it * 1_000_000) else { return Ok(self) };
        let disk = device_number(file)?;
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let (file, rule) = match own_folder(&membership, "blkio").context(ADVICE)? {
            (parent, true) => {
                let folder = parent.join(unique_name());
                fs::create_dir(&folder).context(ADVICE)?;
                let folder = self.blkio.insert(folder);
                (folder.join("blkio.throttle.read_bps_device"), format!("{disk} {rate}"))
            }
            (_, false) => {
                let controllers = self.folder.with_file_name("cgroup.subtree_control");
                fs::write(controllers, "+io").context(ADVICE)?;
                (self.folder.join("io.max"), format!("{disk} rbps={rate}"))
            }
        };
        fs::write(file, rule).context(ADVICE)?;
        Ok(self)
    }

    /// The same program and arguments, inside this cgroup from its first instruction.
    pub fn enclose(&self, command: &Command) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"echo $$ > "$0" && echo $$ > "$1" && shift && exec "$@""#]);
        let folders = [&self.folder, self.blkio.as_ref().unwrap_or(&self.folder)];
        shell.args(folders.map(|folder| folder.join("cgroup.procs")));
        shell.arg(command.get_program()).args(command.get_args());
        shell
    }

    /// The most that it has held, with the page cache and the kernel's own memory.
    pub fn peak_bytes(&self) -> Result<u64> {
        Ok(self.read(self.interface.peak)?.trim().parse()?)
    }

    /// Heaps and stacks now.
    pub fn anonymous_bytes(&self) -> Result<u64> {
        self.field("memory.stat", self.interface.anonymous)
    }

    /// Whether the kernel has killed one of its processes for want of memory.
    pub fn has_killed(&self) -> Result<bool> {
        Ok(self.field(self.interface.events, "oom_kill")? > 0)
    }

    fn field(&self, file: &str, name: &str) -> Result<u64> {
        let text = self.read(file)?;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        Ok(value.with_context(|| format!("{file} has no {name}"))?.parse()?)
    }

    fn read(&self, file: &str) -> Result<String> {
        fs::read_to_string(self.folder.join(file)).with_context(|| format!("cannot read {file}"))
    }
}

impl Drop for Cgroup<'_> {
    fn drop(&mut self) {
        remove(&self.folder);
        self.blkio.iter().for_each(|folder| remove(folder));
    }
}

/// `MAJOR:MINOR` of the whole disk under `file`: a cgroup cannot limit a partition.
fn device_number(file: &Path) -> Result<String> {
    let device = file.metadata()?.dev() as nix::libc::dev_t;
    let folder = Path::new("/sys/dev/block").join(format!("{}:{}", major(device), minor(device)));
    let number = folder.join(if folder.join("partition").exists() { "../dev" } else { "dev" });
    let no_disk = || format!("{} is not on a block device", file.display());
    Ok(fs::read_to_string(number).with_context(no_disk)?.trim().into())
}

fn unique_name() -> String {
    static MADE: AtomicU32 = AtomicU32::new(0);
    format!("forebay-xtask-{}-{}", process::id(), MADE.fetch_add(1, Ordering::Relaxed))
}

/// Waits for the children of a killed process, which take a moment to leave.
fn remove(folder: &Path) {
    for _ in 0..100 {
        if fs::remove_dir(folder).is_ok() {
            return;
        }
        sleep(Duration::from_millis(50));
    }
    eprintln!("warning: could not remove {}", folder.display());
}

/// The folder of the cgroup for `controller` that `/proc/self/cgroup` names, and whether it is v1.
fn own_folder(membership: &str, controller: &str) -> Option<(PathBuf, bool)> {
    let path_of = |controller: &str| {
        membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let folder = Path::new(MOUNT).join(controller).join(path);
            controllers.split(',').any(|name| name == controller).then_some(folder)
        })
    };
    path_of(controller).map(|folder| (folder, true)).or_else(|| Some((path_of("")?, false)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_v1_memory_controller_wins_over_the_unified_tree() {
        let hybrid = "5:cpu,cpuacct:/a\n4:memory:/b/c\n0::/d\n";
        assert_eq!(own_folder(hybrid, "memory"), Some(("/sys/fs/cgroup/memory/b/c".into(), true)));
        assert_eq!(own_folder("0::/d\n", "memory"), Some(("/sys/fs/cgroup/d".into(), false)));
    }
}
