//! GLM-4.5 to 4.7: DeepSeek-V3's MoE, and GQA whose RoPE rotates half of each head.

use serde_json::json;

use super::deepseek_v3;
use crate::blocks::{Attention, QkNorm};
use crate::config::{Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::names::Names;
use crate::rope::PARTIAL_ROTARY_FACTOR;

pub(super) const FAMILY: Family = Family {
    name: "glm4_moe",
    is_moe: true,
    aliases: &[("num_local_experts", "n_routed_experts")],
    defaults: || {
        json!({
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 1408,
            "n_shared_experts": 1,
            "first_k_dense_replace": 1,
        })
    },
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let mut params = Hyperparameters::read_allowing(config, &[PARTIAL_ROTARY_FACTOR])?;
    params.refuse_sliding_window(config)?;
    if config.is_gguf() {
        params.names = Names::GGUF_POST_ATTENTION;
    }
    let mut attention = Attention { out_bias: false, ..params.attention() };
    if config.flag(Key::json("use_qk_norm"))? == Some(true) {
        attention.qk_norm = QkNorm::PerHead;
    }
    let moe = deepseek_v3::read_moe(config, &params)?;
    let blocks = |moe| vec![params.mixer_block(attention.clone()), params.moe_or_ffn_block(moe)];
    Ok(deepseek_v3::with_mtp(params.model(|layer| blocks(moe[layer])), &moe, blocks))
}
