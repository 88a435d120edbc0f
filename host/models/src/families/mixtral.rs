//! Mixtral: Mistral with an MoE in every layer. Its GGUF files call themselves Llama.

use serde_json::json;

use super::llama;
use crate::blocks::{Attention, Moe};
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "mixtral",
    is_moe: true,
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
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let params = Hyperparameters::read(config)?;
    let windows = params.sliding_windows(config, |_| true)?;
    let moe = Moe::read(config, params.ffn)?;
    Ok(params.model(|layer| {
        let attention =
            Attention { sliding_window: windows[layer], ..llama::attention(config, &params) };
        vec![params.mixer_block(attention), params.moe_block(moe)]
    }))
}
