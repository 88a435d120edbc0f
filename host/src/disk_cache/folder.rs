//! Keeps the cache's folder within its size, by evicting the least recently used entries (LRU).
//!
//! An entry's modification time is that of its last use. Processes that share the folder keep one
//! count of its bytes in a *ledger* file, whose lock they hold only to evict and to name a finished
//! entry. The count may be too high, after a crash or a removal, and a scan then corrects it.

use std::collections::BinaryHeap;
use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use forebay_os::PendingFile;
use forebay_os::ulimit::Ulimit;

use super::key::Key;

const LEDGER: &str = "forebay-prefix-cache.lock";
/// A file counts as whole blocks of this size, as it does on the disk.
const DISK_BLOCK_BYTES: u64 = 4096;
/// Bounds the time of a scan, where entries are tiny.
const MAX_FILES: u64 = 1 << 16;
/// The oldest entries that one scan remembers.
const MAX_VICTIMS: usize = 2048;
/// An eviction frees one part in this many beyond what is needed, so that scans are rare.
const SLACK_SHARE: u64 = 16;
/// A process that is suspended while it holds the lock must not stop the others.
const LOCK_POLLS: u32 = 1000;
const LOCK_POLL: Duration = Duration::from_millis(2);

/// The heap that a scan takes.
pub(super) const SCAN_BYTES: usize = (MAX_VICTIMS + 1) * size_of::<Victim>();

pub(super) struct Folder {
    path: PathBuf,
    limit: Usage,
}

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    bytes: u64,
    files: u64,
}

/// Ordered by age, the oldest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Victim {
    used_at: SystemTime,
    key: Key,
    bytes: u64,
}

/// The ledger's file, locked until it is dropped.
struct Ledger(File);

impl Usage {
    fn of_file(bytes: u64) -> Self {
        Self { bytes: bytes.next_multiple_of(DISK_BLOCK_BYTES), files: 1 }
    }

    fn plus(self, other: Self) -> Self {
        let bytes = self.bytes.saturating_add(other.bytes);
        Self { bytes, files: self.files.saturating_add(other.files) }
    }

    fn minus(self, other: Self) -> Self {
        let bytes = self.bytes.saturating_sub(other.bytes);
        Self { bytes, files: self.files.saturating_sub(other.files) }
    }

    fn fits(self, limit: Self) -> bool {
        self.bytes <= limit.bytes && self.files <= limit.files
    }
}

impl Folder {
    pub fn new(path: PathBuf, max_bytes: u64) -> Self {
        Self { path, limit: Usage { bytes: max_bytes, files: MAX_FILES } }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn max_bytes(&self) -> u64 {
        self.limit.bytes
    }

    pub fn path_of(&self, key: Key) -> PathBuf {
        self.path.join(key.to_string())
    }

    /// Makes it, for its owner alone, unless it exists.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    /// Counts the entries anew, and evicts what is beyond the size.
    pub fn trim(&self) -> io::Result<()> {
        let ledger = self.lock()?;
        ledger.write(self.evict(Usage::default(), SystemTime::now())?)
    }

    /// A private file without a name yet, for an entry of this size.
    pub fn begin(&self, key: Key, bytes: u64) -> io::Result<PendingFile> {
        // The write would raise SIGXFSZ, which kills a program by default.
        if Ulimit::FileSize.get().is_some_and(|limit| bytes > limit) {
            return Err(io::Error::other(Ulimit::FileSize.to_string()));
        }
        // Removing the folder is the way to clear the cache, also of a running server.
        self.create()?;
        let pending = PendingFile::create(&self.path_of(key))?;
        pending.file().set_permissions(Permissions::from_mode(0o600))?;
        Ok(pending)
    }

    /// Gives the file its name, if evicting entries that were last used before `used_at` makes
    /// room for it. Returns whether it did.
    pub fn commit(&self, key: Key, pending: PendingFile, used_at: SystemTime) -> io::Result<bool> {
        pending.file().set_modified(used_at)?;
        let new = Usage::of_file(pending.file().metadata()?.len());
        if !new.fits(self.limit) {
            return Ok(false);
        }
        let ledger = self.lock()?;
        self.remove(key);
        let used = match ledger.read() {
            Some(used) if used.plus(new).fits(self.limit) => used,
            _ => self.evict(new, used_at)?,
        };
        let has_room = used.plus(new).fits(self.limit);
        ledger.write(if has_room { used.plus(new) } else { used })?;
        if has_room {
            pending.commit()?;
        }
        Ok(has_room)
    }

    /// What cannot be removed is found again, and then costs the same.
    pub fn remove(&self, key: Key) {
        let path = self.path_of(key);
        if fs::symlink_metadata(&path).is_ok_and(|found| found.is_file()) {
            let _ = fs::remove_file(path);
        }
    }

    /// If `new` does not fit, evicts entries that were last used before `used_at`. Returns what the
    /// others take.
    fn evict(&self, new: Usage, used_at: SystemTime) -> io::Result<Usage> {
        let Usage { bytes, files } = self.limit;
        let slack = Usage { bytes: bytes / SLACK_SHARE, files: files / SLACK_SHARE };
        loop {
            let (mut used, victims) = self.scan(used_at)?;
            if used.plus(new).fits(self.limit) || victims.is_empty() {
                return Ok(used);
            }
            for Victim { key, bytes, .. } in victims {
                match fs::remove_file(self.path_of(key)) {
                    Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                    _ => used = used.minus(Usage::of_file(bytes)),
                }
                if used.plus(new).plus(slack).fits(self.limit) {
                    return Ok(used);
                }
            }
        }
    }

    /// What all entries take, and the oldest of those that were last used before `used_at`. Only a
    /// regular file with a key's name is an entry.
    fn scan(&self, used_at: SystemTime) -> io::Result<(Usage, Vec<Victim>)> {
        let mut used = Usage::default();
        let mut oldest = BinaryHeap::with_capacity(MAX_VICTIMS + 1);
        for file in fs::read_dir(&self.path)? {
            let file = file?;
            let Some(key) = file.file_name().to_str().and_then(Key::from_file_name) else {
                continue;
            };
            let Some(found) = file.metadata().ok().filter(Metadata::is_file) else { continue };
            used = used.plus(Usage::of_file(found.len()));
            let victim = Victim { used_at: last_use(&found), key, bytes: found.len() };
            if victim.used_at < used_at {
                oldest.push(victim);
            }
            if oldest.len() > MAX_VICTIMS {
                oldest.pop();
            }
        }
        Ok((used, oldest.into_sorted_vec()))
    }

    fn lock(&self) -> io::Result<Ledger> {
        let path = self.path.join(LEDGER);
        if fs::symlink_metadata(&path).is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other(format!("{LEDGER} is not a file")));
        }
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
        for _ in 0..LOCK_POLLS {
            match file.try_lock() {
                Ok(()) => return Ok(Ledger(file)),
                Err(TryLockError::WouldBlock) => thread::sleep(LOCK_POLL),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Err(io::Error::other(format!("another process keeps {LEDGER} locked")))
    }
}

impl Ledger {
    /// `None` if it is new or damaged.
    fn read(&self) -> Option<Usage> {
        let mut words = [0u64; 3];
        self.0.read_exact_at(bytemuck::bytes_of_mut(&mut words), 0).ok()?;
        let [bytes, files, check] = words;
        (check == !(bytes ^ files)).then_some(Usage { bytes, files })
    }

    fn write(&self, Usage { bytes, files }: Usage) -> io::Result<()> {
        self.0.write_all_at(bytemuck::bytes_of(&[bytes, files, !(bytes ^ files)]), 0)
    }
}

/// A time in the future, as after the clock was set back, would keep an entry for ever.
fn last_use(found: &Metadata) -> SystemTime {
    let modified = found.modified().ok().filter(|&time| time <= SystemTime::now());
    modified.unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Records a use of an entry. On a read-only disk nothing is evicted either.
pub(super) fn touch(file: &File, used_at: SystemTime) {
    if file.metadata().is_ok_and(|found| last_use(&found) < used_at) {
        let _ = file.set_modified(used_at);
    }
}
