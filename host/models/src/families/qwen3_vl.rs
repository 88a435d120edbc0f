//! Qwen3-VL's language models: Qwen3 and Qwen3-MoE with M-RoPE, which for text is plain RoPE.

use serde_json::json;

use super::qwen2_moe;
use crate::blocks::{Attention, Moe, QkNorm};
use crate::config::{CHANGES_RESULT, Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "qwen3_vl",
    is_moe: false,
    aliases: &[],
    defaults: || {
        json!({
            "head_dim": 128,
            "max_position_embeddings": 128_000,
            "rms_norm_eps": 1e-6,
            "rope_theta": 5e5,
        })
    },
    build,
};

pub(super) const MOE_FAMILY: Family = Family {
    name: "qwen3_vl_moe",
    is_moe: true,
    aliases: &[("num_local_experts", "num_experts")],
    defaults: || {
        json!({
            "num_key_value_heads": 16,
            "max_position_embeddings": 128_000,
            "rms_norm_eps": 1e-6,
            "rope_theta": 5e5,
            "num_local_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
        })
    },
    build: build_moe,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let (params, attention) = read(config)?;
    Ok(params.model(|_| vec![params.mixer_block(attention.clone()), params.ffn_block()]))
}

fn build_moe(config: &Config) -> Result<Model, ModelError> {
    let (params, attention) = read(config)?;
    config.refuse_if_off(Key("norm_topk_prob", "expert_weights_norm"), CHANGES_RESULT)?;
    let moe = Moe::read(config, params.ffn)?;
    let is_sparse = qwen2_moe::sparse_layers(config, &params)?;
    Ok(params.model(|layer| {
        let ffn = params.moe_or_ffn_block(is_sparse[layer].then_some(moe));
        vec![params.mixer_block(attention.clone()), ffn]
    }))
}

fn read(config: &Config) -> Result<(Hyperparameters, Attention), ModelError> {
    config.refuse_if_on(Key("use_sliding_window", "attention.sliding_window"), CHANGES_RESULT)?;
    let params = Hyperparameters::read(config)?.multimodal(config);
    let attention = Attention { qk_norm: QkNorm::PerHead, ..params.attention() };
    Ok((params, attention))
}
