//! Granite: Llama with a factor on the embedding, the scores, each step and the logits.

use serde_json::json;

use super::Family;
use crate::config::{CHANGES_RESULT, Config, Key};
use crate::decoder::Decoder;
use crate::{ModelError, rope};

pub(super) const FAMILY: Family = Family {
    name: "granite",
    aliases: &[],
    defaults: || json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1.0}),
    read,
};

pub(super) fn read(config: &Config) -> Result<Decoder, ModelError> {
    // In this family's GGUF files, the flag says whether RoPE is used at all.
    config.refuse_if_off(rope::FINETUNED, CHANGES_RESULT)?;
    let mut decoder = super::llama::read(config)?;
    let factor = |key| config.positive(key).map(|factor| factor.unwrap_or(1.0) as f32);
    decoder.embedding_scale = factor(Key("embedding_multiplier", "embedding_scale"))?;
    decoder.residual_scale = factor(Key("residual_multiplier", "residual_scale"))?;
    decoder.logit_scale = factor(Key("logits_scaling", "logit_scale"))?.recip();
    if let Some(scale) = config.positive(Key("attention_multiplier", "attention.scale"))? {
        decoder.scale_scores(|_| scale);
    }
    Ok(decoder)
}
