//! `Family`: a model architecture's name, and the function that builds it from a config.

use serde_json::Value;

use crate::config::Config;
use crate::error::ModelError;
use crate::model::Model;

/// One model architecture.
pub(crate) struct Family {
    /// Its `model_type` in `config.json` and, but for punctuation, its architecture in GGUF.
    pub name: &'static str,
    /// Whether it reads a count of experts. In any other family that setting is refused.
    pub is_moe: bool,
    /// Pairs of a common key and this family's name for it, in either format.
    pub aliases: &'static [(&'static str, &'static str)],
    /// The values of keys that `config.json` leaves out: those of its config class in transformers.
    pub defaults: fn() -> Value,
    pub build: fn(&Config) -> Result<Model, ModelError>,
}
