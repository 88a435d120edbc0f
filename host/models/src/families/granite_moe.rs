//! GraniteMoE: Granite with an MoE in every layer.

use serde_json::json;

use super::granite::Granite;
use crate::blocks::Moe;
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "granitemoe",
    is_moe: true,
    aliases: &[],
    defaults: || {
        json!({
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
            "attention_multiplier": 1.0,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        })
    },
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let granite = Granite::read(config)?;
    let moe = Moe::read(config, granite.params.ffn)?;
    Ok(granite.model(|residual| moe.into_block(residual)))
}
