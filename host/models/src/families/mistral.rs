//! Mistral: Llama with a sliding window. Its GGUF files call themselves Llama.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;

pub(super) const FAMILY: Family = Family {
    name: "mistral",
    aliases: &[],
    defaults: || {
        json!({
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
        })
    },
    read,
};

pub(super) fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(config)?;
    decoder.slide(config, |_| true)?;
    decoder.attention.interleaved = config.is_gguf();
    Ok(decoder)
}
