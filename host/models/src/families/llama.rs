//! Llama 2 and 3, and the many models in their shape, such as SmolLM2.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;

pub(super) const FAMILY: Family = Family {
    name: "llama",
    aliases: &[],
    defaults: || json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}),
    read,
};

pub(super) fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(config)?;
    decoder.refuse_window(config)?;
    // The GGUF converter reorders each head's query and key rows so that partners are neighbours.
    decoder.attention.interleaved = config.is_gguf();
    Ok(decoder)
}
