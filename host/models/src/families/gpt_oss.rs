//! gpt-oss: attention sinks, a sliding window in every other layer, and an MoE with biases and a
//! clamped SwiGLU.

use std::rc::Rc;

use serde_json::json;

use crate::blocks::{Attention, Moe};
use crate::config::{Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::gguf_keys::sliding_layers;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::names::Names;
use crate::rope::{LOCAL_THETA, Rope, THETA};

pub(super) const FAMILY: Family = Family {
    name: "gpt_oss",
    is_moe: true,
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
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let mut params = Hyperparameters::read(config)?;
    if config.is_gguf() {
        params.names = Names::GGUF_POST_ATTENTION;
        // The published files are older than this key.
        let config =
            config.clone().with_family_keys(&[], json!({"rope.scaling.yarn_truncate": false}));
        params.rope = Rc::new(Rope::read(&config, params.head_dim, params.context)?);
        if config.get(LOCAL_THETA).is_some_and(|local| Some(local) != config.get(THETA)) {
            return Err(config.unsupported(LOCAL_THETA, "this family has one RoPE for all layers"));
        }
    }
    let pattern = Key::gguf("attention.sliding_window_pattern");
    let slides = sliding_layers(config, pattern, params.layers, 2)?;
    let windows = params.sliding_windows(config, |layer| slides[layer])?;

    let mut moe = Moe {
        router_bias: true,
        expert_bias: true,
        interleaved_gate_up: !config.is_gguf(),
        ..Moe::read(config, params.ffn)?
    };
    moe.gating.limit = config.positive(Key::json("swiglu_limit"))?.unwrap_or(7.0) as f32;
    moe.gating.slope = config.positive(Key::json("swiglu_alpha"))?.unwrap_or(1.702) as f32;
    moe.gating.up_offset = 1.0;

    Ok(params.model(|layer| {
        let attention =
            Attention { sliding_window: windows[layer], sinks: true, ..params.attention() };
        vec![params.mixer_block(attention), params.moe_block(moe)]
    }))
}
