//! Qwen3.8-Flash-Next's language model: Qwen3.5's MoE hybrid with several residual streams, sparse
//! attention, and hashed n-gram embeddings.

mod attention;
mod gated_residual;
mod ngram_embedding;
mod ngram_hash;

use serde_json::{Value, json};

use self::attention::IndexedAttention;
use self::gated_residual::{GatedResidual, Streams};
use self::ngram_embedding::NgramEmbedding;
use super::qwen3_next::{self, Hybrid};
use crate::block::{Layer, connect};
use crate::config::{Config, Key};
use crate::error::ModelError;
use crate::family::Family;
use crate::model::Model;
use crate::mtp::{MtpNames, MtpStreams};
use crate::names::Names;
use crate::rope::PARTIAL_ROTARY_FACTOR;
use crate::streams::{Narrow, Widen};

pub(super) const FAMILY: Family = Family {
    name: "qwen4_exp",
    is_moe: true,
    aliases: &[("num_local_experts", "num_experts")],
    defaults,
    build,
};

fn defaults() -> Value {
    let mut defaults = json!({
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "seed": 1234,
    });
    let shared = qwen3_next::defaults();
    for (key, value) in shared.as_object().into_iter().flatten() {
        if key != PARTIAL_ROTARY_FACTOR.0 {
            defaults[key] = value.clone();
        }
    }
    defaults
}

fn build(config: &Config) -> Result<Model, ModelError> {
    let hybrid = read_hybrid(config)?;
    let params = &hybrid.params;
    let moe = hybrid.moe(config)?;
    let streams = Streams::read(config, params)?;
    let attention = IndexedAttention::read(config, &hybrid)?;
    let mut embeddings = NgramEmbedding::read_all(config, params, streams)?;

    let mut model = params.model(|index| {
        let mut layer = Layer::new();
        if index == 0 {
            layer.push(Box::new(Widen(streams.count)));
        }
        if let Some(embedding) = embeddings.remove(&index) {
            layer.push(Box::new(embedding));
        }
        let around_mixer = GatedResidual::around_mixer(streams);
        layer.push(match hybrid.is_recurrent[index] {
            true => connect(around_mixer, hybrid.delta_net),
            false => connect(around_mixer, attention.clone()),
        });
        layer.push(moe.into_connected_block(GatedResidual::around_moe(streams)));
        if index + 1 == params.layers {
            layer.push(Box::new(Narrow(GatedResidual::before_head(streams))));
        }
        layer
    });
    model.max_positions = model.max_positions.min(attention.max_positions());

    let names = MtpNames { projections: &["fc_embedding", "fc_hidden"], ..MtpNames::MODULE };
    let layer = vec![
        connect(GatedResidual::around_mixer(streams), attention),
        moe.into_connected_block(GatedResidual::around_moe(streams)),
    ];
    let narrow = Box::new(GatedResidual::before_mtp_head(streams));
    let streams = MtpStreams { count: streams.count, has_norm_each: true, narrow };
    Ok(model.with_wide_mtp(names, layer, streams))
}

fn read_hybrid(config: &Config) -> Result<Hybrid, ModelError> {
    const LAYER_TYPES: Key = Key::json("layer_types");
    const OUTPUT_GATE: Key = Key::json("output_gate_type");
    // transformers saves the publisher's `full_attention` under another name.
    let mut config = config.clone();
    if let Some(Value::Array(names)) = config.get(LAYER_TYPES) {
        let published = |name: &Value| match name == "indexed_attention" {
            true => "full_attention".into(),
            false => name.clone(),
        };
        config = config.with(LAYER_TYPES, Value::from_iter(names.iter().map(published)));
    }
    config.refuse_unless(Key::json("hidden_act"), "silu")?;

    let mut hybrid = Hybrid::read(&config)?;
    let names = if config.is_gguf() { Names::GGUF } else { Names::MULTIMODAL };
    hybrid.params.names = Names { final_norm: "", ..names };
    // The GGUF converter reorders the value heads. It leaves out the gate, which llama.cpp takes to
    // be the published one.
    hybrid.delta_net.tiled_heads = config.is_gguf();
    let is_sigmoid = config.read(OUTPUT_GATE, "sigmoid or silu", |name| {
        (name == "sigmoid" || name == "silu").then_some(name == "sigmoid")
    })?;
    hybrid.delta_net.sigmoid_gate = is_sigmoid.unwrap_or(config.is_gguf());
    Ok(hybrid)
}
