//! Reads the settings, as DeepSeek publishes them, as transformers saves them and as GGUF has them.

use std::rc::Rc;

use forebay_planner::graph::{Function, HyperGateSpec};
use forebay_shared::program::{HyperGates, Scoring};
use forebay_shared::weight::KV_BLOCK_POSITIONS;
use serde_json::Value;

use super::attention::{CompressedAttention, Indexer, Rotation};
use super::compressor::Compressor;
use crate::blocks::{Moe, SharedExpert};
use crate::config::{self, CHANGES_RESULT, Config, Key, MAX_HEADS, MAX_SIZE};
use crate::error::ModelError;
use crate::hyperparameters::{Hyperparameters, KV_HEADS};
use crate::rope::{self, PARTIAL_ROTARY_FACTOR, Rope};

const SCALING: Key = Key::json("rope_scaling");
const RATIOS: Key = Key("compress_ratios", "attention.compress_ratios");
const INDEX_HEAD_DIM: Key = Key("index_head_dim", "attention.indexer.key_length");

const SLIDING: &str = "sliding_attention";
const SPARSE: &str = "compressed_sparse_attention";
const HEAVY: &str = "heavily_compressed_attention";
/// The ratios by which DeepSeek's configs and GGUF name those kinds of layers.
const SPARSE_RATIO: u32 = 4;
const HEAVY_RATIO: u32 = 128;

#[derive(Clone, Copy)]
enum LayerKind {
    Sliding,
    Sparse,
    Heavy,
}

pub(super) fn read_params(config: &Config) -> Result<Hyperparameters, ModelError> {
    config.refuse_unless(KV_HEADS, 1)?;
    config.refuse_if_on(Key::json("attention_bias"), CHANGES_RESULT)?;
    config.refuse_if_on(Key::json("mlp_bias"), CHANGES_RESULT)?;
    let common = config.with(rope::PARAMETERS, ()).with(SCALING, ());
    let params = Hyperparameters::read_allowing(&common, &[PARTIAL_ROTARY_FACTOR])?;
    if params.ffn.activation != Function::SILU {
        return Err(config.unsupported(Key::json("hidden_act"), CHANGES_RESULT));
    }
    Ok(params)
}

pub(super) fn read_streams(
    config: &Config,
    params: &Hyperparameters,
) -> Result<HyperGateSpec, ModelError> {
    const COUNT: Key = Key("hc_mult", "hyper_connection.count");
    const ITERATIONS: Key = Key("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations");
    let max_streams = HyperGates::MAX_STREAMS.min(MAX_SIZE / params.hidden_size);
    Ok(HyperGateSpec {
        count: config.required_count(COUNT, max_streams)?,
        iterations: config.required_count(ITERATIONS, HyperGates::MAX_ITERATIONS)?,
        epsilon: config.required_positive(Key("hc_eps", "hyper_connection.epsilon"))? as f32,
        norm_epsilon: params.norm.epsilon,
    })
}

/// Each layer's attention, and then the MTP head's, which has only the window.
pub(super) fn read_attention(
    config: &Config,
    params: &Hyperparameters,
) -> Result<Vec<CompressedAttention>, ModelError> {
    const GROUPS: Key = Key("o_groups", "attention.output_group_count");
    let count = |json, gguf, max| config.required_count(Key(json, gguf), max);
    let groups = config.required_count(GROUPS, MAX_HEADS)?;
    if !(params.heads * params.head_dim).is_multiple_of(groups) {
        return Err(config.bad(GROUPS, "a divisor of the values in all heads"));
    }
    let [plain, scaled] = read_ropes(config, params)?.map(Rotation::new);
    let sliding = CompressedAttention {
        heads: params.heads,
        head_dim: params.head_dim,
        q_lora_rank: count("q_lora_rank", "attention.q_lora_rank", MAX_SIZE)?,
        groups,
        o_lora_rank: count("o_lora_rank", "attention.output_lora_rank", MAX_SIZE / groups)?,
        sliding_window: count("sliding_window", "attention.sliding_window", MAX_SIZE)?,
        norm: params.norm,
        rotation: plain,
        compressor: None,
        indexer: None,
    };

    let indexer = Indexer {
        heads: count("index_n_heads", "attention.indexer.head_count", MAX_HEADS)?,
        head_dim: config.required_count(INDEX_HEAD_DIM, MAX_HEADS)?,
        top_k: count("index_topk", "attention.indexer.top_k", MAX_HEADS)?,
    };
    let rotated = 2 * scaled.forward.frequencies.len();
    if (indexer.head_dim as usize) < rotated {
        return Err(
            config.bad(INDEX_HEAD_DIM, &format!("at least the {rotated} values that RoPE turns"))
        );
    }
    let compressed = |ratio, indexer: Option<Indexer>| CompressedAttention {
        rotation: scaled.clone(),
        compressor: Some(Rc::new(Compressor::new(
            ratio,
            indexer.is_some(),
            params.norm,
            &scaled.forward,
        ))),
        indexer,
        ..sliding.clone()
    };
    let [sparse_ratio, heavy_ratio] = read_ratios(config)?;
    let sparse = compressed(sparse_ratio, Some(indexer));
    let heavy = compressed(heavy_ratio, None);
    let of_kind = |kind| match kind {
        LayerKind::Sliding => sliding.clone(),
        LayerKind::Sparse => sparse.clone(),
        LayerKind::Heavy => heavy.clone(),
    };
    let kinds = read_layer_kinds(config, params.layers)?;
    Ok(kinds.into_iter().chain([LayerKind::Sliding]).map(of_kind).collect())
}

fn read_layer_kinds(config: &Config, layers: usize) -> Result<Vec<LayerKind>, ModelError> {
    let names = format!("names, each {SLIDING:?}, {SPARSE:?} or {HEAVY:?}");
    let named = first_of_list(config, Key::json("layer_types"), layers, &names, |name| match name
        .as_str()?
    {
        SLIDING => Some(LayerKind::Sliding),
        SPARSE => Some(LayerKind::Sparse),
        HEAVY => Some(LayerKind::Heavy),
        _ => None,
    })?;
    if let Some(kinds) = named {
        return Ok(kinds);
    }
    let by_ratio = first_of_list(config, RATIOS, layers, "ratios, each 0, 4 or 128", |ratio| {
        match config::whole(ratio)? {
            0 => Some(LayerKind::Sliding),
            SPARSE_RATIO => Some(LayerKind::Sparse),
            HEAVY_RATIO => Some(LayerKind::Heavy),
            _ => None,
        }
    })?;
    by_ratio.ok_or_else(|| config.bad(RATIOS, "a list with a ratio for each layer"))
}

/// A setting for each layer. Those of the layers for multi-token prediction may follow.
fn first_of_list<T>(
    config: &Config,
    key: Key,
    layers: usize,
    items: &str,
    convert: impl Fn(&Value) -> Option<T>,
) -> Result<Option<Vec<T>>, ModelError> {
    config.read(key, &format!("a list of {layers} {items}"), |list| {
        list.as_array()?.get(..layers)?.iter().map(convert).collect()
    })
}

/// The positions in a group: in compressed sparse attention, and in heavily compressed attention.
fn read_ratios(config: &Config) -> Result<[u32; 2], ModelError> {
    let by_kind = config.section(Key::json("compress_rates"))?;
    let read = |kind, old_key, expected: &str, suits: fn(u32) -> bool| {
        let ratio = |value: &Value| config::whole(value).filter(|&ratio| suits(ratio));
        let stated = by_kind.as_ref().map(|it| it.read(Key::json(kind), expected, ratio));
        let stated = stated.transpose()?.flatten();
        config.read(Key::json(old_key), expected, ratio).map(|old| old.or(stated))
    };
    // A block of the indexer's cache holds whole groups.
    let sparse = read(SPARSE, "compress_rate_csa", "a divisor of 32", |ratio| {
        (KV_BLOCK_POSITIONS as u32).is_multiple_of(ratio)
    })?;
    let heavy = read(HEAVY, "compress_rate_hca", "a whole number from 1 to 4096", |ratio| {
        (1..=4096).contains(&ratio)
    })?;
    Ok([sparse.unwrap_or(SPARSE_RATIO), heavy.unwrap_or(HEAVY_RATIO)])
}

/// The RoPE of the layers with only a window, and that of the others. Only the second is scaled.
fn read_ropes(config: &Config, params: &Hyperparameters) -> Result<[Rope; 2], ModelError> {
    const THETA: Key = Key("compress_rope_theta", "attention.compress_rope_freq_base");
    let Hyperparameters { head_dim, context, .. } = *params;
    let rotated = config.count(Key::json("qk_rope_head_dim"), head_dim)?.unwrap_or(head_dim / 8);
    let share = config.positive(PARTIAL_ROTARY_FACTOR)?;
    let config = config
        .with(PARTIAL_ROTARY_FACTOR, share.unwrap_or(f64::from(rotated) / f64::from(head_dim)));
    let plain_theta = config.positive(rope::THETA)?.unwrap_or(10_000.0);
    let theta = config.required_positive(THETA)?;

    let section = config.section(SCALING)?.or(config.section(rope::PARAMETERS)?);
    if let Some(section) = &section
        && let Some(main) = section.section(Key::json("main"))?
        && let Some(compress) = section.section(Key::json("compress"))?
    {
        let read =
            |section, theta| Rope::read_section(&config, Some(section), theta, head_dim, context);
        return Ok([read(&main, plain_theta)?, read(&compress, theta)?]);
    }
    let section = section.map(|it| it.with(rope::THETA, ()));
    let model = config.with(rope::THETA, ());
    let mut scaled = Rope::read_section(&model, section.as_ref(), theta, head_dim, context)?;
    // YaRN does not scale the cosines and sines here.
    let stated = section.map(|it| it.positive(Key::json("attention_factor"))).transpose()?;
    scaled.attention_factor = stated.flatten().unwrap_or(1.0);
    Ok([Rope::plain(plain_theta, 2 * scaled.frequencies.len() as u32, context), scaled])
}

/// Each layer's MoE, and then the MTP head's, which routes by scores.
pub(super) fn read_moe(config: &Config, params: &Hyperparameters) -> Result<Vec<Moe>, ModelError> {
    const SCORING: Key = Key("scoring_func", "expert_gating_func");
    if config.get(SCORING).is_some_and(|it| it != "sqrtsoftplus" && it != 4) {
        return Err(config.unsupported(SCORING, "this family's router must score by sqrtsoftplus"));
    }
    config.refuse_unless(Key::json("topk_method"), "noaux_tc")?;
    config.refuse_unless(Key("n_shared_experts", "expert_shared_count"), 1)?;
    config.refuse_if_off(Key("norm_topk_prob", "expert_weights_norm"), CHANGES_RESULT)?;

    let mut moe = Moe::read(config, params.ffn)?;
    moe.routing.scoring = Scoring::SQRT_SOFTPLUS;
    moe.routing.scale =
        config.required_positive(Key("routed_scaling_factor", "expert_weights_scale"))? as f32;
    moe.gating.limit = read_limit(config)?;
    moe.shared = Some(SharedExpert { intermediate_size: moe.intermediate_size, gated: false });

    let names = "names, each \"hash_moe\" or \"moe\"";
    let named =
        first_of_list(config, Key::json("mlp_layer_types"), params.layers, names, |name| {
            (name == "hash_moe" || name == "moe").then_some(name == "hash_moe")
        })?;
    let hashed = config.whole(Key("num_hash_layers", "hash_layer_count"))?.unwrap_or(0) as usize;
    let are_hashed = named.unwrap_or_else(|| (0..params.layers).map(|it| it < hashed).collect());
    let of_layer =
        |hash_routing: bool| Moe { hash_routing, score_correction_bias: !hash_routing, ..moe };
    Ok(are_hashed.into_iter().chain([false]).map(of_layer).collect())
}

/// The bound of every SwiGLU. GGUF repeats it for each layer, and for the shared experts.
fn read_limit(config: &Config) -> Result<f32, ModelError> {
    const ROUTED: Key = Key("swiglu_limit", "swiglu_clamp_exp");
    const SHARED: Key = Key::gguf("swiglu_clamp_shexp");
    let expected = "one positive number for all layers";
    let one_limit = |value: &Value| {
        let Some(list) = value.as_array() else { return config::positive(value) };
        config::positive(list.first()?).filter(|_| list.iter().all(|it| *it == list[0]))
    };
    let limit =
        config.read(ROUTED, expected, one_limit)?.ok_or_else(|| config.bad(ROUTED, expected))?;
    if config.read(SHARED, expected, one_limit)?.is_some_and(|shared| shared != limit) {
        return Err(config.unsupported(SHARED, "it must be that of the routed experts"));
    }
    Ok(limit as f32)
}
