//! Gemma 4's language model, dense or MoE. As in Gemma 3, each sublayer has a norm before and after
//! it, and most layers have a sliding window. The others have larger heads.
//!
//! A layer is attention, an FFN with or without experts beside it, in the small models a per-layer
//! embedding, and at last a learned scalar on the whole residual stream.

mod attention;
mod experts;
mod per_layer;
mod settings;

use forebay_planner::graph::{Function, View};
use serde_json::json;

use self::attention::{GemmaAttention, KeysAndValues};
use self::experts::FfnAndExperts;
use self::per_layer::PerLayerEmbeddings;
use crate::block::{Block, Layer, Residual};
use crate::blocks::{EXPERT_COUNT, Ffn, Moe};
use crate::config::{Config, Key, MAX_HEADS};
use crate::context::Context;
use crate::error::ModelError;
use crate::family::Family;
use crate::hyperparameters::Hyperparameters;
use crate::model::Model;
use crate::names::Names;

pub(super) const FAMILY: Family = Family {
    name: "gemma4",
    is_moe: true,
    aliases: &[
        ("hidden_act", "hidden_activation"),
        ("num_local_experts", "num_experts"),
        ("num_experts_per_tok", "top_k_experts"),
    ],
    defaults: || {
        json!({
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 30,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "global_head_dim": 512,
            "hidden_size_per_layer_input": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-6,
            "sliding_window": 512,
            "tie_word_embeddings": true,
        })
    },
    build,
};

const NAMES: Names = Names { ffn_norm: "pre_feedforward_layernorm", ..Names::MULTIMODAL };

const SOFT_CAP: Key = Key("final_logit_softcapping", "final_logit_softcapping");
const BIDIRECTIONAL: Key = Key::json("use_bidirectional_attention");
const PER_LAYER_SIZE: Key = Key("hidden_size_per_layer_input", "embedding_length_per_layer_input");

fn build(config: &Config) -> Result<Model, ModelError> {
    // Only an image's tokens see those after them.
    if config.get(BIDIRECTIONAL).is_some_and(|tokens| tokens != "vision") {
        config.refuse_if_on(BIDIRECTIONAL, "only causal models generate text")?;
    }
    let common = settings::BY_LAYER.iter().fold(config.clone(), |it, &key| it.with(key, ()));
    let mut params = Hyperparameters::read_allowing(&common, &[SOFT_CAP, BIDIRECTIONAL])?;
    if config.is_gguf() {
        params.ffn.activation = Function::GELU;
    } else {
        params.names = NAMES;
    }
    let layers = settings::read(config, &params)?;
    let moe = read_moe(config, &params)?;
    let per_layer = match config.whole(PER_LAYER_SIZE)? {
        None | Some(0) => None,
        Some(_) => {
            let size = config.required_count(PER_LAYER_SIZE, MAX_HEADS)?;
            Some(PerLayerEmbeddings::new(&params, size))
        }
    };

    let mixer =
        Residual { post_norm: Some(params.names.mixer_post_norm), ..params.mixer_residual() };
    let residual =
        Residual { post_norm: Some(params.names.ffn_post_norm), ..params.ffn_residual() };
    let [of_full, of_sliding] = <[KeysAndValues; 2]>::default();
    let mut model = params.model(|index| {
        let layer = &layers[index];
        let latest = if layer.sliding_window.is_some() { &of_sliding } else { &of_full };
        let ffn = Ffn { intermediate_size: layer.intermediate_size, ..params.ffn };

        let mut blocks = Layer::new();
        blocks.extend(per_layer.as_ref().filter(|_| index == 0).map(PerLayerEmbeddings::lookup));
        blocks.push(mixer.around(GemmaAttention::new(&params, layer, latest)));
        blocks.push(match moe {
            Some(moe) => Box::new(FfnAndExperts::new(residual, ffn, moe)),
            None => residual.around(ffn),
        });
        blocks.extend(per_layer.as_ref().map(|embeddings| embeddings.block(index)));
        blocks.push(Box::new(LayerScalar));
        blocks
    });
    model.embedding.scale = (params.hidden_size as f32).sqrt();
    model.head.soft_cap = config.positive(SOFT_CAP)?.map(|cap| cap as f32);
    Ok(model)
}

fn read_moe(config: &Config, params: &Hyperparameters) -> Result<Option<Moe>, ModelError> {
    let has_experts = match config.is_gguf() {
        true => config.whole(EXPERT_COUNT)?.is_some_and(|count| count > 0),
        false => config.flag(Key::json("enable_moe_block"))?.unwrap_or(false),
    };
    has_experts.then(|| Moe::read(config, params.ffn)).transpose()
}

/// `x *= layer_scalar`.
struct LayerScalar;

impl Block for LayerScalar {
    fn mixes_positions(&self) -> bool {
        false
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        _next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        let name = cx.full_name(cx.by_format("layer_scalar", "layer_output_scale.weight"));
        let scalar = cx.vector(&name, &[1])?;
        cx.graph.scale(streams[0], scalar);
        Ok(())
    }
}
