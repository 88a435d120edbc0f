//! Gemma 4's MoE: a dense FFN beside the routed experts, each between norms of its own.
//!
//! `x += post_norm(norm_1(ffn(pre_norm(x))) + norm_2(experts(pre_norm_2(x))))`. The router reads
//! `x` through a third norm, and each expert has a learned scale on its routing weight.

use forebay_planner::graph::{Epilogue, ExpertStacks, Input, Norm, View, WeightId};
use forebay_shared::program::Segments;

use crate::block::{Block, Output, Residual, Sublayer, Term};
use crate::blocks::{Ffn, Moe, declare_experts};
use crate::context::Context;
use crate::error::ModelError;

pub(super) struct FfnAndExperts {
    /// Its pre-norm is the dense FFN's.
    residual: Residual,
    ffn: Ffn,
    moe: Moe,
    /// A prefetch declares it a layer early.
    router: Option<Router>,
}

#[derive(Clone, Copy)]
struct Router {
    norm: Norm,
    weight: WeightId,
    experts: ExpertStacks,
}

impl FfnAndExperts {
    pub fn new(residual: Residual, ffn: Ffn, moe: Moe) -> Self {
        Self { residual, ffn, moe, router: None }
    }

    fn declare_router(&mut self, cx: &mut Context) -> Result<Router, ModelError> {
        if let Some(router) = self.router {
            return Ok(router);
        }
        let scale = cx.full_name(cx.by_format("router.scale", "ffn_gate_inp.scale"));
        let norm = Norm::rms(cx.vector(&scale, &[cx.hidden_size])?, self.residual.norm.epsilon);
        let name = cx.weight_name(cx.by_format("router.proj", "ffn_gate_inp"));
        let weight = cx.matrix(&name, self.moe.experts, cx.hidden_size)?;
        let experts = declare_experts(cx, &self.moe)?;
        Ok(*self.router.insert(Router { norm, weight, experts }))
    }

    /// Runs the router, and asks for the experts that it picks.
    fn route(&self, cx: &mut Context, router: &Router, rows: View) -> Segments {
        let mut input = Input::normalized(rows, router.norm);
        let scale = (cx.hidden_size as f32).sqrt().recip();
        let logits = cx.graph.linear("router", &mut input, router.weight, scale);
        let routes = cx.graph.route(logits, self.moe.top_k, self.moe.routing, None);
        cx.graph.announce(routes, &router.experts);
        routes
    }

    fn norm(&self, cx: &mut Context, [json, gguf]: [&str; 2]) -> Result<Norm, ModelError> {
        cx.norm(self.residual.norm, cx.by_format(json, gguf), cx.hidden_size)
    }
}

impl Block for FfnAndExperts {
    fn mixes_positions(&self) -> bool {
        false
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        let stream = streams[self.residual.stream];
        let router = self.declare_router(cx)?;
        let routes = self.route(cx, &router, stream);
        for block in next_layer {
            cx.with_next_layer(|cx| block.prefetch(cx, streams))?;
        }

        // The dense FFN runs while the experts arrive.
        let mut input = Input::normalized(stream, self.residual.declare_pre_norm(cx)?);
        let sum = self.ffn.build(cx, &mut input)?.compute(&mut cx.graph, stream);
        let norm = self.norm(cx, ["post_feedforward_layernorm_1", "post_ffw_norm_1"])?;
        cx.graph.normalize(sum, norm);

        let scales = cx.full_name(cx.by_format("router.per_expert_scale", "ffn_down_exps.scale"));
        // A GGUF of NVFP4 experts folds these into their global scales, which have the same name.
        if !cx.tensors.is_taken(&scales) {
            let scales = cx.vector(&scales, &[self.moe.experts])?;
            cx.graph.scale_routes(routes, scales);
        }
        let norm = self.norm(cx, ["pre_feedforward_layernorm_2", "pre_ffw_norm_2"])?;
        let results = cx.graph.experts(routes, &Input::normalized(stream, norm), &router.experts);
        let mixed = Output::from(Term::Weighted { routes, results }).compute(&mut cx.graph, stream);
        let norm = self.norm(cx, ["post_feedforward_layernorm_2", "post_ffw_norm_2"])?;
        cx.graph.normalize(mixed, norm);

        cx.graph.combine(sum, Epilogue::ADD, mixed, 1.0);
        self.residual.add(cx, streams, Term::Values(sum).into())
    }

    fn prefetch(&mut self, cx: &mut Context, streams: &[View]) -> Result<(), ModelError> {
        let router = self.declare_router(cx)?;
        let rows = cx.graph.select_prefetch(streams[self.residual.stream]);
        self.route(cx, &router, rows);
        Ok(())
    }
}
