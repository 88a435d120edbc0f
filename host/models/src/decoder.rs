//! The decoder-only transformer that every family is a setting of.
//!
//! Each layer adds two things to the hidden state: a mixer's result, which looks across positions,
//! and a feed-forward step's, which does not.

use forebay_planner::graph::Function;
use serde_json::Value;

use super::ModelError;
use super::config::{self, CHANGES_RESULT, Config, Key, MAX_LAYERS};
use super::experts::Experts;
use super::layers::{DeltaNet, Mla};
use super::names::Names;
use super::rope::Rope;

/// The widest row and the tallest matrix. Small multiples of it still fit in 32 bits.
pub(super) const MAX_WIDTH: u32 = 1 << 24;
/// For the count of heads and for their size, so that the product is within [`MAX_WIDTH`].
pub(super) const MAX_HEADS: u32 = 1 << 12;
pub(super) const MAX_TAPS: u32 = 16;

pub(super) const TIED: Key = Key::json("tie_word_embeddings");
const HIDDEN_SIZE: Key = Key("hidden_size", "embedding_length");
const INTERMEDIATE_SIZE: Key = Key("intermediate_size", "feed_forward_length");
pub(super) const KV_HEADS: Key = Key("num_key_value_heads", "attention.head_count_kv");
const WINDOW: Key = Key("sliding_window", "attention.sliding_window");
const LAYER_TYPES: Key = Key::json("layer_types");
const HEADS: Key = Key("num_attention_heads", "attention.head_count");
const HEAD_DIM: Key = Key("head_dim", "attention.key_length");

/// Everything about a model but its weights.
pub(super) struct Decoder {
    pub names: Names,
    /// `None` leaves it to the embedding's shape.
    pub vocabulary: Option<u32>,
    pub width: u32,
    pub context: u32,
    pub layers: Vec<Mixer>,
    pub attention: Attention,
    pub feed_forward: FeedForward,
    pub experts: Option<Experts>,
    pub norms: Norms,
    /// Whether the embedding serves as the head. `None`: only if there is no other.
    pub tied: Option<bool>,
    /// Whether the layers' matrices are stored `[K, N]`.
    pub transposed: bool,
    pub embedding_scale: f32,
    /// Multiplies what each step adds to the hidden state.
    pub residual_scale: f32,
    pub logit_scale: f32,
}

/// How one layer looks across positions.
#[derive(Clone, Copy)]
pub(super) enum Mixer {
    /// `scale` multiplies the scores, and `window` counts the positions that a query sees.
    Attention { scale: f32, sliding_window: Option<u32> },
    /// A gated causal convolution of each channel.
    Convolution { taps: u32, bias: bool },
    /// Attention over a compressed cache.
    Mla(Mla),
    /// The gated delta rule.
    DeltaNet(DeltaNet),
}

/// What all attention layers share.
pub(super) struct Attention {
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    /// `None` for a model that learns an embedding of each position.
    pub rope: Option<Rope>,
    /// For layers with a window, if theirs differs.
    pub window_rope: Option<Rope>,
    /// Whether RoPE pairs neighbours: the order in which GGUF stores some families' rows.
    pub interleaved: bool,
    /// Whether queries, keys and values come from one tensor, in that order.
    pub fused: bool,
    /// Whether each head of queries and keys is normalised.
    pub head_norms: bool,
    /// Whether all heads of the queries are normalised as one, and those of the keys.
    pub whole_norms: bool,
    /// Whether each head has a learned score that takes a share of its softmax.
    pub sinks: bool,
    /// Whether each query head is followed by a gate, whose sigmoid multiplies the head's result.
    pub gated: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
}

pub(super) struct FeedForward {
    pub width: u32,
    pub gate: Gate,
    pub function: Function,
    pub bias: bool,
}

/// Where the feed-forward step's gate lies.
#[derive(Clone, Copy)]
pub(super) enum Gate {
    None,
    Separate,
    /// In the first half of the rows of one tensor.
    Fused,
}

pub(super) struct Norms {
    pub epsilon: f32,
    /// LayerNorm with a bias, and not RMSNorm.
    pub centered: bool,
    pub weight_offset: f32,
    /// Whether each step's result is normalised too.
    pub after_sublayers: bool,
}

impl Decoder {
    /// Reads the settings that all families share, and gives the rest their most common value.
    pub fn read(config: &Config) -> Result<Self, ModelError> {
        let decoder = Self::read_with_partial_rope(config)?;
        if let Some(rope) = &decoder.attention.rope {
            rope.refuse_partial(config, decoder.attention.head_dim)?;
        }
        Ok(decoder)
    }

    /// The same, for a family whose RoPE may turn only a part of each head.
    pub fn read_with_partial_rope(config: &Config) -> Result<Self, ModelError> {
        refuse_unimplemented(config)?;
        let width = config.required_count(HIDDEN_SIZE, MAX_WIDTH)?;
        let context = Key("max_position_embeddings", "context_length");
        let context = config.required_count(context, u32::MAX)?;
        let layers = config.required_count(Key("num_hidden_layers", "block_count"), MAX_LAYERS)?;
        // GGUF counts the layers for multi-token prediction, which are never read.
        let extra =
            config.read(Key::gguf("nextn_predict_layers"), "less than block_count", |value| {
                config::whole(value).filter(|&extra| extra < layers)
            })?;
        let layers = layers - extra.unwrap_or(0);
        let attention = Attention::read(config, width, context)?;
        let scale = (attention.head_dim as f32).sqrt().recip();
        let epsilon = Key("rms_norm_eps", "attention.layer_norm_rms_epsilon");
        let epsilon = config.required_positive(epsilon)? as f32;
        let tied = config.flag(TIED)?.unwrap_or(false);
        Ok(Self {
            names: if config.is_gguf() { Names::GGUF } else { Names::TRANSFORMERS },
            vocabulary: config.count(Key::json("vocab_size"), MAX_WIDTH)?,
            width,
            context,
            layers: vec![Mixer::Attention { scale, sliding_window: None }; layers as usize],
            attention,
            feed_forward: FeedForward::read(config, width)?,
            experts: None,
            norms: Norms { epsilon, centered: false, weight_offset: 0.0, after_sublayers: false },
            tied: (!config.is_gguf()).then_some(tied),
            transposed: false,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
        })
    }

    /// The context that the model was trained for, as its RoPE stretches or bounds it.
    pub fn max_positions(&self) -> u32 {
        self.attention.rope.as_ref().map_or(self.context, |rope| rope.max_positions)
    }

    /// Sets the factor on the attention scores of each layer.
    pub fn scale_scores(&mut self, scale_of: impl Fn(usize) -> f64) {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if let Mixer::Attention { scale, .. } = layer {
                *scale = scale_of(index) as f32;
            }
        }
    }

    /// Gives the config's sliding window, if it has one, to the layers that `layer_types` names,
    /// or else to those that `slides` picks.
    pub fn slide(
        &mut self,
        config: &Config,
        slides: impl Fn(usize) -> bool,
    ) -> Result<(), ModelError> {
        let size = config.read(WINDOW, "a whole number", config::whole)?.filter(|&size| size > 0);
        let stated = self.layers_of_type(config, "sliding_attention")?;
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if let Mixer::Attention { sliding_window, .. } = layer {
                let slides = stated.as_ref().map_or_else(|| slides(index), |stated| stated[index]);
                *sliding_window = size.filter(|_| slides);
            }
        }
        Ok(())
    }

    /// For a family without sliding windows. One that covers the whole context changes nothing.
    pub fn refuse_window(&self, config: &Config) -> Result<(), ModelError> {
        match config.read(WINDOW, "a whole number", config::whole)? {
            Some(size) if size >= self.max_positions() => Ok(()),
            _ => config.refuse_if_on(WINDOW, CHANGES_RESULT),
        }
    }

    /// Which layers `layer_types` calls `special`. The others must have full attention.
    pub fn layers_of_type(
        &self,
        config: &Config,
        special: &str,
    ) -> Result<Option<Vec<bool>>, ModelError> {
        let items = format!("names, each \"full_attention\" or {special:?}");
        config.list(LAYER_TYPES, self.layers.len(), &items, |name| {
            (name == special || name == "full_attention").then_some(name == special)
        })
    }
}

impl Attention {
    fn read(config: &Config, width: u32, context: u32) -> Result<Self, ModelError> {
        let heads = config.required_count(HEADS, MAX_HEADS)?;
        let divisor = format!("one number that divides the {heads} query heads");
        let kv_heads = config.read(KV_HEADS, &divisor, |value| {
            one_head_count(value).filter(|&kv_heads| heads.is_multiple_of(kv_heads))
        })?;
        let head_dim = match config.count(HEAD_DIM, MAX_HEADS)? {
            Some(head_dim) => head_dim,
            None if (1..=MAX_HEADS).contains(&(width / heads)) => width / heads,
            None => return Err(config.bad(HEADS, &format!("a count of heads that fits {width}"))),
        };
        let value_dim = Key::gguf("attention.value_length");
        if config.count(value_dim, MAX_HEADS)?.is_some_and(|value_dim| value_dim != head_dim) {
            return Err(config.unsupported(value_dim, "keys and values must be of one size"));
        }
        let bias = config.flag(Key::json("attention_bias"))?.unwrap_or(false);
        Ok(Self {
            heads,
            kv_heads: kv_heads.unwrap_or(heads),
            head_dim,
            rope: Some(Rope::read(config, head_dim, context)?),
            window_rope: None,
            interleaved: false,
            fused: false,
            head_norms: false,
            whole_norms: false,
            sinks: false,
            gated: false,
            qkv_bias: bias,
            out_bias: bias,
        })
    }
}

/// GGUF may give a count for each layer, with 0 for those without attention.
fn one_head_count(value: &Value) -> Option<u32> {
    let Some(counts) = value.as_array() else { return config::whole(value) };
    let mut counts = counts.iter().filter(|&count| count != 0);
    let first = counts.next()?;
    config::whole(first).filter(|_| counts.all(|count| count == first))
}

impl FeedForward {
    fn read(config: &Config, hidden_width: u32) -> Result<Self, ModelError> {
        const ACTIVATION: Key = Key::json("hidden_act");
        let function = match config.text(ACTIVATION)? {
            None | Some("silu" | "swish") => Function::SILU,
            Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Function::GELU,
            Some(_) => {
                let advice = "the supported functions are silu, gelu_new and gelu_pytorch_tanh";
                return Err(config.unsupported(ACTIVATION, advice));
            }
        };
        Ok(Self {
            width: config.count(INTERMEDIATE_SIZE, MAX_WIDTH)?.unwrap_or(4 * hidden_width),
            gate: Gate::Separate,
            function,
            bias: config.flag(Key::json("mlp_bias"))?.unwrap_or(false),
        })
    }
}

fn refuse_unimplemented(config: &Config) -> Result<(), ModelError> {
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
    FEATURES.iter().try_for_each(|&key| config.refuse_if_on(key, CHANGES_RESULT))?;
    config.refuse_if_off(Key("is_causal", "attention.causal"), "only causal models generate text")
}
