//! Training: the phases of a graph, the operations of a backward pass, and the SGD step.
//!
//! A step runs one phase. Phases run in the order in which they were built, and one may be skipped
//! if no later one needs what it computes. A value lives from its first use to its last, whichever
//! phases those are in, so a backward pass saves an activation simply by using it.

use forebay_shared::plan::ProgramId;
use forebay_shared::program::{
    BufferId, CacheSync, Epilogue, ExpertMatMulTransposed, ExpertWeightGradient, GateGradient,
    RouteGradient, Routing, Rows, Scatter, Segments, SgdStep, View, WeightId,
};

use super::{Builder, ExpertActivations};
use crate::graph::ir::Graph;

impl Builder {
    /// A value that the host writes between steps. It shares its memory with no other. Live ranges
    /// start in the order of declaration, so declare these first.
    pub fn host_value(&mut self, name: &str, width: u32) -> View {
        self.value(name, Rows::OUTPUT, width)
    }

    /// Starts a phase, before which the host has written `inputs`.
    pub fn begin_phase(&mut self, inputs: &[View]) {
        inputs.iter().for_each(|&values| self.push(CacheSync { values, to_host: 0 }));
    }

    /// Ends a phase, after which the host may read `outputs`. They must include each
    /// [`host_value`](Self::host_value) that it has written. Returns the program that runs it.
    pub fn end_phase(&mut self, outputs: &[View]) -> ProgramId {
        outputs.iter().for_each(|&values| self.push(CacheSync { values, to_host: 1 }));
        let start = self.phases.last().map_or(0, |phase| phase.end);
        self.phases.push(start..self.ops.len() as u32);
        ProgramId::phase(self.phases.len() - 1)
    }

    /// Ends a graph of phases. Each names its own outputs. The firmware still wants one result that
    /// is live to the end of every program, and the first [`host_value`](Self::host_value) is.
    pub fn finish_phases(self) -> Graph {
        let width = self.values.first().map_or(0, |value| value.width);
        self.finish(View { buffer: BufferId(0), column: 0, width })
    }

    /// A copy of each row of `input` in each of its choice slots, times the choice's routing weight
    /// if `weighted`.
    pub fn scatter(&mut self, name: &str, segments: Segments, input: View, weighted: bool) -> View {
        let out = self.choice_slots(name, segments, input.width);
        self.push(Scatter { routes: segments.routes, input, weighted: weighted.into(), out });
        out
    }

    /// `dX = dY W` of a grouped GEMM: stores it in the choice slots `out`, or adds it to them.
    pub fn expert_input_gradient_into(
        &mut self,
        out: View,
        epilogue: Epilogue,
        segments: Segments,
        output_gradient: View,
        stack: WeightId,
    ) {
        assert!(matches!(epilogue, Epilogue::STORE | Epilogue::ADD));
        let accumulate = (epilogue == Epilogue::ADD).into();
        self.push(ExpertMatMulTransposed {
            segments,
            input: output_gradient,
            stack,
            out,
            accumulate,
        });
    }

    /// `dW = dY^T X` of a grouped GEMM: overwrites the mutable F32 weight `out`.
    pub fn expert_weight_gradient_into(
        &mut self,
        out: WeightId,
        segments: Segments,
        output_gradient: View,
        input: View,
    ) {
        self.push(ExpertWeightGradient { segments, gradient: output_gradient, input, stack: out });
    }

    /// The backward pass of SwiGLU, in place. `saved.gate` and `saved.up` become their gradients.
    /// `gradient`, that of `silu(gate) * up`, becomes that value times its routing weight.
    pub fn gate_gradient(&mut self, segments: Segments, saved: ExpertActivations, gradient: View) {
        let ExpertActivations { gate, up, .. } = saved;
        self.push(GateGradient { routes: segments.routes, gate, up, gradient });
    }

    /// The gradient of a router's `logits`, given that of the weighted sum of `saved.out`.
    pub fn route_gradient(
        &mut self,
        segments: Segments,
        logits: View,
        routing: Routing,
        saved: ExpertActivations,
        gradient: View,
    ) -> View {
        let out = self.value("logit_gradient", self.rows(logits), logits.width);
        let routes = segments.routes;
        self.push(RouteGradient { logits, routing, routes, parts: saved.out, gradient, out });
        out
    }

    /// `weight -= learning_rate * gradient`, for mutable weights of one shape.
    pub fn sgd_step(&mut self, weight: WeightId, gradient: WeightId, learning_rate: View) {
        self.push(SgdStep { rate: learning_rate, stack: weight, gradient });
    }
}
