//! Reads the settings that differ from layer to layer: window, heads, RoPE and the FFN's size.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use serde_json::Value;

use crate::config::{self, CHANGES_RESULT, Config, Key, MAX_HEADS, MAX_SIZE};
use crate::error::ModelError;
use crate::hyperparameters::{Hyperparameters, KV_HEADS};
use crate::rope::{self, Rope};

const INTERMEDIATE_SIZE: Key = Key("intermediate_size", "feed_forward_length");
const SLIDING_WINDOW: Key = Key("sliding_window", "attention.sliding_window");
const SLIDING_LAYERS: Key = Key::gguf("attention.sliding_window_pattern");
const SHARED_LAYERS: Key = Key("num_kv_shared_layers", "attention.shared_kv_layers");
const OVERRIDES: Key = Key::json("per_layer_config");
const GLOBAL_KV_HEADS: Key = Key::json("num_global_key_value_heads");
const LOCAL_ROTARY_DIM: Key = Key::gguf("rope.dimension_count_swa");
const LOCAL_VALUE_DIM: Key = Key::gguf("attention.value_length_swa");

/// The keys that [`Hyperparameters`] would take for the whole model.
pub(super) const BY_LAYER: [Key; 5] =
    [KV_HEADS, INTERMEDIATE_SIZE, OVERRIDES, rope::PARAMETERS, LOCAL_ROTARY_DIM];

/// Without `layer_types`, every sixth layer has full attention.
const PERIOD: usize = 6;
const LOCAL_THETA: f64 = 1e4;
const GLOBAL_THETA: f64 = 1e6;
const GLOBAL_ROTARY_SHARE: f64 = 0.25;

#[derive(Clone)]
pub(super) struct LayerSettings {
    pub sliding_window: Option<u32>,
    pub heads: Heads,
    pub rope: Rc<Rope>,
    pub kv: KvSource,
    pub intermediate_size: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub kv_heads: u32,
    pub head_dim: u32,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KvSource {
    Separate,
    /// The key projection gives the values too.
    KeyAsValue,
    /// One of those two, which GGUF tells only by its tensors.
    ByTensors,
    /// From the last layer of the same kind that has its own.
    Shared,
}

pub(super) fn read(
    config: &Config,
    params: &Hyperparameters,
) -> Result<Vec<LayerSettings>, ModelError> {
    config.refuse_if_on(Key::json("rope_scaling"), "state it in rope_parameters")?;
    let slides = read_sliding_layers(config, params)?;
    let window = config.required_count(SLIDING_WINDOW, u32::MAX)?;
    let first_shared = read_first_shared(config, &slides)?;
    let key_as_value = config.flag(Key::json("attention_k_eq_v"))?.unwrap_or(false);
    let heads = read_heads(config, params, &slides, key_as_value)?;
    let sizes = each_layer(config, INTERMEDIATE_SIZE, params.layers, MAX_SIZE)?;
    let is_double_wide = config.flag(Key::json("use_double_wide_mlp"))?.unwrap_or(false);

    let mut ropes = HashMap::new();
    let mut layers = Vec::with_capacity(params.layers);
    for (index, (slides, heads)) in slides.into_iter().zip(heads).enumerate() {
        let rope = match ropes.entry((slides, heads.head_dim)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(read_rope(config, params, slides, heads.head_dim)?),
        };
        let is_shared = index >= first_shared;
        let kv = match slides {
            _ if is_shared => KvSource::Shared,
            false if config.is_gguf() => KvSource::ByTensors,
            false if key_as_value => KvSource::KeyAsValue,
            _ => KvSource::Separate,
        };
        layers.push(LayerSettings {
            sliding_window: slides.then_some(window),
            heads,
            rope: rope.clone(),
            kv,
            intermediate_size: sizes[index] * if is_shared && is_double_wide { 2 } else { 1 },
        });
    }
    Ok(layers)
}

fn read_sliding_layers(config: &Config, params: &Hyperparameters) -> Result<Vec<bool>, ModelError> {
    if config.is_gguf() {
        let flag = |it: &Value| config::whole(it).filter(|&it| it <= 1).map(|it| it == 1);
        let stated = config.list(SLIDING_LAYERS, params.layers, "flags", flag)?;
        return stated.ok_or_else(|| config.bad(SLIDING_LAYERS, "a flag for each layer"));
    }
    let usual = || (1..=params.layers).map(|number| !number.is_multiple_of(PERIOD)).collect();
    let mut slides = params.layers_of_type(config, "sliding_attention")?.unwrap_or_else(usual);
    // As in transformers, whatever the config says.
    slides[params.layers - 1] = false;
    Ok(slides)
}

fn read_first_shared(config: &Config, slides: &[bool]) -> Result<usize, ModelError> {
    let expected = "a count that leaves a layer of each kind with keys and values of its own";
    let first = config.read(SHARED_LAYERS, expected, |count| {
        let first = slides.len().checked_sub(config::whole(count)? as usize)?;
        let (own, shared) = slides.split_at(first);
        shared.iter().all(|kind| own.contains(kind)).then_some(first)
    })?;
    Ok(first.unwrap_or(slides.len()))
}

/// One count for all layers, or GGUF's list of them.
fn each_layer(config: &Config, key: Key, layers: usize, max: u32) -> Result<Vec<u32>, ModelError> {
    let count = |value: &Value| config::whole(value).filter(|count| (1..=max).contains(count));
    let listed = match config.get(key) {
        Some(Value::Array(_)) => config.list(key, layers, "positive whole numbers", count)?,
        _ => None,
    };
    listed.map_or_else(|| Ok(vec![config.required_count(key, max)?; layers]), Ok)
}

fn read_heads(
    config: &Config,
    params: &Hyperparameters,
    slides: &[bool],
    key_as_value: bool,
) -> Result<Vec<Heads>, ModelError> {
    let divisor = format!("a number that divides the {} query heads", params.heads);
    let divides = |kv_heads: &u32| params.heads.is_multiple_of(*kv_heads);
    let counts = each_layer(config, KV_HEADS, params.layers, MAX_HEADS)?;
    if !counts.iter().all(divides) {
        return Err(config.bad(KV_HEADS, &divisor));
    }
    let of_count = |kv_heads| Heads { kv_heads, head_dim: params.head_dim };
    let mut layers: Vec<_> = counts.into_iter().map(of_count).collect();

    if config.is_gguf() {
        let head_dim = config.required_count(Key::gguf("attention.key_length_swa"), MAX_HEADS)?;
        for key in [LOCAL_VALUE_DIM, LOCAL_ROTARY_DIM] {
            if config.count(key, MAX_HEADS)?.is_some_and(|size| size != head_dim) {
                return Err(config.unsupported(key, "it must be the size of a key's head"));
            }
        }
        let sliding = layers.iter_mut().zip(slides).filter(|(_, slides)| **slides);
        sliding.for_each(|(heads, _)| heads.head_dim = head_dim);
    } else if config.get(OVERRIDES).is_some() {
        // What transformers saves in the place of the two keys below.
        let expected = format!(
            "an object that gives layers only a head_dim or a num_key_value_heads, which is {divisor}"
        );
        config.read(OVERRIDES, &expected, |overrides| {
            apply_overrides(overrides, &mut layers)?;
            layers.iter().all(|heads| divides(&heads.kv_heads)).then_some(())
        })?;
    } else {
        let head_dim = config.required_count(Key::json("global_head_dim"), MAX_HEADS)?;
        let kv_heads =
            config.read(GLOBAL_KV_HEADS, &divisor, |it| config::whole(it).filter(divides))?;
        for (heads, _) in layers.iter_mut().zip(slides).filter(|(_, slides)| !**slides) {
            let kv_heads = kv_heads.filter(|_| key_as_value).unwrap_or(heads.kv_heads);
            *heads = Heads { kv_heads, head_dim };
        }
    }
    Ok(layers)
}

fn apply_overrides(overrides: &Value, layers: &mut [Heads]) -> Option<()> {
    for (index, settings) in overrides.as_object()? {
        let heads = layers.get_mut(index.parse::<usize>().ok()?)?;
        for (name, value) in settings.as_object()? {
            let count = config::whole(value).filter(|count| (1..=MAX_HEADS).contains(count))?;
            match name.as_str() {
                "head_dim" => heads.head_dim = count,
                "num_key_value_heads" => heads.kv_heads = count,
                _ => return None,
            }
        }
    }
    Some(())
}

fn read_rope(
    config: &Config,
    params: &Hyperparameters,
    slides: bool,
    head_dim: u32,
) -> Result<Rc<Rope>, ModelError> {
    const KIND: Key = Key::json("rope_type");
    const THETA: Key = Key::json("rope_theta");
    const FACTOR: Key = Key::json("factor");
    let context = params.context;
    let rope = match config.section(rope::PARAMETERS)? {
        None if slides => {
            let theta = config.positive(Key::gguf(rope::LOCAL_THETA.1))?;
            Rope::plain(theta.unwrap_or(LOCAL_THETA), head_dim, context)
        }
        // Its tensor of divisors makes this one proportional.
        None if config.is_gguf() => return Ok(params.rope.clone()),
        None => Rope::plain(GLOBAL_THETA, head_dim, context).proportional(GLOBAL_ROTARY_SHARE, 1.0),
        Some(by_kind) => {
            let key = Key::json(if slides { "sliding_attention" } else { "full_attention" });
            let section = by_kind.section(key)?.ok_or_else(|| by_kind.bad(key, "an object"))?;
            let theta = section.required_positive(THETA)?;
            if section.text(KIND)? == Some("proportional") {
                section.refuse_unknown("", &[KIND, THETA, FACTOR, rope::PARTIAL_ROTARY_FACTOR])?;
                let share = section.positive(rope::PARTIAL_ROTARY_FACTOR)?.unwrap_or(1.0);
                if share > 1.0 {
                    return Err(section.unsupported(rope::PARTIAL_ROTARY_FACTOR, CHANGES_RESULT));
                }
                let factor = section.positive(FACTOR)?.unwrap_or(1.0);
                Rope::plain(theta, head_dim, context).proportional(share, factor)
            } else {
                Rope::read_section(config, Some(&section), theta, head_dim, context)?
            }
        }
    };
    rope.refuse_partial(config, head_dim)?;
    Ok(Rc::new(rope))
}
