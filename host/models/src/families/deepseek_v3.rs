//! DeepSeek-V3, R1 and Kimi K2: latent attention, and experts chosen by a sigmoid within groups.

use forebay_shared::program::Scoring;
use serde_json::{Value, json};

use super::Family;
use crate::ModelError;
use crate::config::{self, CHANGES_RESULT, Config, Key};
use crate::decoder::{Decoder, MAX_HEADS, MAX_WIDTH, Mixer};
use crate::experts::{Experts, SharedExpert};
use crate::layers::Mla;

pub(super) const FAMILY: Family = Family {
    name: "deepseek_v3",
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
    read,
};

/// To the settings that all families share, a head is only the part that RoPE turns.
const ROTARY_HEADS: &[(&str, &str)] = &[
    ("head_dim", "qk_rope_head_dim"),
    ("attention.key_length", "rope.dimension_count"),
    ("attention.value_length", "rope.dimension_count"),
];

fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = Decoder::read(&config.clone().in_dialect(ROTARY_HEADS, Value::Null))?;
    decoder.refuse_window(config)?;
    decoder.attention.interleaved = config.flag(Key::json("rope_interleave"))?.unwrap_or(true);
    let layer = Mixer::Mla(latent(config, &decoder)?);
    decoder.layers.fill(layer);
    Ok(Decoder { experts: Some(experts(config, &decoder)?), ..decoder })
}

fn latent(config: &Config, decoder: &Decoder) -> Result<Mla, ModelError> {
    // Older GGUF files give a head's sizes under the keys that newer ones use for the latent's.
    let size = |key, old| match config.count(key, MAX_HEADS)? {
        Some(size) => Ok(size),
        None => {
            config.required_count(if config.is_gguf() { Key::gguf(old) } else { key }, MAX_HEADS)
        }
    };
    let keys = Key("qk_nope_head_dim", "attention.key_length_mla");
    let rotated = decoder.attention.head_dim;
    let key_dim = size(keys, "attention.key_length")?.saturating_sub(if config.is_gguf() {
        rotated
    } else {
        0
    });
    if key_dim == 0 {
        return Err(config.bad(keys, &format!("more than the {rotated} values that RoPE turns")));
    }
    let attention_factor =
        decoder.attention.rope.as_ref().map_or(1.0, |rope| rope.whole_head_factor);
    let query_rank = config.read(
        Key("q_lora_rank", "attention.q_lora_rank"),
        "a whole number",
        config::whole,
    )?;
    Ok(Mla {
        query_rank: query_rank.filter(|&rank| rank > 0),
        rank: config.required_count(Key("kv_lora_rank", "attention.kv_lora_rank"), MAX_HEADS)?,
        key_dim,
        value_dim: size(Key("v_head_dim", "attention.value_length_mla"), "attention.value_length")?,
        scale: (attention_factor * attention_factor / f64::from(key_dim + rotated).sqrt()) as f32,
    })
}

/// This family's experts, which others have taken over.
pub(super) fn experts(config: &Config, decoder: &Decoder) -> Result<Experts, ModelError> {
    const SCORING: Key = Key("scoring_func", "expert_gating_func");
    const GROUPS: Key = Key("n_group", "expert_group_count");
    // DeepSeek-V2 has the same architecture in GGUF, where a sigmoid is 2 and a softmax the default.
    let is_sigmoid = config.get(SCORING).map_or(!config.is_gguf(), |it| it == "sigmoid" || it == 2);
    if !is_sigmoid {
        return Err(config.unsupported(SCORING, "this family's router must score by a sigmoid"));
    }
    for (key, usual) in [("topk_method", json!("noaux_tc")), ("moe_layer_freq", json!(1))] {
        if config.get(Key::json(key)).is_some_and(|stated| *stated != usual) {
            return Err(config.unsupported(Key::json(key), CHANGES_RESULT));
        }
    }

    let mut experts = Experts::read(config, decoder)?;
    experts.read_renormalize(config, !config.is_gguf())?;
    experts.choice_bias = true;
    let (count, routing) = (experts.count, &mut experts.routing);
    routing.scoring = Scoring::SIGMOID;
    routing.scale = config
        .positive(Key("routed_scaling_factor", "expert_weights_scale"))?
        .unwrap_or(1.0) as f32;
    let divisor = |value| config::whole(value).filter(|&groups| count.is_multiple_of(groups));
    routing.groups =
        config.read(GROUPS, &format!("a divisor of the {count} experts"), divisor)?.unwrap_or(1);
    let kept = config.count(Key("topk_group", "expert_group_used_count"), routing.groups)?;
    routing.groups_kept = kept.unwrap_or(routing.groups);

    let whole =
        |key| Ok::<_, ModelError>(config.read(key, "a whole number", config::whole)?.unwrap_or(0));
    let dense = whole(Key("first_k_dense_replace", "leading_dense_block_count"))?;
    experts.layers.iter_mut().take(dense as usize).for_each(|is_sparse| *is_sparse = false);
    let width =
        whole(Key("n_shared_experts", "expert_shared_count"))?.saturating_mul(experts.width);
    experts.shared =
        (width > 0).then_some(SharedExpert { width: width.min(MAX_WIDTH), gated: false });
    Ok(experts)
}
