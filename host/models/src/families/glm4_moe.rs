//! GLM-4.5 to 4.7: DeepSeek-V3's experts under plain attention, whose RoPE turns half of each head.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::{Config, Key};
use crate::decoder::Decoder;
use crate::names::Names;

pub(super) const FAMILY: Family = Family {
    name: "glm4_moe",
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
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read_with_partial_rope(config)?;
    decoder.refuse_window(config)?;
    if config.is_gguf() {
        decoder.names = Names::GGUF_POST_ATTENTION;
    }
    decoder.attention.out_bias = false;
    decoder.attention.head_norms = config.flag(Key::json("use_qk_norm"))?.unwrap_or(false);
    Ok(Decoder { experts: Some(super::deepseek_v3::experts(config, &decoder)?), ..decoder })
}
