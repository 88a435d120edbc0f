//! What the cache holds, whoever wrote it: repositories, their revisions, and the models in those.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::cache::{REPO_PREFIX, RepoCache, Snapshot, list_entries};
use super::error::HubError;
use super::hash::{SHA1_DIGITS, SHA256_DIGITS};
use super::name::{HubName, MAIN, Matching, is_hash};
use super::select::{SHARD_INDEX, Selection, unclear};
use super::settings::Settings;

/// The hub cache that the environment names.
pub struct HubCache {
    pub(super) settings: Settings,
}

/// A repository in the cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedRepository {
    /// `owner/name`.
    pub name: String,
    /// All that it takes, with older revisions and unfinished downloads.
    pub bytes: u64,
    /// Those of every revision that can run with no download.
    pub models: Vec<CachedModel>,
}

/// A model whose files are all in the cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedModel {
    /// A hub name that means only this model.
    pub name: String,
    /// Its folder, or its first GGUF file.
    pub path: PathBuf,
    /// The size of its files.
    pub bytes: u64,
}

impl HubCache {
    /// Reads the hub's standard variables.
    pub fn from_environment() -> Result<Self, HubError> {
        Ok(Self { settings: Settings::from_variables(&|variable| std::env::var_os(variable))? })
    }

    /// Where it lies. The folder may not exist yet.
    pub fn folder(&self) -> &Path {
        &self.settings.cache
    }

    /// Every repository of models, by name.
    pub fn list(&self) -> Result<Vec<CachedRepository>, HubError> {
        let describe = |name: String| {
            let cache = RepoCache::new(self.folder(), &name);
            // A shared cache may have folders that this user cannot read.
            let revisions = Revision::all(&cache).unwrap_or_default();
            let models = revisions.iter().flat_map(|revision| {
                let repo = name.clone();
                revision.whole_models(&HubName {
                    repo,
                    revision: revision.label(&cache),
                    variant: None,
                })
            });
            CachedRepository { bytes: disk_bytes(&cache, |_| true), models: models.collect(), name }
        };
        Ok(repositories(self.folder())?.into_iter().map(describe).collect())
    }

    pub(super) fn not_cached(&self, name: &HubName) -> HubError {
        HubError::NotCached { model: name.to_string(), cache: self.folder().into() }
    }
}

/// The names of the repositories in a cache, in order.
pub(super) fn repositories(cache: &Path) -> Result<Vec<String>, HubError> {
    let folders = names_in(cache)?.into_iter().filter(|folder| cache.join(folder).is_dir());
    Ok(folders.filter_map(|it| Some(it.strip_prefix(REPO_PREFIX)?.replace("--", "/"))).collect())
}

/// One commit's snapshot.
pub(super) struct Revision {
    pub commit: String,
    pub snapshot: Snapshot,
    /// With those whose blobs are gone.
    pub files: Vec<String>,
}

impl Revision {
    /// All of a repository's, the one in use first.
    pub fn all(cache: &RepoCache) -> Result<Vec<Self>, HubError> {
        let mut commits = names_in(&cache.snapshots())?;
        let main = cache.commit_of(MAIN);
        commits.retain(|commit| cache.snapshots().join(commit).is_dir());
        commits.sort_by_key(|commit| Some(commit) != main.as_ref());
        Ok(commits.into_iter().map(|commit| Self::read(cache, commit)).collect())
    }

    /// The one that `name` states, or all if it states none.
    pub fn named(cache: &RepoCache, name: &HubName) -> Result<Vec<Self>, HubError> {
        let mut revisions = Self::all(cache)?;
        if let Some(revision) = &name.revision {
            let commit = cache.commit_of(revision);
            revisions.retain(|revision| Some(&revision.commit) == commit.as_ref());
        }
        Ok(revisions)
    }

    /// What follows `@` in its name: nothing for `main`, else a branch or tag, else its commit.
    fn label(&self, cache: &RepoCache) -> Option<String> {
        let mut refs = list_entries(&cache.refs());
        refs.retain(|name| cache.commit_of(name).is_some_and(|commit| commit == self.commit));
        let is_main = refs.iter().any(|name| name == MAIN);
        (!is_main).then(|| refs.into_iter().min().unwrap_or_else(|| self.commit.clone()))
    }

    fn read(cache: &RepoCache, commit: String) -> Self {
        let snapshot = cache.snapshot(&commit);
        let mut files = list_entries(&snapshot.path(""));
        files.sort();
        Self { commit, snapshot, files }
    }

    pub fn names(&self) -> Vec<&str> {
        self.files.iter().map(String::as_str).collect()
    }

    /// The name of the blob that `file` links to, unless it is a copy or links elsewhere.
    pub fn hash(&self, file: &str) -> Option<String> {
        let target = fs::read_link(self.snapshot.path(file)).ok()?;
        let name = target.file_name()?.to_str()?;
        (is_hash(name, SHA1_DIGITS) || is_hash(name, SHA256_DIGITS)).then(|| name.into())
    }

    /// The files that a model needs, here or not, and the path that opens it.
    pub fn needs(&self, name: &HubName) -> Option<(BTreeSet<String>, PathBuf)> {
        let published = self.snapshot.published_ggufs();
        let selection = Selection::choose_cached(name, &self.names(), &published).ok()?;
        let weights = selection.weights(&self.snapshot.path(SHARD_INDEX)).ok()?;
        let small = selection.small_files().iter().map(|&file| file.to_owned());
        Some((small.chain(weights).collect(), self.snapshot.path(selection.entry())))
    }

    /// Each is named as a variant of `repository`.
    pub fn whole_models(&self, repository: &HubName) -> Vec<CachedModel> {
        let describe = |name: HubName| {
            let (files, path) = self.needs(&name)?;
            let size = |file: &String| Some(self.snapshot.path(file).metadata().ok()?.len());
            let bytes = files.iter().map(size).sum::<Option<u64>>()?;
            Some(CachedModel { name: name.to_string(), path, bytes })
        };
        let variants = Selection::variants(&self.names()).into_iter();
        variants.filter_map(|variant| describe(repository.with_variant(variant))).collect()
    }
}

/// The parts of the one GGUF model that `name` means among all that the cache has of it, or `None` if
/// it has no variant and so means the whole repository.
pub(super) fn variant_files(
    name: &HubName,
    revisions: &[Revision],
    matching: Matching,
) -> Result<Option<Vec<String>>, HubError> {
    if name.variant.is_none() {
        return Ok(None);
    }
    let files: Vec<_> = revisions.iter().flat_map(Revision::names).collect();
    let published: Vec<_> = revisions.iter().map(|it| it.snapshot.published_ggufs()).collect();
    let takes_inexact = matching == Matching::Lenient || !published.iter().any(Vec::is_empty);
    match Selection::choose_cached(name, &files, &published.concat()) {
        Ok(found) if !takes_inexact && !found.is_exact_match(name) => {
            Err(unclear(name, [found.entry().into()]))
        }
        Ok(Selection::Gguf { parts }) => Ok(Some(parts)),
        Err(error @ HubError::Choose { .. }) => Err(error),
        _ => Ok(Some(Vec::new())),
    }
}

/// The blobs that `count`, and the files that a client without links has put in the snapshots.
pub(super) fn disk_bytes(cache: &RepoCache, count: fn(&PathBuf) -> bool) -> u64 {
    let size = |path: PathBuf| path.metadata().map_or(0, |it| it.len());
    let paths = |folder: PathBuf| list_entries(&folder).into_iter().map(move |it| folder.join(it));
    let copies = paths(cache.snapshots()).filter(|path| !path.is_symlink());
    paths(cache.blobs()).filter(count).chain(copies).map(size).sum()
}

/// In order. A folder that does not exist has none.
pub(super) fn names_in(folder: &Path) -> Result<Vec<String>, HubError> {
    let entries = match fs::read_dir(folder) {
        Ok(entries) => entries,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Err(cause) => return Err(HubError::Unreadable { path: folder.into(), cause }),
    };
    let mut names: Vec<_> =
        entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}
