//! Turns the name of a model into a local folder or file, downloading what the cache lacks.
//!
//! The cache is the one that `huggingface_hub` keeps, and either program may use what the other
//! wrote. A file appears in it only when it is whole and matches its hash.

mod cache;
mod client;
mod download;
mod error;
mod header_only;
mod listing;
#[cfg(test)]
mod mock;
mod name;
mod select;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use cache::RepoCache;
use client::Client;
pub use error::HubError;
pub use header_only::HeaderOnlyCheckpoint;
use listing::{Listing, RemoteFile};
use name::HubName;
use select::{SHARD_INDEX, Selection};
use settings::Settings;

/// How far the download of one file has come.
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

/// Gives the local path of `model`: an existing path as it is, or else a hub name in the cache.
pub fn locate(model: &str, progress: &mut dyn FnMut(Download)) -> Result<PathBuf, HubError> {
    // A dangling link is a path too; the checkpoint's reader explains it.
    if Path::new(model).symlink_metadata().is_ok() {
        return Ok(model.into());
    }
    let name = HubName::parse(model)?;
    let settings = Settings::from_variables(&|variable| std::env::var_os(variable))?;
    resolve(&name, &settings, progress)
}

fn resolve(
    name: &HubName,
    settings: &Settings,
    progress: &mut dyn FnMut(Download),
) -> Result<PathBuf, HubError> {
    let cache = RepoCache::new(&settings.cache, &name.repo);
    if let Some(path) = cache.find_whole(name, settings.offline) {
        return Ok(path);
    }
    if settings.offline {
        return Err(HubError::Offline { model: name.to_string(), cache: settings.cache.clone() });
    }

    let client = Client::new(settings, &name.repo);
    let listing = Listing::fetch(&client)?;
    let snapshot = cache.snapshot(&listing.commit);
    let mut fetch = |remote: &RemoteFile| {
        download::fetch_blob(&client, &cache, remote, progress)?;
        snapshot.link(remote.name, &remote.hash)
    };

    let selection = Selection::choose(name, &listing.names())?;
    // The weights come last, so that a snapshot that has them has everything.
    selection.small_files().iter().try_for_each(|file| fetch(&listing.small_file(file)?))?;
    snapshot.record_absences(&listing.names())?;
    let weights = selection.weights(&snapshot.path(SHARD_INDEX))?;
    let remote: Vec<_> = weights.iter().map(|file| listing.file(file)).collect::<Result<_, _>>()?;
    download::check_room(name, &cache, &remote)?;
    remote.iter().try_for_each(fetch)?;
    cache.set_main(&listing.commit)?;
    Ok(snapshot.path(selection.entry()))
}
