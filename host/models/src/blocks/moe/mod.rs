//! A sparse mixture of experts (MoE) in the place of an FFN: a top-k router, the routed experts and
//! an optional shared expert.
//!
//! Experts are paged in on demand. So the router runs first, and what needs no routed expert runs
//! while they arrive: the next layer's expert prefetch, and the shared expert.

mod settings;
mod weights;

use forebay_planner::graph::{Input, View};
use forebay_shared::program::{Routing, Scoring, Segments};

pub(crate) use self::settings::{EXPERT_COUNT, Moe, SharedExpert};
pub(crate) use self::weights::declare_experts;
use self::weights::{MoeWeights, SharedExpertWeights};
use super::ffn::{clamped_swiglu, glu};
use crate::block::{Block, Connection, Output, Residual, ResidualConnection, Term};
use crate::context::Context;
use crate::error::ModelError;

impl Moe {
    /// The block that has this MoE inside `residual`.
    pub fn into_block(self, residual: Residual) -> Box<dyn Block> {
        self.into_connected_block(ResidualConnection::from(residual))
    }

    /// The same inside any connection.
    pub fn into_connected_block(self, connection: impl Connection + 'static) -> Box<dyn Block> {
        Box::new(MoeBlock { moe: self, connection, weights: None })
    }

    /// Runs the router, and asks for the experts that it picks.
    pub fn route(&self, cx: &mut Context, input: &mut Input, weights: &MoeWeights) -> Segments {
        let logits = weights.router.apply(&mut cx.graph, input);
        let routes = match weights.hash_table {
            Some(table) => cx.graph.hash_route(logits, self.top_k, self.routing, table),
            None => cx.graph.route(logits, self.top_k, self.routing, weights.score_correction_bias),
        };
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
        let values = match self.gating.limit {
            f32::INFINITY => glu(&mut cx.graph, input, weights.gate_up, self.gating.function),
            limit => clamped_swiglu(&mut cx.graph, input, weights.gate_up, limit),
        };
        let results = weights.down.apply(&mut cx.graph, &mut Input::new(values));
        let Some(router) = weights.router else { return Ok(Term::Values(results)) };
        // The sigmoid gate is a top-1 route among one expert.
        let logit = router.apply(&mut cx.graph, input);
        let routes = cx.graph.route(logit, 1, Routing::new(Scoring::SIGMOID, false), None);
        Ok(Term::Weighted { routes, results })
    }
}

struct MoeBlock<C> {
    moe: Moe,
    connection: C,
    /// A prefetch declares them a layer early.
    weights: Option<MoeWeights>,
}

impl<C> MoeBlock<C> {
    fn declare(&mut self, cx: &mut Context) -> Result<MoeWeights, ModelError> {
        let weights = self.weights.map_or_else(|| MoeWeights::declare(cx, &self.moe), Ok)?;
        Ok(*self.weights.insert(weights))
    }
}

impl<C: Connection> Block for MoeBlock<C> {
    /// Hash routing looks up the step's tokens, so it needs all of its rows.
    fn mixes_positions(&self) -> bool {
        self.moe.hash_routing
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        let mut input = self.connection.read(cx, streams)?;
        let weights = self.declare(cx)?;
        let routes = self.moe.route(cx, &mut input, &weights);
        for block in next_layer {
            cx.with_next_layer(|cx| block.prefetch(cx, streams))?;
        }
        let output = self.moe.run_experts(cx, &mut input, &weights, routes)?;
        self.connection.write(cx, streams, output)
    }

    /// One layer changes the hidden state little, so the router mostly picks the same experts a
    /// layer early.
    fn prefetch(&mut self, cx: &mut Context, streams: &[View]) -> Result<(), ModelError> {
        if self.moe.hash_routing {
            return Ok(());
        }
        let rows: Vec<_> = streams.iter().map(|&stream| cx.graph.select_prefetch(stream)).collect();
        let mut input = self.connection.read(cx, &rows)?;
        let weights = self.declare(cx)?;
        self.moe.route(cx, &mut input, &weights);
        Ok(())
    }
}
