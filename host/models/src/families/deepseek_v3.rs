//! DeepSeek-V3, R1, Kimi K2 and K2.5: MLA, and an MoE with a shared expert and a group-limited
//! sigmoid router.

use forebay_checkpoint::Checkpoint;
use forebay_shared::program::Scoring;
use serde_json::{Value, json};

use crate::block::Layer;
use crate::blocks::{Mla, Moe, SharedExpert};
use crate::config::{self, Config, Key, MAX_HEADS, MAX_SIZE};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::mtp::MtpNames;

pub(super) const FAMILY: Family = Family {
    name: "deepseek_v3",
    is_moe: true,
    aliases: &[("num_local_experts", "n_routed_experts")],
    defaults: || {
        json!({
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-6,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "num_local_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 2048,
            "n_shared_experts": 1,
            "n_group": 8,
            "topk_group": 4,
            "first_k_dense_replace": 3,
            "routed_scaling_factor": 2.5,
        })
    },
    build,
};

pub(super) const KIMI_K25_FAMILY: Family = Family { name: "kimi_k25", ..FAMILY };

pub(super) const DENSE_LAYERS: Key = Key("first_k_dense_replace", "leading_dense_block_count");
pub(super) const Q_LORA_RANK: Key = Key("q_lora_rank", "attention.q_lora_rank");
const SCORING: Key = Key("scoring_func", "expert_gating_func");

/// To [`Hyperparameters`], a head is only the part that RoPE rotates.
const ROTARY_HEADS: &[(&str, &str)] = &[
    ("head_dim", "qk_rope_head_dim"),
    ("attention.key_length", "rope.dimension_count"),
    ("attention.value_length", "rope.dimension_count"),
];

fn build(config: &Config) -> Result<Model, ModelError> {
    let params = read_params(config)?;
    model(config, &params, &read_moe(config, &params)?)
}

pub(super) fn read_params(config: &Config) -> Result<Hyperparameters, ModelError> {
    let params =
        Hyperparameters::read(&config.clone().with_family_keys(ROTARY_HEADS, Value::Null))?;
    params.refuse_sliding_window(config)?;
    Ok(params.multimodal(config))
}

/// MLA in each layer, then its MoE or else a dense FFN.
pub(super) fn model(
    config: &Config,
    params: &Hyperparameters,
    moe: &[Option<Moe>],
) -> Result<Model, ModelError> {
    let mla = read_mla(config, params)?;
    let blocks = |moe| vec![params.mixer_block(mla.clone()), params.moe_or_ffn_block(moe)];
    Ok(with_mtp(params.model(|layer| blocks(moe[layer])), moe, blocks))
}

/// `model` with its MTP head: one more layer of `blocks`, which is never dense.
pub(super) fn with_mtp(
    model: Model,
    moe: &[Option<Moe>],
    blocks: impl Fn(Option<Moe>) -> Layer,
) -> Model {
    let head = blocks(moe.iter().copied().flatten().next_back());
    model.with_mtp(MtpNames::LAST_LAYER, head)
}

/// The GGUF converter states the scoring only if `config.json` does, and GLM-4.7-Flash's does not.
/// A bias for the router's choice tells such a file from DeepSeek-V2's, which has a softmax.
pub(super) fn with_implied_scoring(config: Config, checkpoint: &Checkpoint) -> Config {
    let has_bias = || checkpoint.tensors().any(|(name, _)| name.ends_with(".exp_probs_b.bias"));
    if config.get(SCORING).is_none() && has_bias() {
        config.with(SCORING, "sigmoid")
    } else {
        config
    }
}

pub(super) fn read_mla(config: &Config, params: &Hyperparameters) -> Result<Mla, ModelError> {
    const NOPE_DIM: Key = Key("qk_nope_head_dim", "attention.key_length_mla");
    const KV_LORA_RANK: Key = Key("kv_lora_rank", "attention.kv_lora_rank");
    let interleaved_rope = config.flag(Key::json("rope_interleave"))?.unwrap_or(true);
    // Older GGUF files give a head's sizes under the keys that newer ones use for the latent's.
    let size = |key, old| match config.count(key, MAX_HEADS)? {
        Some(size) => Ok(size),
        None => {
            config.required_count(if config.is_gguf() { Key::gguf(old) } else { key }, MAX_HEADS)
        }
    };
    let rope_dim = params.head_dim;
    let mut nope_dim = size(NOPE_DIM, "attention.key_length")?;
    if config.is_gguf() {
        // GGUF gives the size of the whole key.
        nope_dim = nope_dim.saturating_sub(rope_dim);
    }
    if nope_dim == 0 {
        return Err(
            config.bad(NOPE_DIM, &format!("more than the {rope_dim} values that RoPE turns"))
        );
    }
    let mscale = params.rope.mscale_all_dim;
    let q_lora_rank = config.whole(Q_LORA_RANK)?;
    Ok(Mla {
        heads: params.heads,
        q_lora_rank: q_lora_rank.filter(|&rank| rank > 0),
        kv_lora_rank: config.required_count(KV_LORA_RANK, MAX_HEADS)?,
        nope_dim,
        rope_dim,
        value_dim: size(Key("v_head_dim", "attention.value_length_mla"), "attention.value_length")?,
        scale: (mscale * mscale / f64::from(nope_dim + rope_dim).sqrt()) as f32,
        rope: Some(params.rope.clone()),
        interleaved_rope,
        bias: params.attention_bias,
        indexer: None,
    })
}

/// Each layer's MoE; the first layers are dense. Other families have taken this design over.
pub(super) fn read_moe(
    config: &Config,
    params: &Hyperparameters,
) -> Result<Vec<Option<Moe>>, ModelError> {
    const GROUPS: Key = Key("n_group", "expert_group_count");
    // DeepSeek-V2 has the same architecture in GGUF, where a sigmoid is 2 and a softmax the
    // default.
    let is_sigmoid = config.get(SCORING).map_or(!config.is_gguf(), |it| it == "sigmoid" || it == 2);
    if !is_sigmoid {
        return Err(config.unsupported(SCORING, "this family's router must score by a sigmoid"));
    }
    config.refuse_unless(Key::json("topk_method"), "noaux_tc")?;
    config.refuse_unless(Key::json("moe_layer_freq"), 1)?;

    let mut moe = Moe::read(config, params.ffn)?;
    moe.read_renormalize(config, !config.is_gguf())?;
    moe.score_correction_bias = true;
    let experts = moe.experts;
    let routing = &mut moe.routing;
    routing.scoring = Scoring::SIGMOID;
    let scale = config.positive(Key("routed_scaling_factor", "expert_weights_scale"))?;
    routing.scale = scale.unwrap_or(1.0) as f32;
    let divisor = |value| config::whole(value).filter(|&groups| experts.is_multiple_of(groups));
    routing.groups =
        config.read(GROUPS, &format!("a divisor of the {experts} experts"), divisor)?.unwrap_or(1);
    let kept = config.count(Key("topk_group", "expert_group_used_count"), routing.groups)?;
    routing.groups_kept = kept.unwrap_or(routing.groups);

    let dense = config.whole(DENSE_LAYERS)?;
    // Several shared experts are stored as one, that many times as large.
    let shared = config.whole(Key("n_shared_experts", "expert_shared_count"))?.unwrap_or(0);
    let intermediate_size = shared.saturating_mul(moe.intermediate_size).min(MAX_SIZE);
    moe.shared = (shared > 0).then_some(SharedExpert { intermediate_size, gated: false });
    Ok((0..params.layers as u32)
        .map(|layer| (layer >= dense.unwrap_or(0)).then_some(moe))
        .collect())
}
