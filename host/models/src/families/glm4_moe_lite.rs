//! GLM-4.7-Flash: DeepSeek-V3 in other sizes. Its GGUF files call themselves `deepseek2`.

use serde_json::json;

use super::deepseek_v3::{self, DENSE_LAYERS};
use crate::blocks::Moe;
use crate::config::{Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;

pub(super) const FAMILY: Family = Family {
    name: "glm4_moe_lite",
    defaults: || {
        json!({
            "max_position_embeddings": 202_752,
            "rms_norm_eps": 1e-5,
            "q_lora_rank": 768,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 192,
            "qk_rope_head_dim": 64,
            "v_head_dim": 256,
            "num_local_experts": 64,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1536,
            "n_shared_experts": 1,
            "first_k_dense_replace": 1,
            "routed_scaling_factor": 1.8,
        })
    },
    build,
    ..deepseek_v3::FAMILY
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let params = deepseek_v3::read_params(config)?;
    deepseek_v3::model(config, &params, &read_moe(config, &params)?)
}

/// Each layer's MoE. `mlp_layer_types`, if it is stated, says which layers are dense.
pub(super) fn read_moe(
    config: &Config,
    params: &Hyperparameters,
) -> Result<Vec<Option<Moe>>, ModelError> {
    let items = "names, each \"dense\" or \"sparse\"";
    let stated = config.list(Key::json("mlp_layer_types"), params.layers, items, |name| {
        (name == "sparse" || name == "dense").then_some(name == "sparse")
    })?;
    let Some(is_sparse) = stated else { return deepseek_v3::read_moe(config, params) };
    let all = deepseek_v3::read_moe(&config.with(DENSE_LAYERS, 0), params)?;
    Ok(all.into_iter().zip(is_sparse).map(|(moe, is_sparse)| moe.filter(|_| is_sparse)).collect())
}
