//! Qwen2-MoE: Qwen2 with routed experts and a gated shared expert.

use serde_json::json;

use super::qwen2;
use crate::blocks::{Attention, Moe, SharedExpert};
use crate::config::{Config, Key, MAX_SIZE};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "qwen2_moe",
    is_moe: true,
    aliases: &[("num_local_experts", "num_experts")],
    defaults: || {
        json!({
            "num_key_value_heads": 16,
            "max_position_embeddings": 32_768,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
            "num_local_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
        })
    },
    build,
};

pub(super) const SHARED_EXPERT_SIZE: Key =
    Key("shared_expert_intermediate_size", "expert_shared_feed_forward_length");

fn build(config: &Config) -> Result<Model, ModelError> {
    let params = Hyperparameters::read(config)?;
    let mut windows = vec![None; params.layers];
    if qwen2::uses_sliding_window(config, &params)? {
        let end = qwen2::max_window_layers(config)?;
        windows = params.sliding_windows(config, |layer| layer % 2 == 0 && layer < end)?;
    }
    let qkv_bias = config.flag(Key::json("qkv_bias"))?.unwrap_or(!config.is_gguf());

    let mut moe = Moe::read(config, params.ffn)?;
    moe.read_renormalize(config, false)?;
    let is_sparse = sparse_layers(config, &params)?;
    let intermediate_size =
        config.count(SHARED_EXPERT_SIZE, MAX_SIZE)?.unwrap_or(params.ffn.intermediate_size);
    moe.shared = Some(SharedExpert { intermediate_size, gated: true });

    Ok(params.model(|layer| {
        let attention = Attention {
            sliding_window: windows[layer],
            qkv_bias,
            out_bias: false,
            ..params.attention()
        };
        vec![
            params.mixer_block(attention),
            params.moe_or_ffn_block(is_sparse[layer].then_some(moe)),
        ]
    }))
}

/// Which layers have an MoE. Qwen's configs have two ways to leave one dense.
pub(super) fn sparse_layers(
    config: &Config,
    params: &Hyperparameters,
) -> Result<Vec<bool>, ModelError> {
    let period = config.count(Key::json("decoder_sparse_step"), u32::MAX)?.unwrap_or(1);
    let dense = config.layer_indices(Key::json("mlp_only_layers"))?.unwrap_or_default();
    let is_sparse = |layer: u32| (layer + 1).is_multiple_of(period) && !dense.contains(&layer);
    Ok((0..params.layers as u32).map(is_sparse).collect())
}
