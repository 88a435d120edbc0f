//! Turns the name of a model into a local folder or file, downloading what the cache lacks.

use std::path::{Path, PathBuf};

use super::cache::RepoCache;
use super::client::Client;
use super::download::{self, Download};
use super::error::HubError;
use super::listing::{Listing, RemoteFile};
use super::name::HubName;
use super::select::{SHARD_INDEX, Selection};
use super::settings::Settings;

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

pub(super) fn resolve(
    name: &HubName,
    settings: &Settings,
    progress: &mut dyn FnMut(Download),
) -> Result<PathBuf, HubError> {
    let cache = RepoCache::new(&settings.cache, &name.repo);
    if let Some(path) = cache.find_complete(name, settings.offline) {
        return Ok(path);
    }
    if settings.offline {
        return Err(HubError::Offline { model: name.to_string(), cache: settings.cache.clone() });
    }

    let client = Client::new(settings, &name.repo);
    let mut fetch_blob =
        |remote: &RemoteFile| download::fetch_blob(&client, &cache, remote, progress);
    fetch_model(name, &cache, &Listing::fetch(&client)?, &mut fetch_blob)
}

/// Makes the listing's commit the one in use, with the files that the model needs.
pub(super) fn fetch_model(
    name: &HubName,
    cache: &RepoCache,
    listing: &Listing,
    fetch_blob: &mut dyn FnMut(&RemoteFile) -> Result<(), HubError>,
) -> Result<PathBuf, HubError> {
    let snapshot = cache.snapshot(&listing.commit);
    let mut fetch = |remote: &RemoteFile| {
        fetch_blob(remote)?;
        snapshot.link(remote.name, &remote.hash)
    };

    let selection = Selection::choose(name, &listing.names())?;
    // The weights come last, so that a snapshot that has them has everything.
    selection.small_files().iter().try_for_each(|file| fetch(&listing.small_file(file)?))?;
    snapshot.record_absences(&listing.names())?;
    let weights = selection.weights(&snapshot.path(SHARD_INDEX))?;
    let remote: Vec<_> = weights.iter().map(|file| listing.file(file)).collect::<Result<_, _>>()?;
    download::check_disk_space(name, cache, &remote)?;
    remote.iter().try_for_each(fetch)?;
    cache.set_main(&listing.commit)?;
    Ok(snapshot.path(selection.entry()))
}
