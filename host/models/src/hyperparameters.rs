//! The hyperparameters that every family's config states, and Llama's parts in those sizes.
//!
//! No block sees this type. A family takes a part from here, changes what differs, and puts it in a
//! layer.

use std::rc::Rc;

use forebay_planner::graph::Function;
use serde_json::Value;

use crate::block::{Block, Layer, Residual, Sublayer};
use crate::blocks::{Attention, Ffn, Gate, Moe, QkNorm};
use crate::config::{self, CHANGES_RESULT, Config, Key, MAX_HEADS, MAX_LAYERS, MAX_SIZE};
use crate::context::NormSpec;
use crate::error::ModelError;
use crate::model::{Embedding, Head, Model};
use crate::names::Names;
use crate::rope::{PARTIAL_ROTARY_FACTOR, Rope};

pub(crate) const TIED: Key = Key::json("tie_word_embeddings");
pub(crate) const KV_HEADS: Key = Key("num_key_value_heads", "attention.head_count_kv");
const HIDDEN_SIZE: Key = Key("hidden_size", "embedding_length");
const INTERMEDIATE_SIZE: Key = Key("intermediate_size", "feed_forward_length");
const SLIDING_WINDOW: Key = Key("sliding_window", "attention.sliding_window");
const LAYER_TYPES: Key = Key::json("layer_types");
const HEADS: Key = Key("num_attention_heads", "attention.head_count");
const HEAD_DIM: Key = Key("head_dim", "attention.key_length");

pub(crate) struct Hyperparameters {
    pub names: Names,
    /// `None` leaves it to the embedding's shape.
    pub vocabulary: Option<u32>,
    pub hidden_size: u32,
    /// The context length that the config states.
    pub context: u32,
    pub layers: usize,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub attention_bias: bool,
    pub rope: Rc<Rope>,
    pub norm: NormSpec,
    /// As [`Head::tied`].
    pub tied: Option<bool>,
    /// Llama's FFN: SwiGLU, unless the config names another activation.
    pub ffn: Ffn,
}

impl Hyperparameters {
    /// Refuses the settings that few families implement, such as partial RoPE or softcapping.
    pub fn read(config: &Config) -> Result<Self, ModelError> {
        Self::read_allowing(config, &[])
    }

    /// The same, for a family that implements the settings `allowed`.
    pub fn read_allowing(config: &Config, allowed: &[Key]) -> Result<Self, ModelError> {
        refuse_rare_settings(config, allowed)?;
        let hidden_size = config.required_count(HIDDEN_SIZE, MAX_SIZE)?;
        let context = Key("max_position_embeddings", "context_length");
        let context = config.required_count(context, u32::MAX)?;
        let layers = read_layers(config)?;
        let heads = config.required_count(HEADS, MAX_HEADS)?;
        let kv_heads = read_kv_heads(config, heads)?;
        let head_dim = read_head_dim(config, hidden_size, heads)?;
        let attention_bias = config.flag(Key::json("attention_bias"))?.unwrap_or(false);
        let rope = Rope::read(config, head_dim, context)?;
        let epsilon = Key("rms_norm_eps", "attention.layer_norm_rms_epsilon");
        let epsilon = config.required_positive(epsilon)? as f32;
        let tied = config.flag(TIED)?.unwrap_or(false);
        let params = Self {
            names: if config.is_gguf() { Names::GGUF } else { Names::TRANSFORMERS },
            vocabulary: config.count(Key::json("vocab_size"), MAX_SIZE)?,
            hidden_size,
            context,
            layers,
            heads,
            kv_heads,
            head_dim,
            attention_bias,
            rope: Rc::new(rope),
            norm: NormSpec::rms(epsilon),
            tied: (!config.is_gguf()).then_some(tied),
            ffn: read_ffn(config, hidden_size)?,
        };
        if !allowed.contains(&PARTIAL_ROTARY_FACTOR) {
            params.rope.refuse_partial(config, head_dim)?;
        }
        Ok(params)
    }

    /// For a family whose checkpoints may also hold a vision encoder.
    pub fn multimodal(mut self, config: &Config) -> Self {
        if !config.is_gguf() {
            self.names = Names::MULTIMODAL;
        }
        self
    }

    /// Each layer's sliding window. The config's size, if it has one, goes to the layers that
    /// `layer_types` names, or else to those that `slides` picks.
    pub fn sliding_windows(
        &self,
        config: &Config,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<u32>>, ModelError> {
        let size = config.whole(SLIDING_WINDOW)?.filter(|&size| size > 0);
        let stated = self.layers_of_type(config, "sliding_attention")?;
        let slides = stated.unwrap_or_else(|| (0..self.layers).map(slides).collect());
        Ok(slides.into_iter().map(|slides| size.filter(|_| slides)).collect())
    }

    /// For a family without sliding windows. One that covers the whole context changes nothing.
    pub fn refuse_sliding_window(&self, config: &Config) -> Result<(), ModelError> {
        match config.whole(SLIDING_WINDOW)? {
            Some(size) if size >= self.rope.max_positions => Ok(()),
            _ => config.refuse_if_on(SLIDING_WINDOW, CHANGES_RESULT),
        }
    }

    /// Which layers `layer_types` calls `special`. The others must have full attention.
    pub fn layers_of_type(
        &self,
        config: &Config,
        special: &str,
    ) -> Result<Option<Vec<bool>>, ModelError> {
        let items = format!("names, each \"full_attention\" or {special:?}");
        config.list(LAYER_TYPES, self.layers, &items, |name| {
            (name == special || name == "full_attention").then_some(name == special)
        })
    }

    /// Llama's attention: GQA with RoPE, over the whole context.
    pub fn attention(&self) -> Attention {
        Attention {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
            scale: (self.head_dim as f32).sqrt().recip(),
            sliding_window: None,
            rope: Some(self.rope.clone()),
            interleaved_rope: false,
            query_scaling: None,
            qk_norm: QkNorm::None,
            norm: self.norm,
            fused_qkv: false,
            qkv_bias: self.attention_bias,
            out_bias: self.attention_bias,
            sinks: false,
            output_gate: false,
        }
    }

    /// The pre-norm residual connection around a layer's token mixer.
    pub fn mixer_residual(&self) -> Residual {
        let pre_norm = Some(self.names.mixer_norm);
        Residual { stream: 0, norm: self.norm, pre_norm, post_norm: None, scale: 1.0 }
    }

    /// The pre-norm residual connection around a layer's FFN or MoE.
    pub fn ffn_residual(&self) -> Residual {
        Residual { pre_norm: Some(self.names.ffn_norm), ..self.mixer_residual() }
    }

    pub fn mixer_block(&self, mixer: impl Sublayer + 'static) -> Box<dyn Block> {
        self.mixer_residual().around(mixer)
    }

    pub fn ffn_block(&self) -> Box<dyn Block> {
        self.ffn_residual().around(self.ffn)
    }

    pub fn moe_block(&self, moe: Moe) -> Box<dyn Block> {
        moe.into_block(self.ffn_residual())
    }

    /// For a family that leaves some layers dense.
    pub fn moe_or_ffn_block(&self, moe: Option<Moe>) -> Box<dyn Block> {
        moe.map_or_else(|| self.ffn_block(), |moe| self.moe_block(moe))
    }

    /// Llama's embedding and head around the blocks that `layer` gives for each index.
    pub fn model(&self, layer: impl FnMut(usize) -> Layer) -> Model {
        Model {
            names: self.names,
            hidden_size: self.hidden_size,
            max_positions: self.rope.max_positions,
            streams: 1,
            embedding: Embedding {
                vocabulary: self.vocabulary,
                scale: 1.0,
                learned_positions: None,
            },
            layers: (0..self.layers).map(layer).collect(),
            head: Head { norm: self.norm, tied: self.tied, logit_scale: 1.0, soft_cap: None },
            mtp: None,
        }
    }
}

fn read_layers(config: &Config) -> Result<usize, ModelError> {
    let layers = config.required_count(Key("num_hidden_layers", "block_count"), MAX_LAYERS)?;
    // GGUF counts the layers for multi-token prediction too.
    let extra =
        config.read(Key::gguf("nextn_predict_layers"), "less than block_count", |value| {
            config::whole(value).filter(|&extra| extra < layers)
        })?;
    Ok((layers - extra.unwrap_or(0)) as usize)
}

fn read_kv_heads(config: &Config, heads: u32) -> Result<u32, ModelError> {
    let divisor = format!("one number that divides the {heads} query heads");
    let kv_heads = config.read(KV_HEADS, &divisor, |value| {
        one_head_count(value).filter(|&kv_heads| heads.is_multiple_of(kv_heads))
    })?;
    Ok(kv_heads.unwrap_or(heads))
}

/// GGUF may give a count for each layer, with 0 for those without attention.
fn one_head_count(value: &Value) -> Option<u32> {
    let Some(counts) = value.as_array() else { return config::whole(value) };
    let mut counts = counts.iter().filter(|&count| count != 0);
    let first = counts.next()?;
    config::whole(first).filter(|_| counts.all(|count| count == first))
}

fn read_head_dim(config: &Config, hidden_size: u32, heads: u32) -> Result<u32, ModelError> {
    let head_dim = match config.count(HEAD_DIM, MAX_HEADS)? {
        Some(head_dim) => head_dim,
        None if (1..=MAX_HEADS).contains(&(hidden_size / heads)) => hidden_size / heads,
        None => return Err(config.bad(HEADS, &format!("a count of heads that fits {hidden_size}"))),
    };
    let value_dim = Key::gguf("attention.value_length");
    if config.count(value_dim, MAX_HEADS)?.is_some_and(|value_dim| value_dim != head_dim) {
        return Err(config.unsupported(value_dim, "keys and values must be of one size"));
    }
    Ok(head_dim)
}

fn read_ffn(config: &Config, hidden_size: u32) -> Result<Ffn, ModelError> {
    const ACTIVATION: Key = Key::json("hidden_act");
    let activation = match config.text(ACTIVATION)? {
        None | Some("silu" | "swish") => Function::SILU,
        Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Function::GELU,
        Some(_) => {
            let advice = "the supported functions are silu, gelu_new and gelu_pytorch_tanh";
            return Err(config.unsupported(ACTIVATION, advice));
        }
    };
    Ok(Ffn {
        intermediate_size: config.count(INTERMEDIATE_SIZE, MAX_SIZE)?.unwrap_or(4 * hidden_size),
        gate: Gate::Separate,
        activation,
        bias: config.flag(Key::json("mlp_bias"))?.unwrap_or(false),
    })
}

fn refuse_rare_settings(config: &Config, allowed: &[Key]) -> Result<(), ModelError> {
    const FEATURES: [Key; 9] = [
        Key("attn_logit_softcapping", "attn_logit_softcapping"),
        Key("final_logit_softcapping", "final_logit_softcapping"),
        Key::json("add_cross_attention"),
        Key::json("no_rope_layers"),
        Key::json("per_layer_config"),
        Key::json("use_bidirectional_attention"),
        Key::gguf("attention.clamp_kqv"),
        Key::gguf("attention.max_alibi_bias"),
        Key::gguf("attention.temperature_scale"),
    ];
    for key in FEATURES.into_iter().filter(|key| !allowed.contains(key)) {
        config.refuse_if_on(key, CHANGES_RESULT)?;
    }
    config.refuse_if_off(Key("is_causal", "attention.causal"), "only causal models generate text")
}
