//! Granite: Llama with multipliers on the embedding, the attention scores, each residual branch and
//! the logits.

use serde_json::json;

use super::llama;
use crate::block::{Block, Residual};
use crate::blocks::Attention;
use crate::config::{CHANGES_RESULT, Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::rope;

pub(super) const FAMILY: Family = Family {
    name: "granite",
    is_moe: false,
    aliases: &[],
    defaults: || json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1.0}),
    build,
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let granite = Granite::read(config)?;
    Ok(granite.model(|residual| residual.around(granite.params.ffn)))
}

/// What the dense and the MoE models share.
pub(super) struct Granite {
    pub params: Hyperparameters,
    attention: Attention,
    embedding_scale: f32,
    residual_scale: f32,
    logit_scale: f32,
}

impl Granite {
    pub fn read(config: &Config) -> Result<Self, ModelError> {
        // In this family's GGUF files, the flag says whether RoPE is used at all.
        config.refuse_if_off(rope::FINETUNED, CHANGES_RESULT)?;
        let params = Hyperparameters::read(config)?;
        params.refuse_sliding_window(config)?;
        let factor = |key| config.positive(key).map(|factor| factor.unwrap_or(1.0) as f32);
        let embedding_scale = factor(Key("embedding_multiplier", "embedding_scale"))?;
        let residual_scale = factor(Key("residual_multiplier", "residual_scale"))?;
        let logit_scale = factor(Key("logits_scaling", "logit_scale"))?.recip();
        let mut attention = llama::attention(config, &params);
        if let Some(scale) = config.positive(Key("attention_multiplier", "attention.scale"))? {
            attention.scale = scale as f32;
        }
        Ok(Self { params, attention, embedding_scale, residual_scale, logit_scale })
    }

    /// `ffn_block` puts an FFN or an MoE into the second residual connection of a layer.
    pub fn model(&self, ffn_block: impl Fn(Residual) -> Box<dyn Block>) -> Model {
        let mixer = Residual { scale: self.residual_scale, ..self.params.mixer_residual() };
        let ffn = Residual { scale: self.residual_scale, ..self.params.ffn_residual() };
        let mut model =
            self.params.model(|_| vec![mixer.around(self.attention.clone()), ffn_block(ffn)]);
        model.embedding.scale = self.embedding_scale;
        model.head.logit_scale = self.logit_scale;
        model
    }
}
