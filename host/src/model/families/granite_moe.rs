//! GraniteMoE: Granite with experts.

use serde_json::json;

use super::Family;
use crate::model::ModelError;
use crate::model::config::Config;
use crate::model::decoder::Decoder;
use crate::model::experts::Experts;

pub(super) const FAMILY: Family = Family {
    name: "granitemoe",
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
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let decoder = super::granite::read(config)?;
    Ok(Decoder { experts: Some(Experts::read(config, &decoder)?), ..decoder })
}
