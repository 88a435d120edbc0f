//! Turns what the user wrote into a full hub name: a name, an address, or a cached model's bare name.

use std::path::Path;

use super::address;
use super::cache::RepoCache;
use super::contents::{names_in, repositories};
use super::error::HubError;
use super::name::{HubName, MAIN, Matching};
use super::settings::{DEFAULT_ENDPOINT, Settings};

/// For a model that is known not to exist as a path.
pub(super) fn in_environment(model: &str) -> Result<(HubName, Settings), HubError> {
    match Settings::from_variables(&|variable| std::env::var_os(variable)) {
        Ok(settings) => Ok((full_name(model, &settings, Matching::Lenient)?, settings)),
        // The hub's settings are not to blame for a mistyped path.
        Err(error) => match address::parse(model, DEFAULT_ENDPOINT, Matching::Lenient) {
            None if !HubName::parse(model)?.has_owner() => Err(HubError::NoSuchPath(model.into())),
            _ => Err(error),
        },
    }
}

/// For a command that works only on the cache, and so takes no path.
pub(super) fn in_cache(
    model: &str,
    settings: &Settings,
    matching: Matching,
) -> Result<HubName, HubError> {
    let is_bare = HubName::parse(model).is_ok_and(|name| !name.has_owner());
    if is_bare && Path::new(model).symlink_metadata().is_ok() {
        return Err(HubError::NotAName(model.into()));
    }
    full_name(model, settings, matching).map_err(|error| match error {
        HubError::NoSuchPath(model) if is_bare => {
            HubError::NotCached { model, cache: settings.cache.clone() }
        }
        HubError::NoSuchPath(_) | HubError::UnsafeName(_) => HubError::NotAName(model.into()),
        error => error,
    })
}

pub(super) fn full_name(
    model: &str,
    settings: &Settings,
    matching: Matching,
) -> Result<HubName, HubError> {
    let address = address::parse(model, &settings.endpoint, matching);
    let mut name = address.unwrap_or_else(|| HubName::parse(model))?;
    if matching == Matching::Lenient {
        // Ollama's word for no tag.
        name.variant.take_if(|tag| tag == "latest");
    }
    if name.has_owner() {
        return Ok(name);
    }
    let in_repo = |repo: &String| HubName { repo: repo.clone(), ..name.clone() };
    match &cached_as(&name.repo, &settings.cache, matching)[..] {
        [] => Err(HubError::NoSuchPath(model.into())),
        [repo] if matching == Matching::Lenient && name.revision.is_none() => {
            let revision = only_pinned_commit(&RepoCache::new(&settings.cache, repo));
            Ok(HubName { revision, ..in_repo(repo) })
        }
        [repo] => Ok(in_repo(repo)),
        several => {
            let choices = several.iter().map(|repo| in_repo(repo).to_string()).collect();
            Err(HubError::SeveralOwners { model: model.into(), choices })
        }
    }
}

/// The one commit of a repository that was never fetched at `main`. A bare name means what is cached.
fn only_pinned_commit(cache: &RepoCache) -> Option<String> {
    let [commit] = names_in(&cache.snapshots()).ok()?.try_into().ok()?;
    cache.commit_of(MAIN).is_none().then_some(commit)
}

/// The repositories in the cache that are called `bare`, whoever owns them.
fn cached_as(bare: &str, cache: &Path, matching: Matching) -> Vec<String> {
    let mut found = repositories(cache).unwrap_or_default();
    // Other clients cache the oldest models, such as `gpt2`, with no owner. That is their full name.
    if found.iter().any(|repo| repo == bare) {
        return vec![bare.into()];
    }
    found.retain(|repo| {
        let name = repo.rsplit('/').next().unwrap_or_default();
        let snapshots = || names_in(&RepoCache::new(cache, repo).snapshots()).unwrap_or_default();
        match matching {
            Matching::Strict => name == bare,
            // One that was only planned or inspected has no snapshot.
            Matching::Lenient => name.eq_ignore_ascii_case(bare) && !snapshots().is_empty(),
        }
    });
    found
}
