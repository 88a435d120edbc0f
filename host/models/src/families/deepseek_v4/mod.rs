//! DeepSeek-V4, Flash and Pro: several residual streams with hyper-connections, attention over a
//! sliding window and a compressed KV cache, and an MoE in every layer.
//!
//! The first layers route by a table of token ids. The others score by `sqrt(softplus(x))`, and all
//! clamp their SwiGLU.

mod attention;
mod compressor;
mod hyper_connection;
mod settings;

use serde_json::json;

use self::hyper_connection::HyperConnection;
use crate::block::{Layer, connect};
use crate::config::Config;
use crate::error::ModelError;
use crate::family::Family;
use crate::model::Model;
use crate::mtp::{MtpNames, MtpStreams};
use crate::names::Names;
use crate::streams::{Narrow, Widen};

pub(super) const FAMILY: Family = Family {
    name: "deepseek_v4",
    is_moe: true,
    aliases: &[("num_local_experts", "n_routed_experts")],
    defaults: || {
        json!({
            "hidden_size": 4096,
            "num_hidden_layers": 43,
            "num_attention_heads": 64,
            "num_key_value_heads": 1,
            "head_dim": 512,
            "max_position_embeddings": 1_048_576,
            "rms_norm_eps": 1e-6,
            "q_lora_rank": 1024,
            "o_groups": 8,
            "o_lora_rank": 1024,
            "sliding_window": 128,
            "compress_rope_theta": 160_000,
            "index_n_heads": 64,
            "index_head_dim": 128,
            "index_topk": 512,
            "hc_mult": 4,
            "hc_sinkhorn_iters": 20,
            "hc_eps": 1e-6,
            "num_local_experts": 256,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 2048,
            "num_hash_layers": 3,
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10,
        })
    },
    build,
};

/// DeepSeek's own. transformers saves them behind `model.`, and renames a few.
const NAMES: Names = Names {
    roots: &["", "model."],
    lm_heads: &["head", "lm_head"],
    embedding: "embed",
    other_embedding: Some("embed_tokens"),
    mixer_norm: "attn_norm",
    ffn_norm: "ffn_norm",
    ..Names::TRANSFORMERS
};

const MTP_NAMES: MtpNames = MtpNames {
    roots: &["mtp.", "model.mtp."],
    projections: &["e_proj", "h_proj"],
    final_norm: "norm",
    ..MtpNames::LAST_LAYER
};

fn build(config: &Config) -> Result<Model, ModelError> {
    let mut params = settings::read_params(config)?;
    if !config.is_gguf() {
        params.names = NAMES;
    }
    let attention = settings::read_attention(config, &params)?;
    let moe = settings::read_moe(config, &params)?;
    let streams = settings::read_streams(config, &params)?;

    let around = |sublayer, norm| HyperConnection::around(sublayer, norm, streams);
    let blocks = |layer: usize| -> Layer {
        vec![
            connect(around("attn", params.names.mixer_norm), attention[layer].clone()),
            moe[layer].into_connected_block(around("ffn", params.names.ffn_norm)),
        ]
    };
    let mut model = params.model(blocks);
    model.layers[0].insert(0, Box::new(Widen(streams.count)));
    model.layers[params.layers - 1].push(Box::new(Narrow(HyperConnection::of_head(streams))));
    let narrow = Box::new(HyperConnection::of_head(streams));
    let streams = MtpStreams { count: streams.count, has_norm_each: false, narrow };
    Ok(model.with_wide_mtp(MTP_NAMES, blocks(params.layers), streams))
}
