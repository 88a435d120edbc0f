//! Phi-3 and Phi-4: fused projections, and RoPE that may turn only a part of each head.

use serde_json::json;

use super::Family;
use crate::ModelError;
use crate::config::Config;
use crate::decoder::{Decoder, Gate};

pub(super) const FAMILY: Family = Family {
    name: "phi3",
    aliases: &[],
    defaults: || {
        json!({
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        })
    },
    read,
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read_with_partial_rope(config)?;
    decoder.slide(config, |_| true)?;
    decoder.attention.fused = true;
    decoder.feed_forward.gate = Gate::Fused;
    Ok(decoder)
}
