//! The settings of a mixture of experts, which takes the place of a layer's feed-forward step.

use forebay_shared::program::{Gating, MAX_CHOICES, MAX_EXPERTS, Routing, Scoring};

use super::ModelError;
use super::config::{self, Config, Key};
use super::decoder::{Decoder, MAX_WIDTH};

pub(super) const COUNT: Key = Key("num_local_experts", "expert_count");
const CHOICES: Key = Key("num_experts_per_tok", "expert_used_count");
const WIDTH: Key = Key("moe_intermediate_size", "expert_feed_forward_length");
const RENORMALIZE: Key = Key("norm_topk_prob", "expert_weights_norm");

pub(super) struct Experts {
    /// For each layer, whether it has experts. The others have a dense step.
    pub layers: Vec<bool>,
    pub count: u32,
    /// For each token.
    pub choices: u32,
    /// Between an expert's two products.
    pub width: u32,
    pub routing: Routing,
    pub gating: Gating,
    /// Whether the router's logits have a bias.
    pub router_bias: bool,
    /// Whether a bias takes part in the choice, but not in the weights.
    pub choice_bias: bool,
    /// Whether the experts' products have biases.
    pub bias: bool,
    /// Whether the rows of a fused gate and up tensor take turns, and are not two halves.
    pub interleaved: bool,
    pub shared: Option<SharedExpert>,
}

/// An expert that every token uses.
#[derive(Clone, Copy)]
pub(super) struct SharedExpert {
    pub width: u32,
    /// Whether a sigmoid of the token weighs it.
    pub gated: bool,
}

impl Experts {
    /// Experts in every layer, chosen by a softmax whose chosen part is scaled to a sum of 1.
    pub fn read(config: &Config, decoder: &Decoder) -> Result<Self, ModelError> {
        let count = config.required_count(COUNT, MAX_EXPERTS as u32)?;
        Ok(Self {
            layers: vec![true; decoder.layers.len()],
            count,
            choices: config.required_count(CHOICES, count.min(MAX_CHOICES as u32))?,
            width: config.count(WIDTH, MAX_WIDTH)?.unwrap_or(decoder.feed_forward.width),
            routing: Routing::new(Scoring::SOFTMAX, true),
            gating: Gating::plain(decoder.feed_forward.function),
            router_bias: false,
            choice_bias: false,
            bias: false,
            interleaved: false,
            shared: None,
        })
    }

    /// Lets `norm_topk_prob` say whether the chosen scores are scaled to a sum of 1.
    pub fn read_renormalize(&mut self, config: &Config, absent: bool) -> Result<(), ModelError> {
        self.routing.renormalize = config.flag(RENORMALIZE)?.unwrap_or(absent).into();
        Ok(())
    }

    /// Qwen's two ways to leave a layer dense.
    pub fn read_dense_layers(&mut self, config: &Config) -> Result<(), ModelError> {
        let period = config.count(Key::json("decoder_sparse_step"), u32::MAX)?.unwrap_or(1);
        let dense = config.read(Key::json("mlp_only_layers"), "a list of layers", |list| {
            list.as_array()?.iter().map(config::whole).collect::<Option<Vec<_>>>()
        })?;
        let dense = dense.unwrap_or_default();
        for (index, is_sparse) in (0u32..).zip(&mut self.layers) {
            *is_sparse = (index + 1).is_multiple_of(period) && !dense.contains(&index);
        }
        Ok(())
    }
}
