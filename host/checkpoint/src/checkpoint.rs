//! One model's weight files and their tensors, in either format.

use std::path::{Path, PathBuf};

use forebay_os::WeightFile;
use forebay_shared::weight::WeightType;

use crate::error::{CheckpointError, FormatError};
use crate::gguf::{self, GgufMetadata};
use crate::locate::{self, Entry};
use crate::safetensors;
use crate::tensor::{Encoding, Tensor, TensorTable};

/// The file format of a checkpoint's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// One file or shards, with the settings in `config.json` beside them.
    Safetensors,
    /// llama.cpp's format, with the settings in its metadata.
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

    /// The format of the weight files.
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
            "additional_chat_templates/tool_use.jinja",
        ];
        self.files()
            .iter()
            .map(|file| file.path.clone())
            .chain(beside.map(|name| self.folder.join(name)))
    }

    /// The tensor of this name, if there is one.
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
                supported: "F32, F16, BF16, scaled F8_E4M3, MXFP4, NVFP4 and packed INT4"
                    .to_owned(),
            },
        };
        Err(reason.at(&self.files()[tensor.file].path))
    }

    /// The keys and values of a GGUF checkpoint.
    pub fn gguf(&self) -> Option<&GgufMetadata> {
        self.gguf.as_ref()
    }
}
