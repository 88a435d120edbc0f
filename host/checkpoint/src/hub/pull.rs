//! Downloads a model at its revision's newest commit, and repairs what is damaged in the cache.
//!
//! A damaged blob stays until its replacement is whole, so a failure leaves no dangling link. One
//! that the hub cannot replace is reported and stays, since it may be the last copy.

use std::path::PathBuf;

use super::cache::RepoCache;
use super::client::Client;
use super::contents::{HubCache, Revision};
use super::download::{self, Download};
use super::error::HubError;
use super::listing::{Listing, RemoteFile};
use super::lookup;
use super::name::Matching;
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
    /// The bad files of other commits that the hub no longer has.
    pub lost: Vec<LostFile>,
}

/// A file that is damaged or missing, and cannot be fetched again.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LostFile {
    /// Its path in its repository.
    pub file: String,
    /// The commit that it belongs to.
    pub revision: String,
    /// The hub name by which [`HubCache::remove`] takes it away.
    pub model: String,
}

impl HubCache {
    /// Afterwards the cache has the model, and [`verify`](Self::verify) finds nothing bad in it
    /// but what is [lost](Pulled::lost).
    pub fn pull(
        &self,
        model: &str,
        progress: &mut dyn FnMut(PullStage, Download),
    ) -> Result<Pulled, HubError> {
        let name = lookup::in_cache(model, &self.settings, Matching::Lenient)?;
        if self.settings.offline {
            return Err(HubError::OfflinePull);
        }
        let cache = &RepoCache::new(self.folder(), &name.repo);
        let client = &Client::new(&self.settings, &name.repo);
        let newest = Listing::fetch(client, name.revision_or_main())?;
        let mut pull =
            Pull { client, cache, progress, checker: Checker::default(), done: Pulled::default() };

        let has_cached_files = !Revision::named(cache, &name)?.is_empty();
        let choice = match fetch_model(&name, cache, &newest, &mut |remote| pull.blob(remote)) {
            Ok(path) => Ok(path),
            // The name of a repository with several models still says what to repair.
            Err(error @ HubError::Choose { .. }) if name.variant.is_none() && has_cached_files => {
                Err(error)
            }
            Err(error) => return Err(error),
        };

        let mut checking = |it: Download| (pull.progress)(PullStage::Checking, it);
        let files = match pull.checker.files(&name, &Revision::named(cache, &name)?, &mut checking)
        {
            // Only an older revision has another model of this name.
            Err(HubError::Choose { .. }) => Vec::new(),
            files => files?,
        };
        let bad: Vec<_> = files.into_iter().filter(CheckedFile::is_bad).collect();
        for files in bad.chunk_by(|a, b| a.revision == b.revision) {
            let listing = unless_gone(Listing::fetch(client, &files[0].revision))?;
            for bad in files {
                if !pull.repair(bad, listing.as_ref(), &newest)? {
                    let revision = bad.revision.clone();
                    let variant = bad.file.ends_with(".gguf").then(|| format!(":{}", bad.file));
                    let model = format!("{}@{revision}{}", name.repo, variant.unwrap_or_default());
                    pull.done.lost.push(LostFile { file: bad.file.clone(), revision, model });
                }
            }
        }
        match choice {
            Err(error) if bad.is_empty() => Err(error),
            choice => Ok(Pulled { path: choice.ok(), ..pull.done }),
        }
    }
}

/// `None` for what a repository that is there no longer has: a squashed commit or a deleted file.
fn unless_gone<T>(outcome: Result<T, HubError>) -> Result<Option<T>, HubError> {
    match outcome {
        Err(
            HubError::NoSuchRevision { .. }
            | HubError::NoSuchRepository { .. }
            | HubError::NoSuchFile { .. }
            | HubError::Status { status: 403 | 404 | 410, .. },
        ) => Ok(None),
        outcome => outcome.map(Some),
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
    /// Fetches a file from the newest commit if that has the same bytes, or else from its `own`.
    /// Returns whether the hub still has it.
    fn repair(
        &mut self,
        bad: &CheckedFile,
        own: Option<&Listing>,
        newest: &Listing,
    ) -> Result<bool, HubError> {
        let same = newest.file(&bad.file).ok().filter(|it| Some(&it.hash) == bad.hash.as_ref());
        let Some(remote) = same.map(Ok).or_else(|| Some(own?.file(&bad.file))) else {
            return Ok(false);
        };
        let repaired = remote.and_then(|remote| {
            self.blob(&remote)?;
            self.cache.snapshot(&bad.revision).link(remote.name, &remote.hash)
        });
        Ok(unless_gone(repaired)?.is_some())
    }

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
