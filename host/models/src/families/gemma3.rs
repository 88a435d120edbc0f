//! Gemma 3's language model: norms before and after each sublayer, GeGLU, and mostly
//! sliding-window layers, which have a RoPE of their own.

use std::rc::Rc;

use forebay_planner::graph::Function;
use serde_json::json;

use crate::block::Residual;
use crate::blocks::{Attention, QkNorm};
use crate::config::{Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::gguf_keys::sliding_layers;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::names::Names;
use crate::rope::{self, Rope};

pub(super) const FAMILY: Family = Family {
    name: "gemma3",
    is_moe: false,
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
    build,
};

const NAMES: Names = Names {
    // The last two are those of checkpoints that also hold a vision encoder.
    roots: &["model.", "language_model.model.", "model.language_model."],
    lm_heads: &["lm_head", "language_model.lm_head"],
    ffn_norm: "pre_feedforward_layernorm",
    ..Names::TRANSFORMERS
};

/// The 27B model's depth. It alone does not scale scores by the head's size, and GGUF does not say.
const LAYERS_OF_27B: usize = 62;

fn build(config: &Config) -> Result<Model, ModelError> {
    let mut params = Hyperparameters::read(config)?;
    if config.is_gguf() {
        params.ffn.activation = Function::GELU;
    } else {
        params.names = NAMES;
        // The GGUF converter has added this to the stored norm weights.
        params.norm.weight_offset = 1.0;
    }
    let local_rope = Rc::new(read_local_rope(config, &params)?);
    let pattern = Key("sliding_window_pattern", "attention.sliding_window_pattern");
    let slides = sliding_layers(config, pattern, params.layers, 6)?;
    let windows = params.sliding_windows(config, |layer| slides[layer])?;

    let implied = match params.layers {
        LAYERS_OF_27B => params.hidden_size / params.heads,
        _ => params.head_dim,
    };
    let scalar = config.positive(Key::json("query_pre_attn_scalar"))?.unwrap_or(implied.into());

    let mixer =
        Residual { post_norm: Some(params.names.mixer_post_norm), ..params.mixer_residual() };
    let ffn = Residual { post_norm: Some(params.names.ffn_post_norm), ..params.ffn_residual() };
    let mut model = params.model(|layer| {
        let rope = if windows[layer].is_some() { &local_rope } else { &params.rope };
        let attention = Attention {
            scale: scalar.sqrt().recip() as f32,
            sliding_window: windows[layer],
            rope: Some(rope.clone()),
            qk_norm: QkNorm::PerHead,
            ..params.attention()
        };
        vec![mixer.around(attention), ffn.around(params.ffn)]
    });
    model.embedding.scale = (params.hidden_size as f32).sqrt();
    Ok(model)
}

/// The RoPE of the sliding-window layers.
fn read_local_rope(config: &Config, params: &Hyperparameters) -> Result<Rope, ModelError> {
    let Hyperparameters { head_dim, context, .. } = *params;
    let theta = config.positive(rope::LOCAL_THETA)?.unwrap_or(10_000.0);
    let nested = config.section(rope::PARAMETERS)?;
    let section = nested.map(|nested| nested.section(Key::json("sliding_attention")));
    match section.transpose()?.flatten() {
        Some(section) => Rope::read_section(config, Some(&section), theta, head_dim, context),
        None => {
            let attention_factor = config.positive(rope::EXTRA_ATTENTION_FACTOR)?.unwrap_or(1.0);
            Ok(Rope { attention_factor, ..Rope::plain(theta, head_dim, context) })
        }
    }
}
