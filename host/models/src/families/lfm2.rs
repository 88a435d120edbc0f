//! LFM2: most layers mix positions with a short convolution, whose state has a fixed size.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::{self, Config, Key};
use crate::decoder::{Decoder, KV_HEADS, MAX_TAPS, MAX_WIDTH, Mixer};
use crate::names::Names;

pub(super) const FAMILY: Family = Family {
    name: "lfm2",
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
    read,
};

const NAMES: Names = Names {
    final_norm: "embedding_norm",
    mixer_norm: "operator_norm",
    query_norm: "self_attn.q_layernorm",
    key_norm: "self_attn.k_layernorm",
    attention_out: "self_attn.out_proj",
    feed_forward_norm: "ffn_norm",
    gate: "feed_forward.w1",
    up: "feed_forward.w3",
    down: "feed_forward.w2",
    ..Names::TRANSFORMERS
};
const GGUF_NAMES: Names = Names { final_norm: "token_embd_norm", ..Names::GGUF };

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(config)?;
    decoder.refuse_window(config)?;
    decoder.names = if config.is_gguf() { GGUF_NAMES } else { NAMES };
    decoder.attention.head_norms = true;
    decoder.feed_forward.width = adjusted_width(config, decoder.feed_forward.width)?;

    let taps = config.required_count(Key("conv_L_cache", "shortconv.l_cache"), MAX_TAPS)?;
    let bias = config.flag(Key::json("conv_bias"))?.unwrap_or(false);
    let convolves = convolution_layers(config, &decoder)?.unwrap_or_default();
    for (layer, _) in decoder.layers.iter_mut().zip(convolves).filter(|&(_, convolves)| convolves) {
        *layer = Mixer::Convolution { taps, bias };
    }
    Ok(decoder)
}

fn convolution_layers(config: &Config, decoder: &Decoder) -> Result<Option<Vec<bool>>, ModelError> {
    let layers = decoder.layers.len();
    if config.is_gguf() {
        return config.list(KV_HEADS, layers, "counts", |kv_heads| Some(kv_heads == 0));
    }
    if let Some(stated) = decoder.layers_of_type(config, "conv")? {
        return Ok(Some(stated));
    }
    config.read(Key::json("full_attn_idxs"), "a list of layers", |list| {
        let attending: Vec<u32> =
            list.as_array()?.iter().map(config::whole).collect::<Option<_>>()?;
        Some((0..layers as u32).map(|layer| !attending.contains(&layer)).collect())
    })
}

/// The config gives the width that an ungated step would have.
fn adjusted_width(config: &Config, stated: u32) -> Result<u32, ModelError> {
    if config.flag(Key::json("block_auto_adjust_ff_dim"))? != Some(true) {
        return Ok(stated);
    }
    let gated = 2 * stated / 3;
    let Some(factor) = config.positive(Key::json("block_ffn_dim_multiplier"))? else {
        return Ok(gated.max(1));
    };
    let multiple = config.required_count(Key::json("block_multiple_of"), MAX_WIDTH)?;
    Ok(((factor * f64::from(gated)) as u32).clamp(1, MAX_WIDTH).next_multiple_of(multiple))
}
