//! Decides which file a path stands for: the one from which the rest of the model is found.

use std::collections::BTreeSet;
use std::fs;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use crate::companion::Role;
use crate::error::{CheckpointError, FormatError};
use crate::safetensors::ShardIndex;
use crate::split_name::SplitName;
use crate::{file, gguf};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
const INDEX_SUFFIX: &str = ".safetensors.index.json";
/// `torch.save` writes a zip archive.
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";

/// Where reading starts.
pub(crate) enum Entry {
    Safetensors(PathBuf),
    Shards(ShardIndex),
    Gguf(PathBuf),
}

/// The model's folder, and the entry that `path` stands for.
pub(crate) fn entry(path: &Path) -> Result<(PathBuf, Entry), CheckpointError> {
    if path.is_dir() {
        Ok((path.to_owned(), entry_of_folder(path)?))
    } else {
        Ok((file::folder_of(path).to_owned(), entry_of_file(path)?))
    }
}

fn entry_of_folder(folder: &Path) -> Result<Entry, CheckpointError> {
    let index = folder.join(INDEX);
    let single = folder.join(SINGLE);
    if file::is_listed(&index) {
        let index = ShardIndex::read(&index)?;
        // Tools that merge shards into one file often leave the old index behind.
        if !file::is_listed(&single) || index.shard_paths().any(|shard| file::is_listed(&shard)) {
            return Ok(Entry::Shards(index));
        }
    }
    if file::is_listed(&single) {
        return Ok(Entry::Safetensors(single));
    }
    let name = only_model(folder).map_err(|reason| reason.at(folder))?;
    entry_of_file(&folder.join(name))
}

/// The one model of a folder whose files do not have the standard names.
fn only_model(folder: &Path) -> Result<String, FormatError> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        names.extend(entry?.file_name().into_string());
    }
    // Hidden files are resource forks and unfinished copies; `mmproj` is a vision encoder.
    names.retain(|name| !name.starts_with('.') && !name.starts_with("mmproj"));
    let ending = |suffix| names.iter().filter(move |name| name.ends_with(suffix));

    let mut models: Vec<&String> = ending(INDEX_SUFFIX).collect();
    if models.is_empty() {
        models.extend(ending(".safetensors").chain(ending(".gguf")));
        models.dedup_by_key(|name| SplitName::parse(name).map_or(name.clone(), |s| s.sibling(1)));
        drop_companions(folder, &mut models);
    }
    match models[..] {
        [name] => Ok(name.clone()),
        [] if names.iter().any(|name| is_pickle(name)) => Err(FormatError::Pickle),
        [] => Err(FormatError::NoWeights),
        _ => Err(FormatError::SeveralModels { names: models.into_iter().cloned().collect() }),
    }
}

/// Drops the GGUF files that only go with a model: by their headers, and then by their names.
fn drop_companions(folder: &Path, names: &mut Vec<&String>) {
    if names.len() > 1 {
        names.retain(|name| !gguf::is_companion(&folder.join(name)));
    }
    let role = |name: &str| match name.strip_suffix(".gguf") {
        Some(whole) => Role::of(SplitName::parse(name).map_or(whole, |split| split.stem)),
        None => Role::Model,
    };
    let likeliest = names.iter().map(|name| role(name)).min();
    names.retain(|name| Some(role(name)) == likeliest);
}

fn is_pickle(name: &str) -> bool {
    name.ends_with(".pth") || (name.starts_with("pytorch_model") && name.ends_with(".bin"))
}

fn entry_of_file(path: &Path) -> Result<Entry, CheckpointError> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if name.ends_with(INDEX_SUFFIX) {
        return Ok(Entry::Shards(ShardIndex::read(path)?));
    }
    let (_, is_gguf) = file::parse(path, |mut reader, _| match reader.fill_buf()? {
        start if start.starts_with(ZIP_MAGIC) => Err(FormatError::Pickle),
        start => Ok(start.starts_with(gguf::MAGIC)),
    })?;
    if is_gguf || name.ends_with(".gguf") {
        return Ok(Entry::Gguf(path.to_owned()));
    }

    let split = SplitName::parse(&name).filter(|split| split.parts > 1);
    // Qwen's shards are `model.safetensors-00001-of-00014.safetensors`.
    let stem = split.map(|split| split.stem.strip_suffix(".safetensors").unwrap_or(split.stem));
    let own_index = stem.map(|stem| path.with_file_name(format!("{stem}{INDEX_SUFFIX}")));
    let index = own_index.clone().filter(|index| file::is_listed(index));
    let index = index.unwrap_or_else(|| path.with_file_name(INDEX));
    if file::is_listed(&index) {
        let index = ShardIndex::read(&index)?;
        if index.shard_paths().any(|shard| shard.file_name() == path.file_name()) {
            return Ok(Entry::Shards(index));
        }
    }
    if let Some(index) = own_index.filter(|index| !file::is_listed(index)) {
        return Err(FormatError::MissingIndex.at(&index));
    }
    Ok(Entry::Safetensors(path.to_owned()))
}
