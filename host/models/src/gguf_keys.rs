//! The GGUF keys that llama.cpp obeys whatever the architecture, and that no one family owns.

use std::collections::BTreeSet;

use forebay_checkpoint::{Checkpoint, GgufMetadata};

use crate::config::{self, CHANGES_RESULT, Config, Key};
use crate::error::ModelError;
use crate::rope::SECTIONS;

const EXPERT_GROUPS: Key = Key::gguf("expert_group_count");
const GROUPS_KEPT: Key = Key::gguf("expert_group_used_count");

/// Refuses what would change llama.cpp's result. `config` must have built its model: a key that the
/// family has read is the family's to apply.
pub(crate) fn refuse_unapplied(metadata: &GgufMetadata, config: &Config) -> Result<(), ModelError> {
    let hadamard = Config::from_gguf(metadata, "prism.hadamard");
    let rotated = "the weights are rotated, and Forebay does not rotate their inputs to match; \
                   use a GGUF without prism.hadamard keys";
    hadamard.refuse_if_on(Key::gguf("version"), rotated)?;
    hadamard.refuse_unknown("", &[])?;

    if !config.was_read(EXPERT_GROUPS) {
        let groups = config.whole(EXPERT_GROUPS)?.unwrap_or(1);
        if groups > 1 && config.whole(GROUPS_KEPT)? != Some(groups) {
            return Err(config.unsupported(EXPERT_GROUPS, "this family's router has no groups"));
        }
    }
    // M-RoPE's first three sections follow a text token's position. The fourth stays at 0.
    if config.get(SECTIONS).and_then(|sections| sections.get(3)).is_some_and(|pairs| pairs != 0) {
        return Err(config.unsupported(SECTIONS, CHANGES_RESULT));
    }
    Ok(())
}

/// The tokens that llama.cpp's sampler bans. Like it, this passes over ids that the model lacks.
pub(crate) fn suppressed_tokens(
    checkpoint: &Checkpoint,
    vocabulary: u32,
) -> Result<Vec<u32>, ModelError> {
    let Some(metadata) = checkpoint.gguf() else { return Ok(Vec::new()) };
    let stated = metadata.integers("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
    let ids = stated.into_iter().filter_map(|id| u32::try_from(id).ok());
    Ok(BTreeSet::from_iter(ids.filter(|&id| id < vocabulary)).into_iter().collect())
}

/// Which layers have a sliding window. `key` holds a flag for each layer, or the period with which
/// a layer of full attention comes; `usual_period` applies without it.
pub(crate) fn sliding_layers(
    config: &Config,
    key: Key,
    layers: usize,
    usual_period: u32,
) -> Result<Vec<bool>, ModelError> {
    // No layer's number is a multiple of 0, so then all slide.
    let periodic = |period| (1..=layers as u32).map(|it| !it.is_multiple_of(period)).collect();
    let stated = config.read(key, "a period, or a flag for each layer", |value| {
        let Some(flags) = value.as_array() else { return config::whole(value).map(periodic) };
        flags.get(..layers)?.iter().map(|flag| Some(config::whole(flag)? != 0)).collect()
    })?;
    Ok(stated.unwrap_or_else(|| periodic(usual_period)))
}
