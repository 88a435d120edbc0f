//! Finds a checkpoint's files and reads their headers: which tensor lies where, in which encoding.
//!
//! No weight is read here and no file is mapped or kept open. Every tensor that a [`Checkpoint`]
//! lists lay wholly inside its file when the header was read.

#![allow(missing_docs)]

mod error;
mod file;
mod fingerprint;
mod gguf;
#[cfg(feature = "hub")]
pub mod hub;
mod json;
mod json_limits;
mod limits;
mod locate;
mod safetensors;
mod tensor;

use std::path::{Path, PathBuf};

pub use error::{CheckpointError, FormatError};
pub use file::folder_of;
use forebay_os::WeightFile;
use forebay_shared::weight::WeightType;
pub use gguf::GgufMetadata;
#[cfg(feature = "hub")]
pub use gguf::skip_header as skip_gguf_header;
#[cfg(feature = "hub")]
pub use json::read_as as read_json_as;
pub use json::read_json;
pub use json_limits::stream_json;
use locate::Entry;
use tensor::TensorTable;
pub use tensor::{Encoding, Tensor};

/// The file format of a checkpoint's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Safetensors,
    Gguf,
}

/// The headers of all the files of one model.
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    table: TensorTable,
    gguf: Option<GgufMetadata>,
}

impl Checkpoint {
    /// Opens a folder, a shard index, or any one of a model's weight files.
    pub fn open(path: &Path) -> Result<Self, CheckpointError> {
        let (folder, entry) = locate::entry(path)?;
        let (table, gguf) = match entry {
            Entry::Safetensors(path) => (safetensors::read_single(&path)?, None),
            Entry::Shards(index) => (safetensors::read_shards(&index)?, None),
            Entry::Gguf(path) => {
                let (table, metadata) = gguf::read(&path)?;
                (table, Some(metadata))
            }
        };
        Ok(Self { folder, table, gguf })
    }

    pub fn format(&self) -> Format {
        if self.gguf.is_some() { Format::Gguf } else { Format::Safetensors }
    }

    /// Where `config.json` and the tokenizer's files lie.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The weight files, in the order in which [`Tensor::file`] counts them. Never empty.
    pub fn files(&self) -> &[WeightFile] {
        &self.table.files
    }

    /// The weight files, and those beside them that belong to a model if they exist.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let beside = [
            "config.json",
            "generation_config.json",
            "model.safetensors.index.json",
            "tokenizer.json",
            "tiktoken.model",
            "tokenizer_config.json",
            "chat_template.jinja",
        ];
        self.files()
            .iter()
            .map(|file| file.path.clone())
            .chain(beside.map(|name| self.folder.join(name)))
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.table.tensors.get(name)
    }

    /// Every tensor, by name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.table.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The type of the tensor `name`, which the caller means to compute with.
    pub fn weight_type(&self, name: &str, tensor: &Tensor) -> Result<WeightType, CheckpointError> {
        let reason = match (&tensor.encoding, self.format()) {
            (&Encoding::Weights(weight_type), _) => return Ok(weight_type),
            (Encoding::Other(found), Format::Gguf) => gguf::unsupported(name, found),
            (Encoding::Other(found), Format::Safetensors) => FormatError::UnsupportedType {
                tensor: name.to_owned(),
                found: found.to_string(),
                supported: "F32, F16, BF16, block-scaled F8_E4M3 and MXFP4".to_owned(),
            },
        };
        Err(reason.at(&self.files()[tensor.file].path))
    }

    /// The keys and values of a GGUF checkpoint.
    pub fn gguf(&self) -> Option<&GgufMetadata> {
        self.gguf.as_ref()
    }
}
