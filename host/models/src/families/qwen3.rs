//! Qwen3: Qwen2 with a norm on each head of queries and keys in place of the biases.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;

pub(super) const FAMILY: Family = Family {
    name: "qwen3",
    aliases: &[],
    defaults: || {
        json!({
            "head_dim": 128,
            "max_position_embeddings": 32_768,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
        })
    },
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = super::qwen2::read_with_window(config)?;
    decoder.attention.head_norms = true;
    Ok(decoder)
}
