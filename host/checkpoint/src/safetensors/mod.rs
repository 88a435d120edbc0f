//! Reads a safetensors checkpoint: one file, or the shards that an index names.

mod header;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use forebay_os::WeightFile;
use serde::Deserialize;

use crate::error::{CheckpointError, FormatError};
use crate::tensor::{FileTensors, TensorTable};
use crate::{file, json, limits};

/// Which shard holds which tensor. A tensor that it does not name does not exist.
pub(crate) struct ShardIndex {
    folder: PathBuf,
    tensors_by_shard: BTreeMap<String, BTreeSet<String>>,
}

impl ShardIndex {
    pub fn read(path: &Path) -> Result<Self, CheckpointError> {
        #[derive(Deserialize)]
        struct IndexFile {
            weight_map: BTreeMap<String, String>,
        }

        let mut tensors_by_shard = BTreeMap::<String, BTreeSet<String>>::new();
        for (tensor, shard) in json::read_as::<IndexFile>(path)?.weight_map {
            tensors_by_shard.entry(shard).or_default().insert(tensor);
        }
        let index = Self { folder: file::folder_of(path).to_owned(), tensors_by_shard };
        index.check().map_err(|reason| reason.at(path))?;
        Ok(index)
    }

    fn check(&self) -> Result<(), FormatError> {
        if limits::FILES.check(self.tensors_by_shard.len() as u64)? == 0 {
            return Err(FormatError::Header("its weight_map is empty".to_owned()));
        }
        let descends = |part: Component| matches!(part, Component::Normal(_) | Component::CurDir);
        match self.tensors_by_shard.keys().find(|name| !Path::new(name).components().all(descends))
        {
            Some(shard) => Err(FormatError::ShardOutsideFolder { shard: shard.clone() }),
            None => Ok(()),
        }
    }

    pub fn shard_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.tensors_by_shard.keys().map(|shard| self.folder.join(shard))
    }
}

pub(crate) fn read_single(path: &Path) -> Result<TensorTable, CheckpointError> {
    let (file, tensors) = read_file(path)?;
    let mut table = TensorTable::default();
    table.add(file, tensors)?;
    Ok(table)
}

pub(crate) fn read_shards(index: &ShardIndex) -> Result<TensorTable, CheckpointError> {
    let mut table = TensorTable::default();
    let parts = index.tensors_by_shard.len();
    for (part, (path, named)) in (1..).zip(index.shard_paths().zip(index.tensors_by_shard.values()))
    {
        if !file::is_listed(&path) {
            return Err(FormatError::MissingPart { part, parts }.at(&path));
        }
        let (file, mut tensors) = read_file(&path)?;
        tensors.retain(|(name, _)| named.contains(name));
        table.add(file, tensors)?;
        if let Some(tensor) = named.iter().find(|&name| !table.tensors.contains_key(name)) {
            return Err(FormatError::NotInShard { tensor: tensor.clone() }.at(&path));
        }
    }
    Ok(table)
}

fn read_file(path: &Path) -> Result<(WeightFile, FileTensors), CheckpointError> {
    file::parse(path, |reader, identity| header::parse(reader, identity.bytes))
}
