//! Qwen3: Qwen2 with a QK-norm on each head in place of the biases.

use serde_json::json;

use super::qwen2;
use crate::blocks::{Attention, QkNorm};
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "qwen3",
    is_moe: false,
    aliases: &[],
    defaults: || {
        json!({
            "head_dim": 128,
            "max_position_embeddings": 32_768,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
        })
    },
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let params = Hyperparameters::read(config)?;
    let windows = qwen2::late_sliding_windows(config, &params)?;
    let attention = Attention { qk_norm: QkNorm::PerHead, ..params.attention() };
    Ok(params.model(|layer| {
        let attention = Attention { sliding_window: windows[layer], ..attention.clone() };
        vec![params.mixer_block(attention), params.ffn_block()]
    }))
}
