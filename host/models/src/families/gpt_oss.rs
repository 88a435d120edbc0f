//! gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamp.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::{Config, Key};
use crate::decoder::Decoder;
use crate::experts::Experts;
use crate::names::Names;
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family {
    name: "gpt_oss",
    aliases: &[],
    defaults: || {
        json!({
            "head_dim": 64,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150_000.0,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": false,
                "original_max_position_embeddings": 4096,
            },
            "sliding_window": 128,
            "attention_bias": true,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        })
    },
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(config)?;
    if config.is_gguf() {
        decoder.names = Names::GGUF_POST_ATTENTION;
        // The published files are older than this key.
        let config = config.clone().in_dialect(&[], json!({"rope.scaling.yarn_truncate": false}));
        decoder.attention.rope =
            Some(Rope::read(&config, decoder.attention.head_dim, decoder.context)?);
    }
    decoder.slide(config, |layer| layer % 2 == 0)?;
    decoder.attention.sinks = true;

    let mut experts = Experts::read(config, &decoder)?;
    (experts.router_bias, experts.bias) = (true, true);
    experts.interleaved = !config.is_gguf();
    experts.gating.limit = config.positive(Key::json("swiglu_limit"))?.unwrap_or(7.0) as f32;
    experts.gating.slope = config.positive(Key::json("swiglu_alpha"))?.unwrap_or(1.702) as f32;
    experts.gating.up_offset = 1.0;
    Ok(Decoder { experts: Some(experts), ..decoder })
}
