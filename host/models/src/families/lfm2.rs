//! LFM2: a hybrid with a gated short convolution in most layers, and GQA in the rest.

use serde_json::json;

use crate::blocks::{Attention, QkNorm, ShortConv};
use crate::config::{Config, Key, MAX_KERNEL_SIZE, MAX_SIZE};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::{Hyperparameters, KV_HEADS};
use crate::model::Model;
use crate::names::Names;

pub(super) const FAMILY: Family = Family {
    name: "lfm2",
    is_moe: false,
    aliases: &[
        ("intermediate_size", "block_ff_dim"),
        ("rms_norm_eps", "norm_eps"),
        ("tie_word_embeddings", "tie_embedding"),
    ],
    defaults: || {
        json!({
            "num_key_value_heads": 8,
            "max_position_embeddings": 128_000,
            "norm_eps": 1e-5,
            "rope_theta": 1e6,
            "tie_word_embeddings": true,
            "conv_L_cache": 3,
            "block_auto_adjust_ff_dim": true,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
        })
    },
    build,
};

const NAMES: Names = Names {
    final_norm: "embedding_norm",
    mixer_norm: "operator_norm",
    query_norm: "self_attn.q_layernorm",
    key_norm: "self_attn.k_layernorm",
    attention_out: "self_attn.out_proj",
    ffn_norm: "ffn_norm",
    gate: "feed_forward.w1",
    up: "feed_forward.w3",
    down: "feed_forward.w2",
    ..Names::TRANSFORMERS
};
const GGUF_NAMES: Names = Names { final_norm: "token_embd_norm", ..Names::GGUF };

fn build(config: &Config) -> Result<Model, ModelError> {
    let mut params = Hyperparameters::read(config)?;
    params.refuse_sliding_window(config)?;
    params.names = if config.is_gguf() { GGUF_NAMES } else { NAMES };
    params.ffn.intermediate_size = adjusted_ffn_size(config, params.ffn.intermediate_size)?;

    let attention = Attention { qk_norm: QkNorm::PerHead, ..params.attention() };
    let conv = ShortConv {
        kernel_size: config
            .required_count(Key("conv_L_cache", "shortconv.l_cache"), MAX_KERNEL_SIZE)?,
        bias: config.flag(Key::json("conv_bias"))?.unwrap_or(false),
    };
    let is_conv = conv_layers(config, &params)?.unwrap_or(vec![false; params.layers]);
    Ok(params.model(|layer| {
        let mixer = if is_conv[layer] {
            params.mixer_block(conv)
        } else {
            params.mixer_block(attention.clone())
        };
        vec![mixer, params.ffn_block()]
    }))
}

fn conv_layers(config: &Config, params: &Hyperparameters) -> Result<Option<Vec<bool>>, ModelError> {
    if config.is_gguf() {
        return config.list(KV_HEADS, params.layers, "counts", |kv_heads| Some(kv_heads == 0));
    }
    if let Some(stated) = params.layers_of_type(config, "conv")? {
        return Ok(Some(stated));
    }
    let attending = config.layer_indices(Key::json("full_attn_idxs"))?;
    Ok(attending
        .map(|list| (0..params.layers as u32).map(|layer| !list.contains(&layer)).collect()))
}

/// The config gives the intermediate size that an FFN without a gate would have.
fn adjusted_ffn_size(config: &Config, stated: u32) -> Result<u32, ModelError> {
    if config.flag(Key::json("block_auto_adjust_ff_dim"))? != Some(true) {
        return Ok(stated);
    }
    let gated = 2 * stated / 3;
    let Some(factor) = config.positive(Key::json("block_ffn_dim_multiplier"))? else {
        return Ok(gated.max(1));
    };
    let multiple = config.required_count(Key::json("block_multiple_of"), MAX_SIZE)?;
    Ok(((factor * f64::from(gated)) as u32).clamp(1, MAX_SIZE).next_multiple_of(multiple))
}
