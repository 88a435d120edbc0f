//! Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that are scaled by position.

use serde_json::json;

use super::llama;
use crate::blocks::Attention;
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::rope::{QueryScaling, with_whole_log_multiplier};

pub(super) const FAMILY: Family = Family {
    name: "ministral3",
    is_moe: false,
    aliases: &[],
    defaults: || {
        json!({
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16_384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        })
    },
    build,
};

/// The name of the multimodal model, and in GGUF also of the Mistral or Ministral 3 inside it.
pub(super) const MISTRAL3_FAMILY: Family = Family { name: "mistral3", ..FAMILY };

fn build(config: &Config) -> Result<Model, ModelError> {
    let (query_scaling, config) = QueryScaling::take(config)?;
    let config = &with_whole_log_multiplier(&config)?;
    let params = Hyperparameters::read(config)?.multimodal(config);
    let windows = params.sliding_windows(config, |_| true)?;
    let attention = Attention { query_scaling, ..llama::attention(config, &params) };
    Ok(params.model(|layer| {
        let attention = Attention { sliding_window: windows[layer], ..attention.clone() };
        vec![params.mixer_block(attention), params.ffn_block()]
    }))
}
