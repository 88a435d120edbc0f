//! Turns the settings of Ollama's Gemma 3 into those that llama.cpp's converter writes.

use serde_json::json;

use crate::config::{Config, Key};
use crate::error::ModelError;

const SOFT_CAP: &str = "final_logit_softcapping";
const GLOBAL_THETA: &str = "rope.global.freq_base";

/// The depths by which Ollama knows each size.
const LAYERS_OF_1B: u32 = 26;
const LAYERS_OF_4B_TO_27B: [u32; 3] = [34, 48, 62];
/// Of those three sizes, whose global layers all stretch RoPE by 8.
const STRETCHED_CONTEXT: u32 = 131_072;

pub(crate) fn gemma3(mut config: Config) -> Result<Config, ModelError> {
    let whole = |name| config.whole(Key::gguf(name)).map(Option::unwrap_or_default);
    let has = |name| config.get(Key::gguf(name)).is_some();
    let layers = whole("block_count")?;
    let context = whole("context_length")?;
    // Early files of those sizes state a context of 8,192.
    let is_stretched = context >= STRETCHED_CONTEXT
        || (LAYERS_OF_4B_TO_27B.contains(&layers) && whole("attention.sliding_window")? < context);
    let states_scaling = has("rope.scaling.type") || has("rope.scaling.factor");

    // The converter that wrote `GLOBAL_THETA` also wrote Gemma 2's cap for a model that has none.
    let is_early = has(GLOBAL_THETA) || layers == LAYERS_OF_1B;
    if is_early && config.get(Key::gguf(SOFT_CAP)).is_some_and(|cap| cap == 30.0) {
        config.remove(SOFT_CAP);
    }

    let mut defaults = json!({
        "attention.key_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": config.remove(GLOBAL_THETA).unwrap_or(1e6.into()),
        "rope.freq_base_swa": config.remove("rope.local.freq_base").unwrap_or(1e4.into()),
    });
    if is_stretched && !states_scaling {
        defaults["rope.scaling.type"] = "linear".into();
        defaults["rope.scaling.factor"] = 8.0.into();
    }
    Ok(config.with_family_keys(&[], defaults))
}
