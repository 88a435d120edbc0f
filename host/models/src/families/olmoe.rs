//! OLMoE: an MoE in every layer, and a QK-norm across all heads.

use serde_json::json;

use crate::blocks::{Attention, Moe, QkNorm};
use crate::config::{CHANGES_RESULT, Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "olmoe",
    is_moe: true,
    aliases: &[("num_local_experts", "num_experts")],
    defaults: || {
        json!({
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "num_local_experts": 64,
            "num_experts_per_tok": 8,
        })
    },
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    config.refuse_if_on(Key::json("clip_qkv"), CHANGES_RESULT)?;
    let params = Hyperparameters::read(config)?;
    params.refuse_sliding_window(config)?;
    let attention = Attention { qk_norm: QkNorm::AcrossHeads, ..params.attention() };
    let mut moe = Moe::read(config, params.ffn)?;
    moe.read_renormalize(config, false)?;
    Ok(params.model(|_| vec![params.mixer_block(attention.clone()), params.moe_block(moe)]))
}
