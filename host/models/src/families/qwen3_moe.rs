//! Qwen3-MoE: Qwen3 with routed experts.

use serde_json::json;

use super::{qwen2, qwen2_moe};
use crate::blocks::{Attention, Moe, QkNorm};
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "qwen3_moe",
    is_moe: true,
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
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let params = Hyperparameters::read(config)?;
    let mut windows = vec![None; params.layers];
    if qwen2::uses_sliding_window(config, &params)? {
        windows = params.sliding_windows(config, |_| true)?;
    }
    let attention = Attention { qk_norm: QkNorm::PerHead, ..params.attention() };

    let mut moe = Moe::read(config, params.ffn)?;
    // GGUF files do not say, and llama.cpp renormalises, as every published config does.
    moe.read_renormalize(config, config.is_gguf())?;
    let is_sparse = qwen2_moe::sparse_layers(config, &params)?;

    Ok(params.model(|layer| {
        vec![
            params.mixer_block(Attention { sliding_window: windows[layer], ..attention.clone() }),
            params.moe_or_ffn_block(is_sparse[layer].then_some(moe)),
        ]
    }))
}
