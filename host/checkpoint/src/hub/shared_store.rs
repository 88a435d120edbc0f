//! The blobs that `huggingface_hub` shares between repositories. We add none, but repair and remove
//! those that it has.
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH   a link to an entry
//! blobs/XX/ENTRY                   the bytes
//! blobs/XX/ENTRY.refs              a line for each link that was ever made to it
//! blobs/XX/ENTRY.lock              held while a link is made, or the entry removed
//! ```

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

const MARKER: &str = ".huggingface-shared-blobs";
const KNOWN_LAYOUT: &str = "1\n";

pub(super) struct SharedBlob {
    cache: PathBuf,
    entry: PathBuf,
}

impl SharedBlob {
    /// The entry of the same cache that a repository's `blob` links to.
    pub fn behind(blob: &Path) -> Option<Self> {
        let cache = blob.ancestors().nth(3)?;
        let store = cache.join("blobs").canonicalize().ok()?;
        let entry = blob.canonicalize().ok()?;
        let is_shared = entry.parent()?.parent()? == store
            && fs::read_to_string(store.join(MARKER)).ok()? == KNOWN_LAYOUT;
        is_shared.then(|| Self { cache: cache.into(), entry })
    }

    /// Moves `file` into the entry's place, and so mends it for every repository. Returns whether
    /// this user could.
    pub fn replace_with(&self, file: &Path) -> bool {
        let Ok(old) = self.entry.metadata() else { return false };
        let _ = fs::set_permissions(file, old.permissions());
        fs::rename(file, &self.entry).is_ok()
    }

    /// Removes the entry if it is certain that nothing links to it. Returns its size if so.
    pub fn remove_if_unused(&self) -> Option<u64> {
        let lock = self.entry.with_added_extension("lock");
        let lock = File::options().append(true).create(true).open(lock).ok()?;
        lock.try_lock().ok()?;
        let refs = self.entry.with_added_extension("refs");
        let is_stale = |link: &str| match self.cache.join(link).canonicalize() {
            Ok(target) => target != self.entry,
            Err(cause) => cause.kind() == ErrorKind::NotFound,
        };
        if !fs::read_to_string(&refs).ok()?.lines().all(is_stale) {
            return None;
        }
        let bytes = self.entry.metadata().ok()?.len();
        fs::remove_file(&self.entry).ok()?;
        let _ = fs::remove_file(refs);
        Some(bytes)
    }
}
