//! Collects the stop tokens (EOS and end-of-turn ids) from every place where a checkpoint states
//! them.

use std::collections::BTreeSet;
use std::slice;

use forebay_checkpoint::Checkpoint;
use serde_json::Value;

use crate::config::{Config, Key};
use crate::error::ModelError;

const KEYS: [Key; 4] = [
    Key("eos_token_id", "eos_token_id"),
    Key::gguf("eot_token_id"),
    Key::gguf("eom_token_id"),
    // Ollama's list of all of them.
    Key::gguf("eos_token_ids"),
];

/// `text_model` holds the settings of the language model, which may be a part of `config.json`.
pub(crate) fn tokens(checkpoint: &Checkpoint, text_model: &Config) -> Result<Vec<u32>, ModelError> {
    let mut sources = Vec::new();
    match checkpoint.gguf() {
        Some(metadata) => sources.push(Config::from_gguf(metadata, "tokenizer.ggml")),
        None => {
            sources.push(text_model.clone());
            for name in ["config.json", "generation_config.json"] {
                sources.extend(Config::from_json(checkpoint.folder().join(name))?);
            }
        }
    }
    let mut tokens = BTreeSet::new();
    for source in &sources {
        for key in KEYS {
            let ids = source.read(key, "a token id or a list of them", ids)?.unwrap_or_default();
            // Some exporters write -1 for none.
            tokens.extend(ids.into_iter().filter_map(|id| u32::try_from(id).ok()));
        }
    }
    Ok(tokens.into_iter().collect())
}

fn ids(value: &Value) -> Option<Vec<i64>> {
    let list = value.as_array().map_or(slice::from_ref(value), Vec::as_slice);
    list.iter().map(Value::as_i64).collect()
}
