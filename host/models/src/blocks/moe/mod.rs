//! A sparse mixture of experts (MoE) in the place of an FFN: a top-k router, the routed experts and
//! an optional shared expert.
//!
//! Experts are paged in on demand. So the router runs first, and what needs no routed expert runs
//! while they arrive: the next layer's expert prefetch, and the shared expert.

mod settings;
mod weights;

use forebay_planner::graph::{Input, Norm, View};
use forebay_shared::program::{Routing, Scoring, Segments};

pub(crate) use self::settings::{EXPERT_COUNT, Moe, SharedExpert};
pub(crate) use self::weights::declare_experts;
use self::weights::{MoeWeights, SharedExpertWeights};
use super::ffn::glu;
use crate::block::{Block, Output, Residual, Term};
use crate::context::Context;
use crate::error::ModelError;

impl Moe {
    /// The block that has this MoE inside `residual`.
    pub fn into_block(self, residual: Residual) -> Box<dyn Block> {
        Box::new(MoeBlock { moe: self, residual, declared: None })
    }

    /// Runs the router, and asks for the experts that it picks.
    pub fn route(&self, cx: &mut Context, input: &mut Input, weights: &MoeWeights) -> Segments {
        let logits = weights.router.apply(&mut cx.graph, input);
        let routes =
            cx.graph.route(logits, self.top_k, self.routing, weights.score_correction_bias);
        cx.graph.announce(routes, &weights.experts);
        routes
    }

    /// Runs the shared expert, and then the experts of `routes`.
    pub fn run_experts(
        &self,
        cx: &mut Context,
        input: &mut Input,
        weights: &MoeWeights,
        routes: Segments,
    ) -> Result<Output, ModelError> {
        let shared = self.shared.map(|shared| self.run_shared(cx, input, shared)).transpose()?;
        let stacks = &weights.experts;
        let results = if weights.is_transposed {
            let matrices = [stacks.gate.stack, stacks.down.stack];
            cx.graph.transposed_experts(routes, input, matrices, stacks.gating.function)
        } else {
            cx.graph.experts(routes, input, stacks)
        };
        let mut output = Output::from(Term::Weighted { routes, results });
        if let Some(shared) = shared {
            output.push(shared);
        }
        Ok(output)
    }

    fn run_shared(
        &self,
        cx: &mut Context,
        input: &mut Input,
        shared: SharedExpert,
    ) -> Result<Term, ModelError> {
        let weights = SharedExpertWeights::declare(cx, shared)?;
        let values = glu(&mut cx.graph, input, weights.gate_up, self.gating.function);
        let results = weights.down.apply(&mut cx.graph, &mut Input::new(values));
        let Some(router) = weights.router else { return Ok(Term::Values(results)) };
        // The sigmoid gate is a top-1 route among one expert.
        let logit = router.apply(&mut cx.graph, input);
        let routes = cx.graph.route(logit, 1, Routing::new(Scoring::SIGMOID, false), None);
        Ok(Term::Weighted { routes, results })
    }
}

struct MoeBlock {
    moe: Moe,
    residual: Residual,
    /// The pre-norm and the weights, which a prefetch declares a layer early.
    declared: Option<(Norm, MoeWeights)>,
}

impl MoeBlock {
    fn declare(&mut self, cx: &mut Context) -> Result<(Norm, MoeWeights), ModelError> {
        if let Some(declared) = self.declared {
            return Ok(declared);
        }
        let norm = self.residual.declare_pre_norm(cx)?;
        Ok(*self.declared.insert((norm, MoeWeights::declare(cx, &self.moe)?)))
    }
}

impl Block for MoeBlock {
    fn mixes_positions(&self) -> bool {
        false
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        let (norm, weights) = self.declare(cx)?;
        let mut input = Input::normalized(streams[self.residual.stream], norm);
        let routes = self.moe.route(cx, &mut input, &weights);
        for block in next_layer {
            cx.with_next_layer(|cx| block.prefetch(cx, streams))?;
        }
        let output = self.moe.run_experts(cx, &mut input, &weights, routes)?;
        self.residual.add(cx, streams, output)
    }

    /// One layer changes the hidden state little, so the router mostly picks the same experts a
    /// layer early.
    fn prefetch(&mut self, cx: &mut Context, streams: &[View]) -> Result<(), ModelError> {
        let (norm, weights) = self.declare(cx)?;
        let rows = cx.graph.select_prefetch(streams[self.residual.stream]);
        self.moe.route(cx, &mut Input::normalized(rows, norm), &weights);
        Ok(())
    }
}
