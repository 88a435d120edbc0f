//! MiniMax-M2: GQA with a QK-norm across all heads and RoPE on half of each, and in every layer an
//! MoE with a sigmoid router.

use forebay_shared::program::Scoring;
use serde_json::json;

use crate::blocks::{Attention, Moe, QkNorm};
use crate::config::{CHANGES_RESULT, Config, Key, MAX_HEADS};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::rope::PARTIAL_ROTARY_FACTOR;

pub(super) const FAMILY: Family = Family {
    name: "minimax_m2",
    is_moe: true,
    aliases: &[("num_local_experts", "num_experts")],
    defaults: || {
        json!({
            "num_key_value_heads": 8,
            "head_dim": 128,
            "intermediate_size": 1536,
            "max_position_embeddings": 196_608,
            "rms_norm_eps": 1e-6,
            "rope_theta": 5e6,
            "num_local_experts": 256,
            "num_experts_per_tok": 8,
        })
    },
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    refuse_other_designs(config)?;
    let params =
        Hyperparameters::read_allowing(&with_rotary_factor(config)?, &[PARTIAL_ROTARY_FACTOR])?;
    params.refuse_sliding_window(config)?;
    let attention = Attention { qk_norm: QkNorm::AcrossHeads, ..params.attention() };
    let mut moe = Moe::read(config, params.ffn)?;
    moe.routing.scoring = Scoring::SIGMOID;
    moe.score_correction_bias = true;
    Ok(params.model(|_| vec![params.mixer_block(attention.clone()), params.moe_block(moe)]))
}

/// The published config gives the rotated part of a head as a count of values.
fn with_rotary_factor(config: &Config) -> Result<Config, ModelError> {
    let rotary_dim = config.count(Key::json("rotary_dim"), MAX_HEADS)?;
    let Some(rotary_dim) = rotary_dim.filter(|_| config.get(PARTIAL_ROTARY_FACTOR).is_none())
    else {
        return Ok(config.clone());
    };
    let head_dim = config.required_count(Key::json("head_dim"), MAX_HEADS)?;
    Ok(config.with(PARTIAL_ROTARY_FACTOR, f64::from(rotary_dim) / f64::from(head_dim)))
}

/// Settings that the publisher's own code reads, and that every published model has alike.
fn refuse_other_designs(config: &Config) -> Result<(), ModelError> {
    const ATTENTION_TYPES: Key = Key::json("attn_type_list");
    config.refuse_unless(Key::json("scoring_func"), "sigmoid")?;
    config.refuse_unless(Key::gguf("expert_gating_func"), 2)?;
    config.refuse_unless(Key::json("qk_norm_type"), "per_layer")?;
    config.refuse_if_off(Key::json("use_qk_norm"), CHANGES_RESULT)?;
    config.refuse_if_off(Key::json("use_routing_bias"), CHANGES_RESULT)?;
    config.refuse_if_on(Key::json("shared_intermediate_size"), CHANGES_RESULT)?;
    let types = config.read(ATTENTION_TYPES, "a list", |list| list.as_array())?;
    if types.into_iter().flatten().any(|kind| kind != 1) {
        return Err(config.unsupported(ATTENTION_TYPES, "every layer must have full attention"));
    }
    Ok(())
}
