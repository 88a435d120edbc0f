//! OLMoE: experts, and one norm over all heads of the queries, and one over those of the keys.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::{CHANGES_RESULT, Config, Key};
use crate::decoder::Decoder;
use crate::experts::Experts;

pub(super) const FAMILY: Family = Family {
    name: "olmoe",
    aliases: &[("num_local_experts", "num_experts")],
    defaults: || {
        json!({
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "num_local_experts": 64,
            "num_experts_per_tok": 8,
        })
    },
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    config.refuse_if_on(Key::json("clip_qkv"), CHANGES_RESULT)?;
    let mut decoder = Decoder::read(config)?;
    decoder.refuse_window(config)?;
    decoder.attention.whole_norms = true;

    let mut experts = Experts::read(config, &decoder)?;
    experts.read_renormalize(config, false)?;
    Ok(Decoder { experts: Some(experts), ..decoder })
}
