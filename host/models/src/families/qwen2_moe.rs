//! Qwen2-MoE: Qwen2 with experts, beside one that all tokens share.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::{self, Config, Key};
use crate::decoder::{Decoder, MAX_WIDTH};
use crate::experts::{Experts, SharedExpert};

pub(super) const FAMILY: Family = Family {
    name: "qwen2_moe",
    aliases: &[("num_local_experts", "num_experts")],
    defaults: || {
        json!({
            "num_key_value_heads": 16,
            "max_position_embeddings": 32_768,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
            "num_local_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
        })
    },
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(config)?;
    if config.flag(Key::json("use_sliding_window"))? == Some(true) {
        let end = config.read(Key::json("max_window_layers"), "a whole number", config::whole)?;
        decoder.slide(config, |layer| layer % 2 == 0 && layer < end.unwrap_or(28) as usize)?;
    } else if config.is_gguf() {
        decoder.refuse_window(config)?;
    }
    decoder.attention.qkv_bias = config.flag(Key::json("qkv_bias"))?.unwrap_or(!config.is_gguf());
    decoder.attention.out_bias = false;

    let mut experts = Experts::read(config, &decoder)?;
    experts.read_renormalize(config, false)?;
    experts.read_dense_layers(config)?;
    let width = Key("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    let width = config.count(width, MAX_WIDTH)?.unwrap_or(decoder.feed_forward.width);
    experts.shared = Some(SharedExpert { width, gated: true });
    Ok(Decoder { experts: Some(experts), ..decoder })
}
