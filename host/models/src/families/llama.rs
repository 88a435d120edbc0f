//! Llama 2 and 3, and the many models in their shape, such as SmolLM2: GQA with RoPE, a SwiGLU FFN,
//! and RMSNorm before each.

use serde_json::json;

use crate::blocks::Attention;
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "llama",
    is_moe: false,
    aliases: &[],
    defaults: || json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}),
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let params = Hyperparameters::read(config)?;
    params.refuse_sliding_window(config)?;
    Ok(params.model(|_| vec![params.mixer_block(attention(config, &params)), params.ffn_block()]))
}

pub(super) fn attention(config: &Config, params: &Hyperparameters) -> Attention {
    // The GGUF converter reorders each head's query and key rows so that RoPE pairs neighbours.
    Attention { interleaved_rope: config.is_gguf(), ..params.attention() }
}
