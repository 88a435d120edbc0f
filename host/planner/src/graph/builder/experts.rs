//! The operations of a mixture of experts (MoE): top-k routing, grouped GEMMs and their weighted
//! sum.

use forebay_shared::program::{
    Announce, Choice, Dispatch, Epilogue, ExpertBias, ExpertGate, ExpertMatMul, ExpertMatMulKn,
    Function, Gating, HashRoute, Mix, Norm, Route, Routing, Rows, ScaleRoutes, Segments, Select,
    View, WeightId, choice_slots_width,
};

use super::{Builder, Input};
use crate::graph::ir::{LookupKey, PageSetKind};

/// A stack of matrices with one for each expert, and the stack of their biases.
#[derive(Clone, Copy, Debug)]
pub struct ExpertProjection {
    /// The matrices.
    pub stack: WeightId,
    /// One row for each expert.
    pub bias: Option<WeightId>,
}

/// The experts of one layer. Each computes `down(gating(gate, up))`.
#[derive(Clone, Copy, Debug)]
pub struct ExpertStacks {
    /// The gate projection.
    pub gate: ExpertProjection,
    /// `None` if these rows are interleaved with those of `gate`, the gate's first.
    pub up: Option<ExpertProjection>,
    /// The down projection.
    pub down: ExpertProjection,
    /// The activation between the projections, such as SwiGLU.
    pub gating: Gating,
}

/// What a layer of experts computes for each choice, each in a choice slot. A backward pass reads
/// all three.
#[derive(Clone, Copy, Debug)]
pub struct ExpertActivations {
    /// The output of the gate projection.
    pub gate: View,
    /// The output of the up projection.
    pub up: View,
    /// The output of the down projection.
    pub out: View,
}

impl Builder {
    /// Picks `choices` experts for each row of `logits`.
    pub fn route(
        &mut self,
        logits: View,
        choices: u32,
        routing: Routing,
        choice_bias: Option<WeightId>,
    ) -> Segments {
        let out = self.value("routes", self.rows(logits), choices * Choice::WORDS);
        self.push(Route {
            logits,
            choice_bias: choice_bias.unwrap_or(WeightId::NONE),
            routing,
            out,
        });
        Segments { routes: out, first: 0, experts: logits.width }
    }

    /// Hash routing: each token's row of `table` lists its `choices` experts, and `logits` weigh them.
    pub fn hash_route(
        &mut self,
        logits: View,
        choices: u32,
        routing: Routing,
        table: WeightId,
    ) -> Segments {
        let row_bytes = self.weights[table.index()].row_bytes() as u32;
        let kind = PageSetKind::Lookup { table, key: LookupKey::Token, first_row: 0 };
        let experts = self.page_set("hashed_experts", row_bytes, kind);
        let out = self.value("routes", self.rows(logits), choices * Choice::WORDS);
        let route = Route { logits, choice_bias: WeightId::NONE, routing, out };
        self.push(HashRoute { route, experts });
        Segments { routes: out, first: 0, experts: logits.width }
    }

    /// Multiplies each routing weight by its expert's value in the row `scales`.
    pub fn scale_routes(&mut self, segments: Segments, scales: WeightId) {
        self.push(ScaleRoutes { routes: segments.routes, scales });
    }

    /// Has the chosen experts paged in. What comes between this and [`experts`](Self::experts) runs
    /// while they arrive. For routes that follow from [`select_prefetch`](Self::select_prefetch) it
    /// is only a prefetch hint.
    pub fn announce(&mut self, segments: Segments, stacks: &ExpertStacks) {
        self.push(Announce { segments, stack: stacks.gate.stack });
    }

    /// The rows that want a result, in steps that prefetch experts. What follows from them is
    /// skipped in all others.
    pub fn select_prefetch(&mut self, input: View) -> View {
        let out = self.value("prefetch_rows", Rows::PREFETCH, input.width);
        self.push(Select { input, out });
        out
    }

    /// The output of each choice, in a choice slot of its own.
    pub fn experts(&mut self, segments: Segments, input: &Input, stacks: &ExpertStacks) -> View {
        self.expert_activations(segments, input, stacks).out
    }

    /// As [`experts`](Self::experts), and also gives what a backward pass needs.
    pub fn expert_activations(
        &mut self,
        segments: Segments,
        input: &Input,
        stacks: &ExpertStacks,
    ) -> ExpertActivations {
        let format = |this: &Self, of: ExpertProjection| {
            this.weights[of.stack.index()].ty.activation_format()
        };
        let packed = self.dispatch(segments, input, stacks.gate.stack);
        let gate = self.project("expert_gate", segments, packed, stacks.gate);
        let up = stacks.up.map_or(gate, |up| {
            let is_shared = format(self, up) == format(self, stacks.gate);
            let packed = if is_shared { packed } else { self.dispatch(segments, input, up.stack) };
            self.project("expert_up", segments, packed, up)
        });
        let (out, format_code) = self.packed_choice_slots(segments, stacks.down.stack);
        self.push(ExpertGate { segments, gate, up, gating: stacks.gating, format_code, out });
        let out = self.project("expert_down", segments, out, stacks.down);
        ExpertActivations { gate, up, out }
    }

    /// As [`experts`](Self::experts), for floating-point matrices stored `[K, N]`. The columns of
    /// `gate_up` are those of the gate, and then those of the up projection.
    pub fn transposed_experts(
        &mut self,
        segments: Segments,
        input: &Input,
        [gate_up, down]: [WeightId; 2],
        function: Function,
    ) -> View {
        let mut values = input.values;
        if input.norm != Norm::NONE {
            values = self.copy("normalized", values);
            self.normalize(values, input.norm);
        }
        let input = self.scatter("expert_input", segments, values, false);
        let size = self.weights[down.index()].rows;
        let gate = self.choice_slots("expert_gate", segments, size);
        let up = self.choice_slots("expert_up", segments, size);
        self.push(ExpertMatMulKn { segments, input, stack: gate_up, out: gate, up, function });
        let out = self.choice_slots("expert_down", segments, self.weights[down.index()].columns);
        self.push(ExpertMatMulKn { segments, input: gate, stack: down, out, up: out, function });
        out
    }

    /// A grouped GEMM: each choice's row of `input` times its expert's matrix, into the choice
    /// slots `out`.
    pub fn expert_linear_into(
        &mut self,
        out: View,
        segments: Segments,
        input: &Input,
        stack: WeightId,
    ) {
        let packed = self.dispatch(segments, input, stack);
        self.push(ExpertMatMul { segments, packed, stack, out });
        self.scale_experts(segments, out, stack);
    }

    /// Applies `epilogue` to `out` and `scale` times each row's weighted sum of its `parts`.
    pub fn mix_into(
        &mut self,
        out: View,
        epilogue: Epilogue,
        segments: Segments,
        parts: View,
        scale: f32,
    ) {
        self.push(Mix { routes: segments.routes, parts, out, merge: epilogue, scale });
    }

    /// Packs each row of `input` into its choice slots, in the activation format of `stack`.
    fn dispatch(&mut self, segments: Segments, input: &Input, stack: WeightId) -> View {
        let (out, format_code) = self.packed_choice_slots(segments, stack);
        self.push(Dispatch { segments, input: input.values, norm: input.norm, format_code, out });
        out
    }

    fn project(
        &mut self,
        name: &str,
        segments: Segments,
        packed: View,
        by: ExpertProjection,
    ) -> View {
        let out = self.choice_slots(name, segments, self.weights[by.stack.index()].rows);
        self.push(ExpertMatMul { segments, packed, stack: by.stack, out });
        self.scale_experts(segments, out, by.stack);
        if let Some(stack) = by.bias {
            self.push(ExpertBias { segments, values: out, stack });
        }
        out
    }

    /// Choice slots for the input of `stack`, and the code of their format.
    fn packed_choice_slots(&mut self, segments: Segments, stack: WeightId) -> (View, u32) {
        let weight = &self.weights[stack.index()];
        let format = weight.ty.activation_format();
        let words = format.packed_row_bytes(weight.columns as usize) / 4;
        (self.choice_slots("expert_packed", segments, words as u32), format as u32)
    }

    /// A value with a choice slot of `width` for each choice of each row.
    pub fn choice_slots(&mut self, name: &str, segments: Segments, width: u32) -> View {
        self.value(name, self.rows(segments.routes), choice_slots_width(segments.choices(), width))
    }
}
