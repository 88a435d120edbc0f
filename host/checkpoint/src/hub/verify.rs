//! Checks cached files against the hashes that name their blobs. It needs no network.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use super::cache::RepoCache;
use super::contents::{HubCache, Revision, variant_files};
use super::download::Download;
use super::error::HubError;
use super::hash;
use super::lookup;
use super::name::{HubName, Matching};

/// What a check has found of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileState {
    /// It has its hash.
    Sound,
    /// It has another, or the disk cannot give its bytes.
    Damaged,
    /// Its blob is gone, or the model needs it and the cache has none.
    Missing,
    /// It is no link to a blob, so the cache does not say what its hash should be.
    Unchecked,
}

/// One file of one revision.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckedFile {
    /// Its path in its repository.
    pub file: String,
    /// The commit that it belongs to.
    pub revision: String,
    /// Its path in the cache.
    pub path: PathBuf,
    /// The hash that it should have, where the cache says.
    pub hash: Option<String>,
    /// What was found.
    pub state: FileState,
}

impl CheckedFile {
    /// Whether it is damaged or missing.
    pub fn is_bad(&self) -> bool {
        matches!(self.state, FileState::Damaged | FileState::Missing)
    }
}

impl HubCache {
    /// Checks a repository, or the one GGUF model that a variant names: in the revision that `model`
    /// states, or else in all.
    pub fn verify(
        &self,
        model: &str,
        progress: &mut dyn FnMut(Download),
    ) -> Result<Vec<CheckedFile>, HubError> {
        let name = lookup::in_cache(model, &self.settings, Matching::Lenient)?;
        let revisions = Revision::named(&RepoCache::new(self.folder(), &name.repo), &name)?;
        let files = Checker::default().files(&name, &revisions, progress)?;
        let has_model = |revision: &Revision| !revision.whole_models(&name).is_empty();
        if files.is_empty() {
            Err(self.not_cached(&name))
        } else if files.iter().any(CheckedFile::is_bad) || revisions.iter().any(has_model) {
            Ok(files)
        } else {
            Err(HubError::NoWholeModel { model: name.to_string() })
        }
    }
}

/// Reads each blob once, however many files link to it.
#[derive(Default)]
pub(super) struct Checker {
    pub by_hash: HashMap<String, FileState>,
}

impl Checker {
    pub fn files(
        &mut self,
        name: &HubName,
        revisions: &[Revision],
        progress: &mut dyn FnMut(Download),
    ) -> Result<Vec<CheckedFile>, HubError> {
        let only = variant_files(name, revisions, Matching::Lenient)?;
        let mut checked = Vec::new();
        for (index, revision) in revisions.iter().enumerate() {
            // Only the revision in use has to be whole.
            let needed = revision.needs(name).filter(|_| index == 0);
            let mut files = needed.map(|(files, _)| files).unwrap_or_default();
            files.extend(revision.files.iter().cloned());
            files.retain(|file| only.as_ref().is_none_or(|only| only.contains(file)));
            for file in files {
                let path = revision.snapshot.path(&file);
                let hash = revision.hash(&file);
                let state = match &hash {
                    _ if !path.exists() => FileState::Missing,
                    Some(hash) => self.blob(&file, &path, hash, progress)?,
                    None => FileState::Unchecked,
                };
                let revision = revision.commit.clone();
                checked.push(CheckedFile { file, revision, path, hash, state });
            }
        }
        Ok(checked)
    }

    pub fn blob(
        &mut self,
        file: &str,
        path: &Path,
        hash: &str,
        progress: &mut dyn FnMut(Download),
    ) -> Result<FileState, HubError> {
        /// `EIO`, which a bad sector gives.
        const IO_ERROR: i32 = 5;
        if let Some(&state) = self.by_hash.get(hash) {
            return Ok(state);
        }
        let mut report =
            |done_bytes, total_bytes| progress(Download { file, done_bytes, total_bytes });
        let state = match hash::file_has(path, hash, &mut report) {
            Ok(true) => FileState::Sound,
            Ok(false) => FileState::Damaged,
            Err(cause) if cause.raw_os_error() == Some(IO_ERROR) => FileState::Damaged,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => FileState::Missing,
            Err(cause) => return Err(HubError::Unreadable { path: path.into(), cause }),
        };
        self.by_hash.insert(hash.into(), state);
        Ok(state)
    }
}
