//! DeepSeek-V3.2 and GLM-5: DeepSeek-V3 whose MLA attends only to the positions that an indexer
//! picks. In GLM-5.2 most layers share the choice of an earlier one.

use serde_json::{Value, json};

use super::{deepseek_v3, glm4_moe_lite};
use crate::blocks::{Indexer, Mla};
use crate::config::{self, Config, Key, MAX_HEADS, MAX_SIZE};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "deepseek_v32",
    defaults: || {
        let own = json!({"max_position_embeddings": 163_840, "index_n_heads": 64});
        with_common_defaults(own)
    },
    build: |config| {
        let params = deepseek_v3::read_params(config)?;
        model(config, &params, false, &vec![false; params.layers])
    },
    ..deepseek_v3::FAMILY
};

pub(super) const GLM_FAMILY: Family = Family {
    name: "glm_moe_dsa",
    defaults: || {
        with_common_defaults(json!({
            "max_position_embeddings": 202_752,
            "rms_norm_eps": 1e-5,
            "q_lora_rank": 2048,
            "qk_nope_head_dim": 192,
            "v_head_dim": 256,
            "n_group": 1,
            "topk_group": 1,
            "index_n_heads": 32,
        }))
    },
    build: |config| {
        let params = deepseek_v3::read_params(config)?;
        model(config, &params, true, &read_shared_layers(config, &params)?)
    },
    ..deepseek_v3::FAMILY
};

/// A core holds a row's candidates in its scratch, at 16 bytes for each.
const MAX_TOP_K: u32 = 1 << 16;

/// DeepSeek-V3's defaults and the indexer's, but for a family's `own`.
fn with_common_defaults(own: Value) -> Value {
    let common =
        [(deepseek_v3::FAMILY.defaults)(), json!({"index_topk": 2048, "index_head_dim": 128})];
    let all = common.into_iter().chain([own]);
    Value::Object(all.flat_map(|it| it.as_object().cloned()).flatten().collect())
}

fn model(
    config: &Config,
    params: &Hyperparameters,
    interleaved_rope: bool,
    is_shared: &[bool],
) -> Result<Model, ModelError> {
    let moe = glm4_moe_lite::read_moe(config, params)?;
    let mla = deepseek_v3::read_mla(config, params)?;
    let indexer = read_indexer(config, &mla, interleaved_rope)?;
    let blocks = |is_shared, moe| {
        let mla = Mla { indexer: Some(Indexer { is_shared, ..indexer }), ..mla.clone() };
        vec![params.mixer_block(mla), params.moe_or_ffn_block(moe)]
    };
    let model = params.model(|layer| blocks(is_shared[layer], moe[layer]));
    Ok(deepseek_v3::with_mtp(model, &moe, |moe| blocks(false, moe)))
}

fn read_indexer(config: &Config, mla: &Mla, interleaved_rope: bool) -> Result<Indexer, ModelError> {
    const HEAD_DIM: Key = Key("index_head_dim", "attention.indexer.key_length");
    config.refuse_unless(Key::json("indexer_rope_interleave"), interleaved_rope)?;
    let head_dim = config.required_count(HEAD_DIM, MAX_HEADS)?;
    if head_dim < mla.rope_dim {
        let expected = format!("at least the {} values that RoPE turns", mla.rope_dim);
        return Err(config.bad(HEAD_DIM, &expected));
    }
    let heads = Key("index_n_heads", "attention.indexer.head_count");
    Ok(Indexer {
        q_lora_rank: config.required_count(deepseek_v3::Q_LORA_RANK, MAX_SIZE)?,
        heads: config.required_count(heads, MAX_HEADS)?,
        head_dim,
        top_k: config.required_count(Key("index_topk", "attention.indexer.top_k"), MAX_TOP_K)?,
        interleaved_rope,
        is_shared: false,
    })
}

/// Which layers have no indexer of their own: by a list, a pattern such as `FSSF`, or a period.
fn read_shared_layers(config: &Config, params: &Hyperparameters) -> Result<Vec<bool>, ModelError> {
    const TYPES: Key = Key("indexer_types", "attention.indexer.types");
    const PATTERN: Key = Key::json("index_topk_pattern");
    const OFFSET: Key = Key::json("index_skip_topk_offset");
    const FIRST_IS_FULL: &str = "such that the first layer has an indexer of its own";
    let Some(key) = [TYPES, PATTERN].into_iter().find(|&key| config.get(key).is_some()) else {
        // llama.cpp knows a GLM-5.2 that lacks the list by its context.
        let is_5_2 = config.is_gguf() && params.context >= 1 << 20;
        let (period, offset) = if is_5_2 { (4, 3) } else { (1, 2) };
        let period = config.whole(Key::json("index_topk_freq"))?.unwrap_or(period).max(1);
        let offset = config.whole(OFFSET)?.unwrap_or(offset);
        let is_shared = |layer: u32| !(layer + 1).saturating_sub(offset).is_multiple_of(period);
        if is_shared(0) {
            return Err(config.bad(OFFSET, FIRST_IS_FULL));
        }
        return Ok((0..params.layers as u32).map(is_shared).collect());
    };

    let is_shared = |name: &Value| match (name.as_str(), config::whole(name)) {
        (Some("full" | "F"), _) | (_, Some(1)) => Some(false),
        (Some("shared" | "S"), _) | (_, Some(0)) => Some(true),
        _ => None,
    };
    let expected = format!("\"full\" or \"shared\" for each of {} layers", params.layers);
    let stated = config.read(key, &expected, |value| {
        let layers: Option<Vec<_>> = match value.as_str() {
            Some(letters) => letters.chars().map(|it| is_shared(&it.to_string().into())).collect(),
            None => value.as_array()?.iter().map(is_shared).collect(),
        };
        // The list may go on to the layers for multi-token prediction.
        Some(layers?.get(..params.layers)?.to_vec())
    })?;
    stated.filter(|layers| !layers[0]).ok_or_else(|| config.bad(key, FIRST_IS_FULL))
}
