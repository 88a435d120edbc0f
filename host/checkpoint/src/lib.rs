//! Reads the headers of safetensors and GGUF checkpoints: which tensor lies where, in which type.
//! With the `hub` feature, it also downloads them from the Hugging Face hub.
//!
//! No weight is read here and no file is mapped or kept open. Every tensor that a [`Checkpoint`]
//! lists lay wholly inside its file when the header was read.

mod adapter;
mod checkpoint;
mod companion;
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
mod split_name;
mod tensor;
mod values;

pub use checkpoint::{Checkpoint, Format};
pub use error::{CheckpointError, FormatError};
pub use file::folder_of;
pub use gguf::GgufMetadata;
pub use json::read_json;
pub use json_limits::{StringTracker, stream_json};
pub use tensor::{Encoding, Tensor};
