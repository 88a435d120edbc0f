//! Qwen2 and Qwen2.5: QKV biases, and an optional sliding window in the late layers.

use serde_json::json;

use crate::blocks::Attention;
use crate::config::{Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "qwen2",
    is_moe: false,
    aliases: &[],
    defaults: || {
        json!({
            "max_position_embeddings": 32_768,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
        })
    },
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let params = Hyperparameters::read(config)?;
    let windows = late_sliding_windows(config, &params)?;
    Ok(params.model(|layer| {
        let attention = Attention {
            sliding_window: windows[layer],
            qkv_bias: true,
            out_bias: false,
            ..params.attention()
        };
        vec![params.mixer_block(attention), params.ffn_block()]
    }))
}

/// Each layer's sliding window, where those from `max_window_layers` on have one.
pub(super) fn late_sliding_windows(
    config: &Config,
    params: &Hyperparameters,
) -> Result<Vec<Option<u32>>, ModelError> {
    if !uses_sliding_window(config, params)? {
        return Ok(vec![None; params.layers]);
    }
    let first = max_window_layers(config)?;
    params.sliding_windows(config, |layer| layer >= first)
}

/// Qwen's configs state a size even when the window is switched off. GGUF has no such switch, so
/// there a size is refused.
pub(super) fn uses_sliding_window(
    config: &Config,
    params: &Hyperparameters,
) -> Result<bool, ModelError> {
    if config.is_gguf() {
        params.refuse_sliding_window(config)?;
    }
    Ok(config.flag(Key::json("use_sliding_window"))? == Some(true))
}

pub(super) fn max_window_layers(config: &Config) -> Result<usize, ModelError> {
    Ok(config.whole(Key::json("max_window_layers"))?.unwrap_or(28) as usize)
}
