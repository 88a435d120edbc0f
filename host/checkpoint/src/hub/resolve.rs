//! Turns the name of a model into a local folder or file, downloading what the cache lacks.

use std::path::{Path, PathBuf};

use super::cache::{RepoCache, list_entries};
use super::client::Client;
use super::download::{self, Download};
use super::error::HubError;
use super::listing::{Listing, RemoteFile};
use super::lookup;
use super::name::HubName;
use super::select::{SHARD_INDEX, Selection, refuse_adapter};
use super::settings::Settings;

/// Gives the local path of `model`: an existing path as it is, or else a hub name in the cache.
pub fn locate(model: &str, progress: &mut dyn FnMut(Download)) -> Result<PathBuf, HubError> {
    // A dangling link is a path too; the checkpoint's reader explains it.
    if Path::new(model).symlink_metadata().is_ok() {
        return Ok(model.into());
    }
    let (name, settings) = lookup::in_environment(model)?;
    resolve(&name, &settings, progress)
}

pub(super) fn resolve(
    name: &HubName,
    settings: &Settings,
    progress: &mut dyn FnMut(Download),
) -> Result<PathBuf, HubError> {
    if let Some(path) = find_cached(name, settings)? {
        return Ok(path);
    }
    let cache = RepoCache::new(&settings.cache, &name.repo);
    let client = Client::new(settings, &name.repo);
    let mut fetch_blob =
        |remote: &RemoteFile| download::fetch_blob(&client, &cache, remote, progress);
    let listing = Listing::fetch(&client, name.revision_or_main())?;
    fetch_model(name, &cache, &listing, &mut fetch_blob)
}

/// The model's path if the cache has it whole, and `None` if it may be downloaded.
pub(super) fn find_cached(
    name: &HubName,
    settings: &Settings,
) -> Result<Option<PathBuf>, HubError> {
    let cache = RepoCache::new(&settings.cache, &name.repo);
    let path = cache.commit_of(name.revision_or_main()).and_then(|commit| {
        let snapshot = cache.snapshot(&commit);
        let find = |published: &[String]| snapshot.find_complete(name, published, settings.offline);
        let published = snapshot.published_ggufs();
        let mut selection = find(&published)?;
        if published.is_empty() && !selection.is_exact_match(name) && !settings.offline {
            // Only the hub knows whether the tag fits another file better. If it cannot say, the
            // cache decides, as it does offline.
            let client = Client::new(settings, &name.repo);
            if let Ok(listing) = Listing::fetch(&client, &commit) {
                // The cache may be read-only.
                let _ = snapshot.record_ggufs(&listing.names());
                selection = find(&Vec::from_iter(listing.names().into_iter().map(String::from)))?;
            }
        }
        Some(snapshot.path(selection.entry()))
    });
    if path.is_none() && settings.offline {
        if let Some(commit) = cache.commit_of(name.revision_or_main()) {
            let files = list_entries(&cache.snapshot(&commit).path(""));
            refuse_adapter(name, &Vec::from_iter(files.iter().map(String::as_str)))?;
        }
        return Err(HubError::Offline { model: name.to_string(), cache: settings.cache.clone() });
    }
    Ok(path)
}

/// Fetches the files that the model needs, and points its revision at the listing's commit.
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
    snapshot.record_ggufs(&listing.names())?;
    let weights = selection.weights(&snapshot.path(SHARD_INDEX))?;
    let remote: Vec<_> = weights.iter().map(|file| listing.file(file)).collect::<Result<_, _>>()?;
    download::check_disk_space(name, cache, &remote)?;
    remote.iter().try_for_each(fetch)?;
    cache.set_ref(name.revision_or_main(), &listing.commit)?;
    Ok(snapshot.path(selection.entry()))
}
