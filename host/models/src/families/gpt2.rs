//! GPT-2: learned positions, LayerNorm, biases everywhere, and matrices stored `[K, N]`.

use forebay_planner::graph::Function;
use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::{Config, Key};
use crate::decoder::{Decoder, Gate};
use crate::names::Names;

pub(super) const FAMILY: Family = Family {
    name: "gpt2",
    aliases: &[
        ("hidden_size", "n_embd"),
        ("intermediate_size", "n_inner"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
        ("hidden_act", "activation_function"),
        ("rms_norm_eps", "layer_norm_epsilon"),
        ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
    ],
    defaults: || {
        json!({
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "n_positions": 1024,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": true,
        })
    },
    read,
};

const NAMES: Names = Names {
    roots: &["transformer.", ""],
    embedding: "wte",
    positions: "wpe",
    final_norm: "ln_f",
    layers: "h.",
    mixer_norm: "ln_1",
    fused_qkv: "attn.c_attn",
    attention_out: "attn.c_proj",
    feed_forward_norm: "ln_2",
    up: "mlp.c_fc",
    down: "mlp.c_proj",
    ..Names::TRANSFORMERS
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(config)?;
    if config.is_gguf() {
        decoder.feed_forward.function = Function::GELU;
    } else {
        decoder.names = NAMES;
        decoder.transposed = true;
    }
    decoder.norms.centered = true;
    decoder.attention.rope = None;
    decoder.attention.fused = true;
    decoder.attention.qkv_bias = true;
    decoder.attention.out_bias = true;
    decoder.feed_forward.gate = Gate::None;
    decoder.feed_forward.bias = true;

    let by_size = config.flag(Key::json("scale_attn_weights"))?.unwrap_or(true);
    let by_depth = config.flag(Key::json("scale_attn_by_inverse_layer_idx"))?.unwrap_or(false);
    let scale = if by_size { f64::from(decoder.attention.head_dim).sqrt().recip() } else { 1.0 };
    decoder.scale_scores(|layer| if by_depth { scale / (layer + 1) as f64 } else { scale });
    Ok(decoder)
}
