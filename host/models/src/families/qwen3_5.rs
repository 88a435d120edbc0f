//! Qwen3.5's language models, dense and with experts: Qwen3-Next with its tensors laid out anew.

use super::Family;
use super::qwen3_next::{defaults, dense, with_experts};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;

pub(super) const FAMILY: Family = Family { name: "qwen3_5", aliases: &[], defaults, read };

pub(super) const WITH_EXPERTS: Family = Family {
    name: "qwen3_5_moe",
    aliases: &[("num_local_experts", "num_experts")],
    defaults,
    read: |config| with_experts(config, read(config)?),
};

fn read(config: &Config) -> Result<Decoder, ModelError> {
    // The GGUF converter reorders the value heads.
    dense(config, config.is_gguf())
}
