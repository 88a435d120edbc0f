//! What Mistral adds to YaRN: queries that grow with the logarithm of their position, as Llama 4's
//! attention temperature does.

use serde_json::Value;

use super::scaling::yarn_attention_factor;
use super::{ATTENTION_FACTOR, FACTOR, LOG_MULTIPLIER, ORIGINAL, PARAMETERS, SCALING};
use crate::config::{Config, Key};
use crate::error::ModelError;

const BETA: Key = Key("llama_4_scaling_beta", "attention.temperature_scale");

/// Multiplies queries by `1 + beta * ln(1 + floor(position / period))`.
#[derive(Clone, Copy)]
pub(crate) struct QueryScaling {
    pub period: u32,
    pub beta: f32,
}

impl QueryScaling {
    /// The scaling, and the config without it. Any other family refuses the setting.
    pub fn take(model: &Config) -> Result<(Option<Self>, Config), ModelError> {
        let section = model.section(SCALING)?.or(model.section(PARAMETERS)?);
        let rope = section.as_ref().unwrap_or(model);
        let scaling = match rope.positive_or_off(BETA)? {
            Some(beta) => {
                Some(Self { period: rope.required_count(ORIGINAL, u32::MAX)?, beta: beta as f32 })
            }
            None => None,
        };
        let rest = model.without_nested(SCALING, BETA).without_nested(PARAMETERS, BETA);
        Ok((scaling, rest.with(BETA, Value::Null)))
    }
}

/// In a `mistral3` GGUF the log multiplier is all of `mscale_all_dim`, and `mscale` is 1. This
/// states the attention factor that follows from them.
pub(crate) fn with_whole_log_multiplier(config: &Config) -> Result<Config, ModelError> {
    let Some(mscale_all_dim) = config.positive_or_off(LOG_MULTIPLIER)? else {
        return Ok(config.clone());
    };
    let factor = config.required_positive(FACTOR)?;
    let implied =
        yarn_attention_factor(factor, 1.0) / yarn_attention_factor(factor, mscale_all_dim);
    let stated = config.positive(ATTENTION_FACTOR)?;
    Ok(config.with(LOG_MULTIPLIER, Value::Null).with(ATTENTION_FACTOR, stated.unwrap_or(implied)))
}
