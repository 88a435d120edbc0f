//! Qwen3-MoE: Qwen3 with experts.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::{Config, Key};
use crate::decoder::Decoder;
use crate::experts::Experts;

pub(super) const FAMILY: Family = Family {
    name: "qwen3_moe",
    aliases: &[("num_local_experts", "num_experts")],
    defaults: || {
        json!({
            "num_key_value_heads": 4,
            "max_position_embeddings": 32_768,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        })
    },
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(config)?;
    if config.flag(Key::json("use_sliding_window"))? == Some(true) {
        decoder.slide(config, |_| true)?;
    } else if config.is_gguf() {
        decoder.refuse_window(config)?;
    }
    decoder.attention.head_norms = true;

    let mut experts = Experts::read(config, &decoder)?;
    // GGUF files do not say, and llama.cpp renormalises, as every published config does.
    experts.read_renormalize(config, config.is_gguf())?;
    experts.read_dense_layers(config)?;
    Ok(Decoder { experts: Some(experts), ..decoder })
}
