//! GraniteMoE: Granite with experts.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;
use crate::experts::Experts;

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
