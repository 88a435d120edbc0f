//! Qwen3.5's language models, dense and MoE: Qwen3-Next with its tensors laid out anew.

use super::qwen3_next::{Hybrid, defaults};
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::model::Model;

pub(super) const FAMILY: Family =
    Family { name: "qwen3_5", is_moe: false, aliases: &[], defaults, build };

pub(super) const MOE_FAMILY: Family = Family {
    name: "qwen3_5_moe",
    is_moe: true,
    aliases: &[("num_local_experts", "num_experts")],
    defaults,
    build: |config| read(config)?.moe_model(config),
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let hybrid = read(config)?;
    let params = &hybrid.params;
    let model = params.model(|layer| vec![hybrid.mixer_block(layer), params.ffn_block()]);
    Ok(hybrid.with_mtp(model, params.ffn_block()))
}

fn read(config: &Config) -> Result<Hybrid, ModelError> {
    let mut hybrid = Hybrid::read(config)?;
    // The GGUF converter reorders the value heads.
    hybrid.delta_net.tiled_heads = config.is_gguf();
    Ok(hybrid)
}
