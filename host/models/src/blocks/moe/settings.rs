//! The settings of one mixture-of-experts layer.

use forebay_shared::program::{Gating, MAX_CHOICES, MAX_EXPERTS, Routing, Scoring};

use crate::blocks::ffn::Ffn;
use crate::config::{Config, Key, MAX_SIZE};
use crate::error::ModelError;

pub(crate) const EXPERT_COUNT: Key = Key("num_local_experts", "expert_count");
const TOP_K: Key = Key("num_experts_per_tok", "expert_used_count");
const INTERMEDIATE_SIZE: Key = Key("moe_intermediate_size", "expert_feed_forward_length");
const RENORMALIZE: Key = Key("norm_topk_prob", "expert_weights_norm");

#[derive(Clone, Copy)]
pub(crate) struct Moe {
    pub experts: u32,
    /// The experts that each token is routed to.
    pub top_k: u32,
    /// Of each expert.
    pub intermediate_size: u32,
    pub routing: Routing,
    /// The experts' gated activation.
    pub gating: Gating,
    /// Whether the router's logits have a bias.
    pub router_bias: bool,
    /// Whether a bias takes part in the top-k choice, but not in the routing weights.
    pub score_correction_bias: bool,
    /// Whether a table gives each token's experts, in the place of the top-k choice.
    pub hash_routing: bool,
    /// Whether the experts' projections have biases.
    pub expert_bias: bool,
    /// Whether the rows of a fused gate and up tensor take turns, and are not two halves.
    pub interleaved_gate_up: bool,
    pub shared: Option<SharedExpert>,
}

/// An expert that every token uses.
#[derive(Clone, Copy)]
pub(crate) struct SharedExpert {
    pub intermediate_size: u32,
    /// Whether the sigmoid of a projection of the token weighs it.
    pub gated: bool,
}

impl Moe {
    /// Mixtral's MoE: a softmax router whose top-k weights are renormalised to a sum of 1. Experts
    /// have the activation of `dense`, and its size unless the config gives them another.
    pub fn read(config: &Config, dense: Ffn) -> Result<Self, ModelError> {
        let experts = config.required_count(EXPERT_COUNT, MAX_EXPERTS as u32)?;
        let top_k = config.required_count(TOP_K, experts.min(MAX_CHOICES as u32))?;
        let intermediate_size = config.count(INTERMEDIATE_SIZE, MAX_SIZE)?;
        Ok(Self {
            experts,
            top_k,
            intermediate_size: intermediate_size.unwrap_or(dense.intermediate_size),
            routing: Routing::new(Scoring::SOFTMAX, true),
            gating: Gating::plain(dense.activation),
            router_bias: false,
            score_correction_bias: false,
            hash_routing: false,
            expert_bias: false,
            interleaved_gate_up: false,
            shared: None,
        })
    }

    /// Lets `norm_topk_prob` say whether the top-k weights are renormalised.
    pub fn read_renormalize(&mut self, config: &Config, default: bool) -> Result<(), ModelError> {
        self.routing.renormalize = config.flag(RENORMALIZE)?.unwrap_or(default).into();
        Ok(())
    }
}
