//! Multimodal checkpoints whose `text_config` names the family of their language model.

use forebay_checkpoint::Checkpoint;

use super::by_name;
use crate::config::{Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::TIED;
use crate::names::Names;
use crate::tensors::Tensors;

pub(super) struct Wrapper {
    model_type: &'static str,
    /// The language models that it may hold. The first applies if `text_config` names none.
    text_types: &'static [&'static str],
    /// Its `tie_word_embeddings`, if it states none.
    is_tied: bool,
}

const WRAPPERS: &[Wrapper] = &[
    Wrapper { model_type: "kimi_k25", text_types: &["deepseek_v3", "kimi_k2"], is_tied: true },
    Wrapper { model_type: "mistral3", text_types: &["mistral", "ministral3"], is_tied: true },
    Wrapper { model_type: "qwen3_vl", text_types: &["qwen3_vl_text"], is_tied: false },
    Wrapper { model_type: "qwen3_vl_moe", text_types: &["qwen3_vl_moe_text"], is_tied: false },
];

impl Wrapper {
    pub fn named(model_type: &str) -> Option<&'static Self> {
        WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type)
    }

    /// The family and the settings of the language model in `whole`.
    pub fn language_model(
        &self,
        checkpoint: &Checkpoint,
        whole: &Config,
    ) -> Result<(&'static Family, Config), ModelError> {
        const TEXT_CONFIG: Key = Key::json("text_config");
        let text = whole.section(TEXT_CONFIG)?;
        let text = text.ok_or_else(|| whole.bad(TEXT_CONFIG, "the language model's settings"))?;
        let expected = self.text_types.join(" or ");
        let stated = text.read(Key::json("model_type"), &expected, |value| {
            value.as_str().filter(|name| self.text_types.contains(name))
        })?;
        let name = stated.unwrap_or(self.text_types[0]);
        let family = by_name(&text, name.strip_suffix("_text").unwrap_or(name))?;

        // Mistral Small 3 is tied by default and yet has an LM head, which transformers then uses.
        let tensors = Tensors::new(checkpoint);
        let mut heads = Names::MULTIMODAL.lm_heads.iter();
        let has_head = heads.any(|head| tensors.has(&format!("{head}.weight")));
        let may_tie = whole.flag(TIED)?.unwrap_or(self.is_tied) || text.flag(TIED)? == Some(true);
        let text = text.with(TIED, may_tie && !has_head);
        Ok((family, text.with_family_keys(family.aliases, (family.defaults)())))
    }
}
