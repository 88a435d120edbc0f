//! Qwen3-VL's language model: Qwen3 with M-RoPE, which for text is plain RoPE.

use serde_json::json;

use crate::blocks::{Attention, QkNorm};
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

fn build(config: &Config) -> Result<Model, ModelError> {
    let (params, attention) = read(config)?;
    Ok(params.model(|_| vec![params.mixer_block(attention.clone()), params.ffn_block()]))
}

fn read(config: &Config) -> Result<(Hyperparameters, Attention), ModelError> {
    config.refuse_if_on(Key("use_sliding_window", "attention.sliding_window"), CHANGES_RESULT)?;
    let params = Hyperparameters::read(config)?.multimodal(config);
    let attention = Attention { qk_norm: QkNorm::PerHead, ..params.attention() };
    Ok((params, attention))
}
