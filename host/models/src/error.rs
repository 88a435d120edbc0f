//! Why a readable checkpoint is not a model that we can run.

use std::path::PathBuf;

use forebay_checkpoint::CheckpointError;

const MISMATCH: &str = "check that the config and all the weights are of one model and revision";

const OTHER_FORM: &str = "use the checkpoint of the model's publisher, or a GGUF file";

/// A checkpoint's config or tensors do not make a supported model. Each message names the file.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum ModelError {
    #[error(
        "{}: tensor {tensor} is {found}, and that of the layer's first expert {expected}\nsave all experts of a layer in one type",
        .path.display()
    )]
    MixedExperts { path: PathBuf, tensor: String, found: &'static str, expected: &'static str },
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error(
        "{}: missing, and safetensors files do not say which model they hold\n  \
         put the model's config.json beside its weights",
        path.display()
    )]
    MissingConfig { path: PathBuf },
    #[error("{}: not a JSON object\n  download the file again", path.display())]
    NotAnObject { path: PathBuf },
    #[error(
        "{}: the architecture {found:?} is not supported\n  the supported ones are {supported}",
        path.display()
    )]
    UnknownArchitecture { path: PathBuf, found: String, supported: String },
    #[error(
        "{}: {key} is {found}, but must be {expected}\n  correct it, or download the file again",
        path.display()
    )]
    BadSetting { path: PathBuf, key: String, found: String, expected: String },
    #[error("{}: {key} is {found}, which is not supported\n  {advice}", path.display())]
    UnsupportedSetting { path: PathBuf, key: String, found: String, advice: &'static str },
    #[error("{}: the model needs tensor {tensor}, which is missing\n  {MISMATCH}", path.display())]
    MissingTensor { path: PathBuf, tensor: String },
    #[error(
        "{}: tensor {tensor} has shape {found:?}, but the config implies {expected:?}\n  {MISMATCH}",
        path.display()
    )]
    WrongShape { path: PathBuf, tensor: String, found: Vec<u64>, expected: Vec<u64> },
    #[error(
        "{}: tensor {tensor} is {found}, but only F32, F16 or BF16 can serve in its place\n  \
         quantize the model again, leaving this tensor as it is",
        path.display()
    )]
    NotFloat { path: PathBuf, tensor: String, found: &'static str },
    #[error("{}: tensor {tensor} is {found}, but must be {expected}\n  {OTHER_FORM}", path.display())]
    WrongType { path: PathBuf, tensor: String, found: String, expected: &'static str },
    #[error(
        "{}: the rows or parts of tensor {tensor} are not whole blocks of {block}\n  {OTHER_FORM}",
        path.display()
    )]
    BrokenBlock { path: PathBuf, tensor: String, block: u32 },
    #[error(
        "{}: tensor {scales} has an FP8 scale for each row, which is supported in linear layers \
         but not in experts, embeddings or MLA's latent projection\n  {OTHER_FORM}",
        path.display()
    )]
    RowScales { path: PathBuf, scales: String },
    #[error(
        "{}: tensor {tensor} has no place in the model that the config describes, \
         and leaving it out would change the result\n  {MISMATCH}",
        path.display()
    )]
    UnusedTensor { path: PathBuf, tensor: String },
}
