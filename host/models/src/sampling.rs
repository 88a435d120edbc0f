//! The sampling settings that a publisher advises: `generation_config.json`, or GGUF's
//! `general.sampling.*`.
//!
//! Only what the file states counts. transformers would add a top-k of 50, and llama.cpp defaults of
//! its own, which no publisher has chosen.

use forebay_checkpoint::Checkpoint;
use serde_json::Value;

use crate::config::{Config, Key};
use crate::error::ModelError;

/// Settings that Forebay has no sampler for, each with the value at which it does nothing.
const UNSUPPORTED: [(Key, f64); 9] = [
    (Key::json("typical_p"), 1.0),
    (Key::json("epsilon_cutoff"), 0.0),
    (Key::json("eta_cutoff"), 0.0),
    (Key::json("no_repeat_ngram_size"), 0.0),
    (Key::json("num_beams"), 1.0),
    (Key::json("penalty_alpha"), 0.0),
    (Key::json("min_new_tokens"), 0.0),
    (Key::gguf("xtc_probability"), 0.0),
    (Key::gguf("mirostat"), 0.0),
];

/// What a checkpoint says about sampling. `None` is a setting that it leaves open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingAdvice {
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 keeps all tokens.
    pub top_k: Option<usize>,
    /// From 0 to 1.
    pub top_p: Option<f32>,
    /// From 0 to 1.
    pub min_p: Option<f32>,
    /// Above 0.
    pub repetition_penalty: Option<f32>,
    /// The last tokens that the repetition penalty looks at.
    pub repetition_window: Option<usize>,
    /// As in OpenAI's API.
    pub presence_penalty: Option<f32>,
    /// As in OpenAI's API.
    pub frequency_penalty: Option<f32>,
    /// The names of further settings that it turns on.
    pub unsupported: Vec<&'static str>,
}

/// Reads the advice of `checkpoint`. A model runs without it, so it is no part of the description.
pub fn sampling_advice(checkpoint: &Checkpoint) -> Result<SamplingAdvice, ModelError> {
    let config = match checkpoint.gguf() {
        Some(metadata) => Some(Config::from_gguf(metadata, "general.sampling")),
        None => Config::from_json(checkpoint.folder().join("generation_config.json"))?,
    };
    config.as_ref().map_or_else(|| Ok(SamplingAdvice::default()), read)
}

fn read(config: &Config) -> Result<SamplingAdvice, ModelError> {
    let float = |key, expected, is_valid: fn(f32) -> bool| {
        config.read(key, expected, |value| {
            number(value).map(|it| it as f32).filter(|&it| it.is_finite() && is_valid(it))
        })
    };
    let integer = |key| {
        config.read(key, "a whole number", |value| {
            number(value).filter(|it| it.fract() == 0.0).map(|it| it as i64)
        })
    };
    let any = |key| float(key, "a number", |_| true);

    // vLLM writes -1 for no top-k. llama.cpp takes any value beyond a range for the range's end.
    let temperature = any(Key("temperature", "temp"))?.map(|it| it.max(0.0));
    let top_k = integer(Key("top_k", "top_k"))?.map(|it| it.try_into().unwrap_or(0));
    let top_p = float(Key("top_p", "top_p"), "0 or more", |it| it >= 0.0)?.map(|it| it.min(1.0));
    let min_p = float(Key("min_p", "min_p"), "1 or less", |it| it <= 1.0)?.map(|it| it.max(0.0));
    let repetition =
        float(Key("repetition_penalty", "penalty_repeat"), "0 or more", |it| it >= 0.0)?;
    let window = integer(Key::gguf("penalty_last_n"))?;

    // A file that is written for vLLM has settings and no `do_sample`, and means them.
    let has_filter = top_k.is_some() || top_p.is_some() || min_p.is_some();
    let temperature = match config.read(Key::json("do_sample"), "true or false", switch)? {
        Some(false) => Some(0.0),
        Some(true) => temperature.or(Some(1.0)),
        None => temperature.or(has_filter.then_some(1.0)),
    };
    let unsupported = UNSUPPORTED.into_iter().filter_map(|(key, neutral)| {
        let is_on = number(config.get(key)?) != Some(neutral);
        is_on.then_some(if config.is_gguf() { key.1 } else { key.0 })
    });
    Ok(SamplingAdvice {
        temperature,
        top_k,
        top_p,
        min_p,
        // Some write 0 for none.
        repetition_penalty: repetition.filter(|&it| it > 0.0),
        repetition_window: window.map(|it| it.try_into().unwrap_or(usize::MAX)),
        presence_penalty: any(Key::json("presence_penalty"))?,
        frequency_penalty: any(Key::json("frequency_penalty"))?,
        unsupported: unsupported.collect(),
    })
}

/// These files are edited by hand, so a number may be in quotes.
fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn switch(value: &Value) -> Option<bool> {
    (value.as_bool())
        .or_else(|| value.as_str()?.to_lowercase().parse().ok())
        .or_else(|| number(value).map(|it| it != 0.0))
}
