//! Recognises LoRA adapters, which Forebay does not apply: in a checkpoint, or beside one.

use std::fs;
use std::path::{Path, PathBuf};

use forebay_os::WeightFile;

use crate::tensor::TensorTable;
use crate::{gguf, safetensors};

/// The files that PEFT and MLX save an adapter in, whatever its kind.
pub(crate) const FILES: [&str; 3] =
    ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"];

/// A part of the name of a low-rank factor: in PEFT, and in GGUF and MLX.
const FACTORS: [&str; 3] = ["lora_A", "lora_embedding_A", "lora_a"];

/// The file of `table` that holds an adapter, or a part of one.
pub(crate) fn among(table: &TensorTable) -> Option<&WeightFile> {
    let is_factor = |name: &str| name.split('.').any(|part| FACTORS.contains(&part));
    let with_factor = table.tensors.iter().find(|(name, _)| is_factor(name));
    let with_factor = with_factor.map(|(_, tensor)| &table.files[tensor.file]);
    with_factor.or_else(|| table.files.iter().find(|file| is_named(&file.path)))
}

/// An adapter in `folder`, other than `model_files`.
pub(crate) fn beside(folder: &Path, model_files: &[WeightFile]) -> Option<PathBuf> {
    let entries = fs::read_dir(folder).ok()?.flatten();
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let is_other = |path: &PathBuf| model_files.iter().all(|file| file.path != *path);
    visible.map(|entry| entry.path()).filter(is_other).filter(|path| is_adapter(path)).min()
}

/// A file that cannot be read is judged by its name alone.
pub(crate) fn is_adapter(path: &Path) -> bool {
    let table = match path.extension().and_then(|extension| extension.to_str()) {
        Some("safetensors") => safetensors::read_single(path).ok(),
        Some("gguf") => gguf::read_part(path).ok(),
        _ => None,
    };
    (is_named(path) && path.exists()) || table.is_some_and(|table| among(&table).is_some())
}

fn is_named(path: &Path) -> bool {
    FILES.iter().any(|name| path.ends_with(name))
}
