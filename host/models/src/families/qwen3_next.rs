//! Qwen3-Next: the gated delta rule in most layers, gated attention in the rest, and experts.

use serde_json::{Value, json};

use super::Family;
use crate::ModelError;
use crate::config::{Config, Key};
use crate::decoder::{Decoder, MAX_HEADS, MAX_TAPS, MAX_WIDTH, Mixer};
use crate::experts::{Experts, SharedExpert};
use crate::layers::DeltaNet;
use crate::names::Names;

pub(super) const FAMILY: Family = Family {
    name: "qwen3_next",
    aliases: &[("num_local_experts", "num_experts")],
    defaults,
    read: |config| with_experts(config, dense(config, false)?),
};

pub(super) fn defaults() -> Value {
    json!({
        "head_dim": 256,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    })
}

/// The second root is that of checkpoints that also hold a vision encoder.
const NAMES: Names = Names { roots: &["model.", "model.language_model."], ..Names::TRANSFORMERS };

/// All but the experts. `tiled_heads` is as in [`DeltaNet`].
pub(super) fn dense(config: &Config, tiled_heads: bool) -> Result<Decoder, ModelError> {
    config.refuse_if_off(Key::json("attn_output_gate"), "this family's attention must be gated")?;
    config.refuse_if_on(Key::json("use_sliding_window"), "this family has no sliding window")?;
    let mut decoder = Decoder::read_with_partial_rope(config)?;
    if config.is_gguf() {
        decoder.names = Names::GGUF_POST_ATTENTION;
    } else {
        decoder.names = NAMES;
        // The GGUF converter has added this to the stored gains.
        decoder.norms.weight_offset = 1.0;
    }
    decoder.attention.head_norms = true;
    decoder.attention.gated = true;

    let (delta, stated) = (delta(config, tiled_heads)?, recurrent_layers(config, &decoder)?);
    let period = Key("full_attention_interval", "full_attention_interval");
    let period = config.count(period, u32::MAX)?.unwrap_or(4) as usize;
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        if stated.as_ref().map_or(!(index + 1).is_multiple_of(period), |stated| stated[index]) {
            *layer = Mixer::DeltaNet(delta);
        }
    }
    Ok(decoder)
}

pub(super) fn with_experts(config: &Config, decoder: Decoder) -> Result<Decoder, ModelError> {
    let mut experts = Experts::read(config, &decoder)?;
    experts.read_renormalize(config, true)?;
    experts.read_dense_layers(config)?;
    let width = Key("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    experts.shared =
        Some(SharedExpert { width: config.required_count(width, MAX_WIDTH)?, gated: true });
    Ok(Decoder { experts: Some(experts), ..decoder })
}

fn recurrent_layers(config: &Config, decoder: &Decoder) -> Result<Option<Vec<bool>>, ModelError> {
    if !config.is_gguf() {
        return decoder.layers_of_type(config, "linear_attention");
    }
    // The list goes on over the layers for multi-token prediction.
    config.read(Key::gguf("attention.recurrent_layers"), "a flag for each layer", |list| {
        Some(list.as_array()?.get(..decoder.layers.len())?.iter().map(|flag| flag != 0).collect())
    })
}

fn delta(config: &Config, tiled_heads: bool) -> Result<DeltaNet, ModelError> {
    /// For each count and size, so that a layer's state stays within 32 bits.
    const MAX: u32 = MAX_HEADS / 8;
    const VALUE_HEADS: Key = Key("linear_num_value_heads", "ssm.time_step_rank");
    let key_heads = config.required_count(Key("linear_num_key_heads", "ssm.group_count"), MAX)?;
    let value_heads = config.required_count(VALUE_HEADS, MAX)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(config.bad(VALUE_HEADS, &format!("a multiple of the {key_heads} key heads")));
    }
    // GGUF gives the width of all value heads together.
    let together = if config.is_gguf() { value_heads } else { 1 };
    let values =
        config.required_count(Key("linear_value_head_dim", "ssm.inner_size"), MAX * together)?;
    Ok(DeltaNet {
        key_heads,
        key_dim: config.required_count(Key("linear_key_head_dim", "ssm.state_size"), MAX)?,
        value_heads,
        value_dim: values.div_ceil(together),
        taps: config.required_count(Key("linear_conv_kernel_dim", "ssm.conv_kernel"), MAX_TAPS)?,
        tiled_heads,
    })
}
