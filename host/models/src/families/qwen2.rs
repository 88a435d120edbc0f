//! Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional window in late layers.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::{self, Config, Key};
use crate::decoder::Decoder;

pub(super) const FAMILY: Family = Family {
    name: "qwen2",
    aliases: &[],
    defaults: || {
        json!({
            "max_position_embeddings": 32_768,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
        })
    },
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = read_with_window(config)?;
    decoder.attention.qkv_bias = true;
    decoder.attention.out_bias = false;
    Ok(decoder)
}

/// Qwen's configs state a window even when it is switched off.
pub(super) fn read_with_window(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(config)?;
    if config.flag(Key::json("use_sliding_window"))? == Some(true) {
        let full = config.read(Key::json("max_window_layers"), "a whole number", config::whole)?;
        decoder.slide(config, |layer| layer >= full.unwrap_or(28) as usize)?;
    } else if config.is_gguf() {
        decoder.refuse_window(config)?;
    }
    Ok(decoder)
}
