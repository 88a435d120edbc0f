//! Brings one file into the cache: under its lock, resuming, verified, and in little memory.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use forebay_os::{limits, page_cache};
use forebay_shared::size::Size;

use super::cache::{RepoCache, create_parent};
use super::client::{Client, MAX_ATTEMPTS};
use super::error::HubError;
use super::hash::{BUFFER_BYTES, Hasher, MAX_CACHED_BYTES};
use super::listing::RemoteFile;
use super::name::HubName;
use super::shared_store::SharedBlob;

/// The extension of a blob that is still being downloaded.
const INCOMPLETE: &str = "incomplete";
const LOCK_POLL: Duration = Duration::from_millis(100);

/// How far the download, or the check, of one file has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's path in its repository.
    pub file: &'a str,
    /// The bytes on disk so far, with those of an earlier attempt.
    pub done_bytes: u64,
    /// The size of the whole file.
    pub total_bytes: u64,
}

/// Refuses `files` if the cache's disk cannot take what is still missing of them.
pub(super) fn check_disk_space(
    model: &HubName,
    cache: &RepoCache,
    files: &[RemoteFile],
) -> Result<(), HubError> {
    let folder = cache.blobs();
    fs::create_dir_all(&folder).map_err(HubError::at(&folder))?;
    let missing = |file: &RemoteFile| {
        let blob = folder.join(&file.hash);
        let here = blob.metadata().or_else(|_| blob.with_extension(INCOMPLETE).metadata());
        file.size.saturating_sub(here.map_or(0, |here| here.len()))
    };
    let needed = files.iter().map(missing).fold(0, u64::saturating_add);
    match limits::free_disk(&folder) {
        Some(free) if free < needed => Err(HubError::NoDiskSpace {
            model: model.to_string(),
            folder,
            needed: Size(needed),
            free: Size(free),
        }),
        _ => Ok(()),
    }
}

/// Makes sure that the cache has the blob of `remote`.
pub(super) fn fetch_blob(
    client: &Client,
    cache: &RepoCache,
    remote: &RemoteFile,
    progress: &mut dyn FnMut(Download),
) -> Result<(), HubError> {
    fetch_unless(client, cache, remote, progress, |_| true)
}

/// Puts a new download in the place of a damaged blob, unless another process does so first.
pub(super) fn replace_blob(
    client: &Client,
    cache: &RepoCache,
    remote: &RemoteFile,
    progress: &mut dyn FnMut(Download),
) -> Result<(), HubError> {
    let damaged = cache.blobs().join(&remote.hash).metadata().ok().map(|found| found.ino());
    fetch_unless(client, cache, remote, progress, |found| Some(found.ino()) != damaged)
}

/// A blob of the right size that `is_trusted` is kept.
fn fetch_unless(
    client: &Client,
    cache: &RepoCache,
    remote: &RemoteFile,
    progress: &mut dyn FnMut(Download),
    is_trusted: impl Fn(&fs::Metadata) -> bool,
) -> Result<(), HubError> {
    let blob = cache.blobs().join(&remote.hash);
    let is_cached = || blob.metadata().is_ok_and(|it| it.len() == remote.size && is_trusted(&it));
    if is_cached() {
        return Ok(());
    }
    let mut report =
        |done_bytes| progress(Download { file: remote.name, done_bytes, total_bytes: remote.size });
    let _lock = lock(client, cache, remote, &mut report)?;
    if is_cached() {
        report(remote.size);
        return Ok(());
    }

    let mut partial = Partial::open(blob.with_extension(INCOMPLETE), remote)?;
    let resumed = partial.length > 0;
    partial.complete(client, &mut report)?;
    if resumed && partial.hash() != remote.hash {
        // The damage may be in what an earlier run left.
        partial.restart()?;
        partial.complete(client, &mut report)?;
    }
    let path = &partial.path;
    let actual = partial.hash();
    if actual != remote.hash {
        fs::remove_file(path).map_err(HubError::at(path))?;
        let file = remote.name.into();
        let expected = remote.hash.clone();
        return Err(HubError::Damaged { file, expected, actual });
    }
    page_cache::sync_and_drop(&partial.file).map_err(HubError::at(path))?;
    if SharedBlob::behind(&blob).is_some_and(|shared| shared.replace_with(path)) {
        return Ok(());
    }
    fs::rename(path, &blob).map_err(HubError::at(&blob))
}

/// Takes the blob's lock. While another process holds it, reports that one's progress.
fn lock(
    client: &Client,
    cache: &RepoCache,
    remote: &RemoteFile,
    report: &mut dyn FnMut(u64),
) -> Result<File, HubError> {
    let path = cache.lock(&remote.hash);
    create_parent(&path)?;
    let lock =
        File::options().append(true).create(true).open(&path).map_err(HubError::at(&path))?;
    // As `huggingface_hub` does, for a cache that a group shares. Only the file's owner can.
    let _ = lock.set_permissions(Permissions::from_mode(0o664));
    // Long enough for the holder to use up its own attempts.
    let timeout = client.settings.timeout * 2 * MAX_ATTEMPTS;
    let mut seen_bytes = 0;
    let mut seen_at = Instant::now();
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::Error(cause)) => return Err(HubError::Cache { path, cause }),
            Err(TryLockError::WouldBlock) => sleep(LOCK_POLL),
        }
        let blobs = fs::read_dir(cache.blobs()).into_iter().flatten().flatten();
        let partials =
            blobs.filter(|blob| blob.file_name().to_string_lossy().contains(&remote.hash));
        let bytes = partials.filter_map(|partial| Some(partial.metadata().ok()?.len())).sum();
        report(remote.size.min(bytes));
        if bytes != seen_bytes {
            (seen_bytes, seen_at) = (bytes, Instant::now());
        } else if seen_at.elapsed() > timeout {
            let file = remote.name.into();
            let seconds = timeout.as_secs();
            return Err(HubError::Locked { file, lock: path, seconds });
        }
    }
}

/// The start of a file on disk, and the running hash of exactly those bytes.
struct Partial<'a> {
    remote: &'a RemoteFile<'a>,
    path: PathBuf,
    file: File,
    length: u64,
    digest: Hasher,
}

impl<'a> Partial<'a> {
    fn open(path: PathBuf, remote: &'a RemoteFile) -> Result<Self, HubError> {
        create_parent(&path)?;
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.map_err(HubError::at(&path))?;
        let mut partial =
            Self { remote, path, file, length: 0, digest: Hasher::new(&remote.hash, remote.size) };
        partial.hash_existing().map_err(HubError::at(&partial.path))?;
        Ok(partial)
    }

    fn hash_existing(&mut self) -> io::Result<()> {
        self.file.rewind()?;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            match self.file.read(&mut buffer)? {
                0 => return Ok(()),
                count => self.absorb(&buffer[..count])?,
            }
        }
    }

    /// Accounts for bytes that are now in the file.
    fn absorb(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.digest.update(bytes);
        self.length += bytes.len() as u64;
        if self.length % MAX_CACHED_BYTES < bytes.len() as u64 {
            page_cache::sync_and_drop(&self.file)?;
        }
        Ok(())
    }

    fn restart(&mut self) -> Result<(), HubError> {
        self.length = 0;
        self.digest = Hasher::new(&self.remote.hash, self.remote.size);
        self.file.set_len(0).map_err(HubError::at(&self.path))
    }

    fn hash(&self) -> String {
        self.digest.hex()
    }

    /// Fetches the rest, and goes on after a lost connection for as long as attempts get further.
    fn complete(&mut self, client: &Client, report: &mut dyn FnMut(u64)) -> Result<(), HubError> {
        let mut furthest = self.length;
        let mut failures = 0;
        while self.length < self.remote.size {
            report(self.length);
            let reason = match self.transfer(client, report) {
                Err(HubError::Unreachable { reason, .. }) => reason,
                Err(error) => return Err(error),
                Ok(()) => continue,
            };
            failures = if self.length > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(self.length);
            if failures == MAX_ATTEMPTS {
                return Err(HubError::Interrupted {
                    file: self.remote.name.into(),
                    done_bytes: self.length,
                    total_bytes: self.remote.size,
                    reason,
                });
            }
            sleep(client.backoff(failures));
        }
        Ok(())
    }

    /// Fetches one range.
    fn transfer(&mut self, client: &Client, report: &mut dyn FnMut(u64)) -> Result<(), HubError> {
        let RemoteFile { url, size, .. } = self.remote;
        let (mut body, sent) = client.get_part(url, self.length..*size, *size)?;
        if sent.start < self.length {
            // The server sends the whole file, whatever was asked.
            self.restart()?;
        }

        let lost = |reason: String| HubError::Unreachable { url: url.clone(), reason };
        let mut buffer = vec![0; BUFFER_BYTES];
        while self.length < sent.end {
            let bytes = match body.read(&mut buffer) {
                Ok(0) => return Err(lost("the server sent too little".into())),
                Ok(count) => &buffer[..count],
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(lost(cause.to_string())),
            };
            let stored = self.file.write_all(bytes).and_then(|()| self.absorb(bytes));
            stored.map_err(HubError::at(&self.path))?;
            report(self.length);
        }
        Ok(())
    }
}
