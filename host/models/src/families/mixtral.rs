//! Mixtral: Mistral with experts. Its GGUF files call themselves Llama.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;
use crate::experts::Experts;

pub(super) const FAMILY: Family = Family {
    name: "mixtral",
    aliases: &[("num_local_experts", "num_experts")],
    defaults: || {
        json!({
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        })
    },
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let decoder = super::mistral::read(config)?;
    Ok(Decoder { experts: Some(Experts::read(config, &decoder)?), ..decoder })
}
