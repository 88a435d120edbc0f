//! Phi-3 and Phi-4: fused QKV and gate-up projections, partial RoPE and LongRoPE.

use serde_json::json;

use crate::blocks::{Attention, Gate};
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::rope::PARTIAL_ROTARY_FACTOR;

pub(super) const FAMILY: Family = Family {
    name: "phi3",
    is_moe: false,
    aliases: &[],
    defaults: || {
        json!({
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        })
    },
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let mut params = Hyperparameters::read_allowing(config, &[PARTIAL_ROTARY_FACTOR])?;
    params.ffn.gate = Gate::Fused;
    let windows = params.sliding_windows(config, |_| true)?;
    Ok(params.model(|layer| {
        let attention =
            Attention { sliding_window: windows[layer], fused_qkv: true, ..params.attention() };
        vec![params.mixer_block(attention), params.ffn_block()]
    }))
}
