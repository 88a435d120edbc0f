//! One model's weight files and their tensors, in either format.

use std::path::{Path, PathBuf};

use forebay_os::WeightFile;
use forebay_shared::weight::WeightType;

use crate::error::{CheckpointError, FormatError};
use crate::gguf::{self, GgufMetadata};
use crate::locate::{self, Entry};
use crate::tensor::{Encoding, Tensor, TensorTable};
use crate::{adapter, safetensors};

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
    /// Whether the folder was asked for, and not one model in it.
    is_whole_folder: bool,
    table: TensorTable,
    gguf: Option<GgufMetadata>,
}

impl Checkpoint {
    /// Opens a folder, a shard index, or any one of a model's weight files.
    pub fn open(path: &Path) -> Result<Self, CheckpointError> {
        Self::read(path).map_err(|error| {
            // An adapter is often why a folder seems to hold no model, or several.
            let lacks_one_model =
                matches!(error.reason, FormatError::NoWeights | FormatError::SeveralModels { .. });
            match adapter::beside(path, &[]) {
                Some(adapter) if lacks_one_model || adapter == error.path => {
                    FormatError::AdapterInFolder.at(&adapter)
                }
                None if adapter::is_adapter(path) => FormatError::Adapter.at(path),
                _ => error,
            }
        })
    }

    fn read(path: &Path) -> Result<Self, CheckpointError> {
        let (folder, entry) = locate::entry(path)?;
        let (table, gguf) = match entry {
            Entry::Safetensors(path) => (safetensors::read_single(&path)?, None),
            Entry::Shards(index) => (safetensors::read_shards(&index)?, None),
            Entry::Gguf(path) => {
                let (table, metadata) = gguf::read(&path)?;
                (table, Some(metadata))
            }
        };
        Ok(Self { folder, is_whole_folder: path.is_dir(), table, gguf })
    }

    /// Refuses a LoRA adapter among the tensors, or in the folder if that is what was opened.
    pub fn refuse_adapter(&self) -> Result<(), CheckpointError> {
        let is_declared = |it: &&GgufMetadata| it.string("general.type") == Some("adapter");
        let declared = self.gguf().filter(is_declared).map(GgufMetadata::file);
        if let Some(file) = declared.or_else(|| adapter::among(&self.table)) {
            return Err(FormatError::Adapter.at(&file.path));
        }
        let beside = self.is_whole_folder.then(|| adapter::beside(&self.folder, self.files()));
        beside.flatten().map_or(Ok(()), |path| Err(FormatError::AdapterInFolder.at(&path)))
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
            "tokenizer.model",
            "tokenizer_config.json",
            "added_tokens.json",
            "chat_template.jinja",
            "additional_chat_templates/tool_use.jinja",
            "encoding/encoding_dsv32.py",
            "encoding/encoding_dsv4.py",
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
