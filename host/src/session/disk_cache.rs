//! `--prefix-cache`: opens the cache on disk, and hashes all that decides the bits of its entries.
//!
//! The hash is part of every entry's name, so it is a stored format, which `docs/formats.md` describes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::UNIX_EPOCH;

use forebay_checkpoint::Checkpoint;
use forebay_driver::engine::Engine;
use forebay_os::platform;
use forebay_planner::graph::PageSetKind;
use ring::digest::{Context, SHA256};

use super::identity::identity;
use super::model::Model;
use super::model_set::ModelSet;
use super::options::Options;
use crate::disk_cache::{self, Digest, DiskCache, MAGIC, PARTS};
use crate::error::Error;

/// So many tensors, in the order of their names, make several whole layers.
const SAMPLED_TENSORS: usize = 128;
const SAMPLE_BYTES: u64 = 64;

/// Refuses a bad folder, before anything is planned.
pub(super) fn open(options: &Options) -> Result<Option<DiskCache>, Error> {
    let bytes = options.prefix_cache_size.unwrap_or(Options::DEFAULT_PREFIX_CACHE_SIZE);
    match &options.prefix_cache {
        None if options.prefix_cache_size.is_some() => {
            Err(Error::usage("--prefix-cache-size does nothing alone\ngive --prefix-cache too"))
        }
        None => Ok(None),
        Some(_) if bytes == 0 => {
            Err(Error::usage("--prefix-cache-size is 0\ngive more, or leave --prefix-cache out"))
        }
        Some(_) if options.machines > 1 => Err(Error::usage(
            "--prefix-cache cannot reach the KV cache of other MPI ranks\nleave it out",
        )),
        Some(path) => DiskCache::open(path, bytes, options.on_warning).map(Some),
    }
}

/// Its part of the memory budget.
pub(super) fn memory_bytes(model: &Model, options: &Options) -> u64 {
    let models = ModelSet::new(model, options).iter();
    let sets = models.flat_map(|model| &model.description().graph.page_sets);
    let state =
        sets.filter(|set| matches!(set.kind, PageSetKind::KvCache { .. } | PageSetKind::Recurrent));
    let largest = state.map(|set| set.page_bytes).max().unwrap_or(0);
    if options.prefix_cache.is_some() { DiskCache::memory_bytes(largest.into()) } else { 0 }
}

/// Ties the cache to the models that `engine` runs.
pub(super) fn attach(
    cache: DiskCache,
    models: ModelSet<'_>,
    engine: &Engine,
) -> Result<DiskCache, Error> {
    let each = models.iter().enumerate().map(|(index, model)| state_identity(model, engine, index));
    let identities = each.collect::<Result<_, _>>()?;
    Ok(cache.for_models(engine, identities, &models.target.description().stop_tokens))
}

/// `model` has its routing and its KV type, and is the engine's model number `index`.
fn state_identity(model: &Model, engine: &Engine, index: usize) -> Result<Digest, Error> {
    let mut hash = Context::new(&SHA256);
    hash.update(MAGIC);
    for text in [&identity(model)?, model.kv_type().name(), &engine.arithmetic()] {
        hash.update(text.as_bytes());
        hash.update(&[0]);
    }
    let mut numbers = vec![
        bytemuck::cast::<_, u32>(engine.expert_kernel(index)).into(),
        engine.planned().shards.len() as u64,
    ];
    for part in PARTS {
        let sizes = engine.part_sizes(index, part);
        numbers.push(sizes.len() as u64);
        numbers.extend(sizes.into_iter().map(|bytes| bytes as u64));
    }
    hash.update(bytemuck::cast_slice(&numbers));
    hash_weights(model.checkpoint(), &mut hash)?;
    Ok(disk_cache::finish(hash))
}

/// The model's identity samples too few weights to tell every fine-tune from its base, and reading
/// them all would take longer than the prompt. A file's time tells any change, and more samples tell
/// apart files that a build system has given one time.
fn hash_weights(checkpoint: &Checkpoint, hash: &mut Context) -> Result<(), Error> {
    for file in checkpoint.files() {
        let age = file.identity.modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        hash.update(&age.unwrap_or_default().as_nanos().to_le_bytes());
    }
    for (_, tensor) in checkpoint.tensors().take(SAMPLED_TENSORS) {
        let path = &checkpoint.files()[tensor.file].path;
        let mut sample = vec![0; tensor.bytes.min(SAMPLE_BYTES) as usize];
        let mut read = || -> io::Result<()> {
            let file = File::open(path)?;
            // No read-ahead. It is advice.
            let _ = platform::set_direct(&file, false);
            file.read_exact_at(&mut sample, tensor.offset)
        };
        read().map_err(Error::file("read", path))?;
        hash.update(&sample);
    }
    Ok(())
}
