//! Removes a repository, or one revision or GGUF model of it, from the cache.
//!
//! Where a part of a repository stays, links go before blobs and refs before snapshots, so that it is
//! valid at every moment. Lock files stay, since another process may be about to take one.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use super::cache::{RepoCache, list_entries};
use super::contents::{HubCache, Revision, disk_bytes, names_in, variant_files};
use super::error::HubError;
use super::lookup;
use super::name::{HubName, Matching};
use super::shared_store::SharedBlob;

/// What a removal has done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Removed {
    /// The full hub name of what is gone.
    pub name: String,
    /// The bytes that this has freed.
    pub freed_bytes: u64,
}

impl HubCache {
    /// Removes the revision that `model` states, or else all. A name that could mean something else
    /// is refused.
    pub fn remove(&self, model: &str) -> Result<Removed, HubError> {
        let name = lookup::in_cache(model, &self.settings, Matching::Strict)?;
        let cache = RepoCache::new(self.folder(), &name.repo);
        let named = Revision::named(&cache, &name)?;
        let only = variant_files(&name, &named, Matching::Strict)?;
        let is_whole_repository = name.revision.is_none() && only.is_none();
        let is_absent = named.is_empty() || only.as_ref().is_some_and(Vec::is_empty);
        if !cache.folder().is_dir() || (is_absent && !is_whole_repository) {
            return Err(self.not_cached(&name));
        }
        // Which blobs a download will link to is not known until it has.
        for lock in names_in(cache.locks())? {
            refuse_if_held(&name, &cache.locks().join(lock))?;
        }

        let blobs = names_in(&cache.blobs())?.into_iter().map(|blob| cache.blobs().join(blob));
        let shared: Vec<_> =
            blobs.filter_map(|blob| Some((SharedBlob::behind(&blob)?, blob))).collect();
        let own_bytes = || disk_bytes(&cache, |path| !path.is_symlink());
        let before = own_bytes();
        if !is_whole_repository {
            remove_files(&cache, |revision, file| {
                named.iter().any(|named| named.commit == revision.commit)
                    && only.as_ref().is_none_or(|only| only.contains(file))
            })?;
        }
        let is_empty = |folder: &Path| names_in(folder).is_ok_and(|names| names.is_empty());
        if is_whole_repository || (is_empty(&cache.snapshots()) && is_empty(&cache.blobs())) {
            removed(cache.folder(), |path| fs::remove_dir_all(path))?;
        }
        // An entry's list of links lacks those of a folder that was copied or renamed.
        let unlinked = shared.iter().filter(|(_, blob)| !blob.is_symlink());
        let shared_bytes: u64 = unlinked.filter_map(|(entry, _)| entry.remove_if_unused()).sum();
        let freed_bytes = before.saturating_sub(own_bytes()) + shared_bytes;
        Ok(Removed { name: name.to_string(), freed_bytes })
    }
}

fn refuse_if_held(name: &HubName, lock: &Path) -> Result<(), HubError> {
    match File::open(lock).map(|file| file.try_lock()) {
        Ok(Err(TryLockError::WouldBlock)) => {
            Err(HubError::Busy { repo: name.repo.clone(), lock: lock.into() })
        }
        _ => Ok(()),
    }
}

/// Unlinks each file that `goes`, and removes the blobs that nothing else links to.
fn remove_files(
    cache: &RepoCache,
    goes: impl Fn(&Revision, &String) -> bool,
) -> Result<(), HubError> {
    let mut unlinked = BTreeSet::new();
    let mut linked = BTreeSet::new();
    for revision in &Revision::all(cache)? {
        let (going, staying): (Vec<_>, Vec<_>) =
            revision.files.iter().partition(|file| goes(revision, file));
        linked.extend(staying.iter().filter_map(|file| revision.hash(file)));
        unlinked.extend(going.iter().filter_map(|file| revision.hash(file)));
        if staying.is_empty() && !going.is_empty() {
            remove_revision(cache, revision)?;
        }
        for file in going {
            removed(&revision.snapshot.path(file), |path| fs::remove_file(path))?;
            let folders = Path::new(file).ancestors().skip(1).filter_map(Path::to_str);
            for folder in folders.filter(|folder| !folder.is_empty()) {
                // This fails, as it should, for one that holds something else.
                let _ = fs::remove_dir(revision.snapshot.path(folder));
            }
        }
    }
    let mut unused = unlinked.difference(&linked).map(|hash| cache.blobs().join(hash));
    unused.try_for_each(|blob| removed(&blob, |path| fs::remove_file(path)))
}

fn remove_revision(cache: &RepoCache, revision: &Revision) -> Result<(), HubError> {
    for reference in list_entries(&cache.refs()).iter().map(|name| cache.refs().join(name)) {
        if fs::read_to_string(&reference).is_ok_and(|commit| commit.trim() == revision.commit) {
            removed(&reference, |path| fs::remove_file(path))?;
        }
    }
    let mut folders = revision.snapshot.folders().into_iter();
    folders.try_for_each(|folder| removed(folder, |path| fs::remove_dir_all(path)))
}

/// A path that is gone already is no error.
fn removed(path: &Path, remove: fn(&Path) -> io::Result<()>) -> Result<(), HubError> {
    match remove(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(HubError::Unremovable { path: path.into(), cause })
        }
        _ => Ok(()),
    }
}
