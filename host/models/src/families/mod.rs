//! The model families, and which of them a checkpoint belongs to.
//!
//! Each is a [`Family`] whose `build` reads the config and lists the blocks of each layer.

mod deepseek_v3;
mod deepseek_v32;
mod deepseek_v4;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod glm4_moe_lite;
mod gpt2;
mod gpt_oss;
mod granite;
mod granite_moe;
mod lfm2;
mod llama;
mod minimax_m2;
mod ministral3;
mod mistral;
mod mixtral;
mod olmoe;
mod phi3;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod qwen4_exp;
mod wrapper;

use forebay_checkpoint::{Checkpoint, GgufMetadata};
use serde_json::Value;

use crate::blocks::EXPERT_COUNT;
use crate::config::{Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::TIED;
use crate::tensors::check_quantization;

const FAMILIES: &[Family] = &[
    deepseek_v3::FAMILY,
    deepseek_v3::KIMI_K25_FAMILY,
    deepseek_v32::FAMILY,
    deepseek_v32::GLM_FAMILY,
    deepseek_v4::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    glm4_moe::FAMILY,
    glm4_moe_lite::FAMILY,
    gpt2::FAMILY,
    gpt_oss::FAMILY,
    granite::FAMILY,
    granite_moe::FAMILY,
    lfm2::FAMILY,
    llama::FAMILY,
    minimax_m2::FAMILY,
    ministral3::FAMILY,
    ministral3::MISTRAL3_FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    olmoe::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen2_moe::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5::MOE_FAMILY,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen3_vl::FAMILY,
    qwen3_vl::MOE_FAMILY,
    qwen4_exp::FAMILY,
];

/// Other names of a family, in either format.
const SYNONYMS: &[(&str, &str)] = &[
    ("deepseek2", "deepseek_v3"),
    ("deepseek32", "deepseek_v32"),
    ("deepseek4", "deepseek_v4"),
    ("glm-dsa", "glm_moe_dsa"),
    ("kimi_k2", "deepseek_v3"),
];

/// The checkpoint's family, and the settings of its language model.
pub(crate) fn identify(checkpoint: &Checkpoint) -> Result<(&'static Family, Config), ModelError> {
    if let Some(metadata) = checkpoint.gguf() {
        return identify_gguf(checkpoint, metadata);
    }
    let path = checkpoint.folder().join("config.json");
    let whole = Config::from_json(path.clone())?.ok_or(ModelError::MissingConfig { path })?;
    let model_type = required_text(&whole, Key::json("model_type"))?;
    let family = by_name(&whole, model_type.strip_suffix("_text").unwrap_or(model_type))?;
    refuse_foreign_class(&whole)?;

    let text_model = whole.section(Key::json("text_config"))?;
    text_model.iter().chain([&whole]).try_for_each(check_quantization)?;
    if let Some(wrapper) = wrapper::Wrapper::named(model_type) {
        return wrapper.language_model(checkpoint, &whole);
    }
    let mut defaults = (family.defaults)();
    if let Some(tied) = whole.flag(TIED)? {
        defaults[TIED.0] = tied.into();
    }
    Ok((family, text_model.unwrap_or(whole).with_family_keys(family.aliases, defaults)))
}

fn identify_gguf(
    checkpoint: &Checkpoint,
    metadata: &GgufMetadata,
) -> Result<(&'static Family, Config), ModelError> {
    let general = Config::from_gguf(metadata, "general");
    let architecture = required_text(&general, Key::gguf("architecture"))?;
    let mut config = Config::from_gguf(metadata, architecture);
    if metadata.is_ollama_gemma3() {
        config = crate::ollama::gemma3(config)?;
    }
    if matches!(architecture, "deepseek2" | "deepseek32" | "glm-dsa") {
        config = deepseek_v3::with_implied_scoring(config, checkpoint);
    }
    let is_mixtral =
        architecture == "llama" && config.get(EXPERT_COUNT).is_some_and(|count| count != 0);
    let family = by_name(&general, if is_mixtral { "mixtral" } else { architecture })?;
    Ok((family, config.with_family_keys(family.aliases, Value::Null)))
}

fn required_text(config: &Config, key: Key) -> Result<&str, ModelError> {
    config.text(key)?.ok_or_else(|| config.bad(key, &format!("one of {}", supported())))
}

fn by_name(config: &Config, name: &str) -> Result<&'static Family, ModelError> {
    let own = SYNONYMS.iter().find(|(other, _)| *other == name).map_or(name, |(_, own)| own);
    FAMILIES
        .iter()
        .find(|family| bare(family.name) == bare(own))
        .ok_or_else(|| unknown(config, name))
}

fn bare(name: &str) -> String {
    name.to_lowercase().replace(['_', '-'], "")
}

/// A model with code of its own often keeps the `model_type` of the one that it started from.
fn refuse_foreign_class(config: &Config) -> Result<(), ModelError> {
    let classes = config.read(Key::json("architectures"), "a list", Value::as_array)?;
    let Some(class) = classes.and_then(|classes| classes.first()?.as_str()) else { return Ok(()) };
    let lower = bare(class);
    let is_known =
        FAMILIES.iter().filter_map(|family| lower.strip_prefix(&bare(family.name))).any(|role| {
            let role = role.strip_prefix("text").unwrap_or(role);
            matches!(role, "forcausallm" | "forconditionalgeneration" | "lmheadmodel" | "model")
        });
    if is_known { Ok(()) } else { Err(unknown(config, class)) }
}

fn unknown(config: &Config, found: &str) -> ModelError {
    let path = config.path().to_owned();
    ModelError::UnknownArchitecture { path, found: found.to_owned(), supported: supported() }
}

fn supported() -> String {
    FAMILIES.iter().map(|family| family.name).collect::<Vec<_>>().join(", ")
}
