//! Downloads a model's newest revision, and repairs what is damaged in the cache.
//!
//! A damaged blob stays until its replacement is whole, so a failure leaves no dangling link.

use std::path::PathBuf;

use super::cache::RepoCache;
use super::client::Client;
use super::contents::{HubCache, Revision};
use super::download::{self, Download};
use super::error::HubError;
use super::listing::{Listing, RemoteFile};
use super::name::HubName;
use super::resolve::fetch_model;
use super::verify::{CheckedFile, Checker, FileState};

/// What a pull is doing to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PullStage {
    /// Hashing the cached copy.
    Checking,
    /// Fetching it.
    Downloading,
}

/// What a pull has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Pulled {
    /// The model's folder or first file. `None` after a repair of a repository that has several.
    pub path: Option<PathBuf>,
    /// The files that the cache lacked.
    pub downloaded: Vec<String>,
    /// The files that were damaged.
    pub repaired: Vec<String>,
}

impl HubCache {
    /// Afterwards the cache has the model, and [`verify`](Self::verify) finds nothing bad in it.
    pub fn pull(
        &self,
        model: &str,
        progress: &mut dyn FnMut(PullStage, Download),
    ) -> Result<Pulled, HubError> {
        let name = HubName::parse(model).map_err(|_| HubError::NotAName(model.into()))?;
        if self.settings.offline {
            return Err(HubError::OfflinePull);
        }
        let cache = &RepoCache::new(self.folder(), &name.repo);
        let client = &Client::new(&self.settings, &name.repo);
        let newest = Listing::fetch(client)?;
        let mut pull =
            Pull { client, cache, progress, checker: Checker::default(), done: Pulled::default() };

        let has_cached_files = !Revision::all(cache)?.is_empty();
        let choice = match fetch_model(&name, cache, &newest, &mut |remote| pull.blob(remote)) {
            Ok(path) => Ok(path),
            // The name of a repository with several models still says what to repair.
            Err(error @ HubError::Choose { .. }) if name.variant.is_none() && has_cached_files => {
                Err(error)
            }
            Err(error) => return Err(error),
        };

        let mut checking = |it: Download| (pull.progress)(PullStage::Checking, it);
        let files = match pull.checker.files(&name, &Revision::all(cache)?, &mut checking) {
            // Only an older revision has another model of this name.
            Err(HubError::Choose { .. }) => Vec::new(),
            files => files?,
        };
        let bad: Vec<_> = files.into_iter().filter(CheckedFile::is_bad).collect();
        for files in bad.chunk_by(|a, b| a.revision == b.revision) {
            let commit = &files[0].revision;
            let listing = Listing::at(client, commit.clone())?;
            for CheckedFile { file, .. } in files {
                let remote = listing.file(file)?;
                pull.blob(&remote)?;
                cache.snapshot(commit).link(remote.name, &remote.hash)?;
            }
        }
        match choice {
            Err(error) if bad.is_empty() => Err(error),
            choice => Ok(Pulled { path: choice.ok(), ..pull.done }),
        }
    }
}

struct Pull<'a> {
    client: &'a Client<'a>,
    cache: &'a RepoCache,
    progress: &'a mut dyn FnMut(PullStage, Download),
    checker: Checker,
    done: Pulled,
}

impl Pull<'_> {
    /// Makes sure that the cache has a sound blob of `remote`.
    fn blob(&mut self, remote: &RemoteFile) -> Result<(), HubError> {
        let path = self.cache.blobs().join(&remote.hash);
        let mut checking = |it: Download| (self.progress)(PullStage::Checking, it);
        let state = self.checker.blob(remote.name, &path, &remote.hash, &mut checking)?;
        let mut downloading = |it: Download| (self.progress)(PullStage::Downloading, it);
        match state {
            FileState::Sound => return Ok(()),
            FileState::Damaged => {
                download::replace_blob(self.client, self.cache, remote, &mut downloading)?;
                self.done.repaired.push(remote.name.into());
            }
            FileState::Missing | FileState::Unchecked => {
                download::fetch_blob(self.client, self.cache, remote, &mut downloading)?;
                self.done.downloaded.push(remote.name.into());
            }
        }
        self.checker.by_hash.insert(remote.hash.clone(), FileState::Sound);
        Ok(())
    }
}
