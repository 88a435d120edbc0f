//! GPT-2: learned position embeddings, LayerNorm, biases everywhere, and matrices stored `[K, N]`.

use forebay_planner::graph::Function;
use serde_json::json;

use crate::blocks::{Attention, Gate};
use crate::config::{Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::names::Names;

pub(super) const FAMILY: Family = Family {
    name: "gpt2",
    is_moe: false,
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
    build,
};

const NAMES: Names = Names {
    roots: &["transformer.", ""],
    embedding: "wte",
    positions: "wpe",
    final_norm: "ln_f",
    layers: "h.",
    transposed: true,
    mixer_norm: "ln_1",
    fused_qkv: "attn.c_attn",
    attention_out: "attn.c_proj",
    ffn_norm: "ln_2",
    up: "mlp.c_fc",
    down: "mlp.c_proj",
    ..Names::TRANSFORMERS
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let mut params = Hyperparameters::read(config)?;
    if config.is_gguf() {
        params.ffn.activation = Function::GELU;
    } else {
        params.names = NAMES;
    }
    params.norm.is_layer_norm = true;
    params.ffn.gate = Gate::None;
    params.ffn.bias = true;

    let by_size = config.flag(Key::json("scale_attn_weights"))?.unwrap_or(true);
    let by_depth = config.flag(Key::json("scale_attn_by_inverse_layer_idx"))?.unwrap_or(false);
    let scale = if by_size { f64::from(params.head_dim).sqrt().recip() } else { 1.0 };
    let mut model = params.model(|layer| {
        let scale = if by_depth { scale / (layer + 1) as f64 } else { scale };
        let attention = Attention {
            scale: scale as f32,
            rope: None,
            fused_qkv: true,
            qkv_bias: true,
            out_bias: true,
            ..params.attention()
        };
        vec![params.mixer_block(attention), params.ffn_block()]
    });
    model.embedding.learned_positions = Some(params.context);
    model.max_positions = params.context;
    Ok(model)
}
