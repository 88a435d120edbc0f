//! Mistral: Llama with sliding-window attention. Its GGUF files call themselves Llama.

use serde_json::json;

use super::llama;
use crate::blocks::Attention;
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "mistral",
    is_moe: false,
    aliases: &[],
    defaults: || {
        json!({
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
        })
    },
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let params = Hyperparameters::read(config)?.multimodal(config);
    let windows = params.sliding_windows(config, |_| true)?;
    Ok(params.model(|layer| {
        let attention =
            Attention { sliding_window: windows[layer], ..llama::attention(config, &params) };
        vec![params.mixer_block(attention), params.ffn_block()]
    }))
}
