//! Gemma 3's language model: norms around each step, and mostly sliding layers with their own RoPE.

use forebay_planner::graph::Function;
use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::{Config, Key};
use crate::decoder::Decoder;
use crate::names::Names;
use crate::rope::{self, Rope};

pub(super) const FAMILY: Family = Family {
    name: "gemma3",
    aliases: &[("hidden_act", "hidden_activation")],
    defaults: || {
        json!({
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "sliding_window": 4096,
            "tie_word_embeddings": true,
        })
    },
    read,
};

const NAMES: Names = Names {
    // The last two are those of checkpoints that also hold a vision encoder.
    roots: &["model.", "language_model.model.", "model.language_model."],
    heads: &["lm_head", "language_model.lm_head"],
    feed_forward_norm: "pre_feedforward_layernorm",
    ..Names::TRANSFORMERS
};

/// The 27B model's depth. It alone does not scale scores by the head's size, and GGUF does not say.
const LAYERS_OF_27B: usize = 62;

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(config)?;
    if config.is_gguf() {
        decoder.feed_forward.function = Function::GELU;
    } else {
        decoder.names = NAMES;
        // The GGUF converter has added this to the stored gains.
        decoder.norms.weight_offset = 1.0;
    }
    decoder.norms.after_sublayers = true;
    decoder.attention.head_norms = true;
    decoder.attention.window_rope = Some(window_rope(config, &decoder)?);
    decoder.embedding_scale = (decoder.width as f32).sqrt();

    let period = Key("sliding_window_pattern", "attention.sliding_window_pattern");
    let period = config.count(period, u32::MAX)?.unwrap_or(6) as usize;
    decoder.slide(config, |layer| !(layer + 1).is_multiple_of(period))?;

    let implied = match decoder.layers.len() {
        LAYERS_OF_27B => decoder.width / decoder.attention.heads,
        _ => decoder.attention.head_dim,
    };
    let scalar = config.positive(Key::json("query_pre_attn_scalar"))?.unwrap_or(implied.into());
    decoder.scale_scores(|_| scalar.sqrt().recip());
    Ok(decoder)
}

fn window_rope(config: &Config, decoder: &Decoder) -> Result<Rope, ModelError> {
    let (head_dim, context) = (decoder.attention.head_dim, decoder.context);
    let theta = config.positive(rope::WINDOW_THETA)?.unwrap_or(10_000.0);
    let nested = config.section(rope::PARAMETERS)?;
    let section = nested.map(|nested| nested.section(Key::json("sliding_attention")));
    match section.transpose()?.flatten() {
        Some(section) => Rope::read_section(config, Some(&section), theta, head_dim, context),
        None => Ok(Rope::plain(theta, head_dim, context)),
    }
}
