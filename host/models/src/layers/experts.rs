//! The feed-forward step of a mixture of experts, in any of the layouts that checkpoints use.

use forebay_planner::graph::{
    Epilogue, ExpertProjection, ExpertStacks, Input, Norm, View, Weight, WeightId,
};
use forebay_shared::program::{Routing, Scoring, Segments};

use super::Assembly;
use super::projection::Projection;
use crate::ModelError;
use crate::experts::{Experts, SharedExpert};
use crate::tensors::Tensors;

// Each list holds what publishers call one thing. The first that a checkpoint has applies.
const ROUTERS: [&str; 6] = [
    "mlp.gate",
    "mlp.router",
    "block_sparse_moe.gate",
    "block_sparse_moe.router",
    "block_sparse_moe.router.layer",
    "ffn_gate_inp",
];
const CHOICE_BIASES: [&str; 2] = ["mlp.gate.e_score_correction_bias", "exp_probs_b.bias"];
const SHARED_GATES: [&str; 2] = ["mlp.shared_expert_gate", "ffn_gate_inp_shexp"];
/// The names of gate, up and down, with `{}` for the word.
const SHARED_EXPERTS: [&str; 3] =
    ["mlp.shared_expert.{}_proj", "mlp.shared_experts.{}_proj", "ffn_{}_shexp"];
const LAYOUTS: [Layout; 7] = [
    Layout::OneByOne("mlp.experts", ["gate_proj", "up_proj", "down_proj"]),
    Layout::OneByOne("block_sparse_moe.experts", ["w1", "w3", "w2"]),
    Layout::Fused(["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
    Layout::Fused(["block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"]),
    Layout::Fused([
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.output_linear.weight",
    ]),
    Layout::Fused(["ffn_gate_up_exps.weight", "ffn_down_exps.weight"]),
    Layout::Stacked(["ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"]),
];

/// How a checkpoint stores a layer's experts.
#[derive(Clone, Copy)]
enum Layout {
    /// A tensor for each matrix: what precedes an expert's number, then gate, up and down.
    OneByOne(&'static str, [&'static str; 3]),
    /// Gate, up and down, each of three dimensions.
    Stacked([&'static str; 3]),
    /// The same, with gate and up in one.
    Fused([&'static str; 2]),
}

impl Layout {
    fn first_tensor(self) -> String {
        match self {
            Self::OneByOne(experts, [gate, ..]) => format!("{experts}.0.{gate}.weight"),
            Self::Stacked([gate, ..]) | Self::Fused([gate, _]) => gate.to_owned(),
        }
    }
}

/// The weights of one layer's router and experts.
pub(super) struct Mixture {
    norm: Norm,
    router: Projection,
    choice_bias: Option<WeightId>,
    stacks: ExpertStacks,
}

impl Assembly<'_> {
    /// Adds the experts' result to `hidden`. `next` precedes the names of the next layer, if that
    /// has experts too.
    pub(super) fn add_experts(
        &mut self,
        hidden: View,
        experts: &Experts,
        next: Option<String>,
    ) -> Result<(), ModelError> {
        let mixture = self.next_mixture.take().map_or_else(|| self.mixture(experts), Ok)?;
        let mut input = Input::normalized(hidden, mixture.norm);
        let segments = self.choose(&mut input, &mixture, experts);

        // What follows needs no expert, so it runs while they arrive.
        if let Some(next) = next {
            let own = std::mem::replace(&mut self.prefix, next);
            let next = self.mixture(experts)?;
            // One layer changes the hidden state little, so the next router mostly agrees already.
            let present = self.graph.select_prefetch(hidden);
            self.choose(&mut Input::normalized(present, next.norm), &next, experts);
            (self.prefix, self.next_mixture) = (own, Some(next));
        }
        let shared =
            experts.shared.map(|shared| self.shared_expert(&mut input, shared)).transpose()?;

        let (parts, scale) =
            (self.graph.experts(segments, &input, &mixture.stacks), self.decoder.residual_scale);
        self.graph.mix_into(hidden, Epilogue::ADD, segments, parts, scale);
        match shared {
            Some((result, Some(gate))) => {
                self.graph.mix_into(hidden, Epilogue::ADD, gate, result, scale)
            }
            Some((result, None)) => self.graph.combine(hidden, Epilogue::ADD, result, scale),
            None => {}
        }
        Ok(())
    }

    fn choose(&mut self, input: &mut Input, mixture: &Mixture, experts: &Experts) -> Segments {
        let logits = mixture.router.apply(&mut self.graph, input);
        let segments =
            self.graph.route(logits, experts.choices, experts.routing, mixture.choice_bias);
        self.graph.announce(segments, &mixture.stacks);
        segments
    }

    /// Its result, and the route that weighs it: a choice of one among one.
    fn shared_expert(
        &mut self,
        input: &mut Input,
        SharedExpert { width: inner, gated }: SharedExpert,
    ) -> Result<(View, Option<Segments>), ModelError> {
        let width = self.decoder.width;
        let pattern =
            self.first_present(SHARED_EXPERTS, |name| name.replace("{}", "up") + ".weight");
        let name = |word| pattern.replace("{}", word);
        let gate = self.projection(&name("gate"), width, ("shared_gate", inner), false)?;
        let up = self.projection(&name("up"), width, ("shared_up", inner), false)?;
        let down = self.projection(&name("down"), inner, ("shared_down", width), false)?;
        let values = self.gated([gate, up], input, self.decoder.feed_forward.function);
        let result = down.apply(&mut self.graph, &mut Input::new(values));
        if !gated {
            return Ok((result, None));
        }
        let name = self.first_present(SHARED_GATES, |name| format!("{name}.weight"));
        let logit =
            self.projection(name, width, ("shared_logit", 1), false)?.apply(&mut self.graph, input);
        Ok((result, Some(self.graph.route(logit, 1, Routing::new(Scoring::SIGMOID, false), None))))
    }

    fn mixture(&mut self, experts: &Experts) -> Result<Mixture, ModelError> {
        let width = self.decoder.width;
        let norm = self.norm(self.decoder.names.feed_forward_norm, width)?;
        let name = self.first_present(ROUTERS, |name| format!("{name}.weight"));
        let router =
            self.projection(name, width, ("router", experts.count), experts.router_bias)?;
        let name = format!("{}{}", self.prefix, self.first_present(CHOICE_BIASES, str::to_owned));
        let choice_bias =
            experts.choice_bias.then(|| self.vector(&name, &[experts.count])).transpose()?;
        Ok(Mixture { norm, router, choice_bias, stacks: self.stacks(experts)? })
    }

    fn stacks(&mut self, experts: &Experts) -> Result<ExpertStacks, ModelError> {
        let (width, inner) = (self.decoder.width, experts.width);
        let (gate, up, down) = match self.first_present(LAYOUTS, Layout::first_tensor) {
            Layout::OneByOne(start, [gate, up, down]) => (
                self.one_by_one(experts, [start, gate], inner, width)?,
                Some(self.one_by_one(experts, [start, up], inner, width)?),
                self.one_by_one(experts, [start, down], width, inner)?,
            ),
            Layout::Stacked([gate, up, down]) => (
                self.stacked(experts, gate, inner, width)?,
                Some(self.stacked(experts, up, inner, width)?),
                self.stacked(experts, down, width, inner)?,
            ),
            Layout::Fused([both, down]) => {
                if experts.interleaved {
                    // Unless they are quantized, such experts are stored `[K, N]`.
                    self.tensors.require_mxfp4(&format!("{}{both}", self.prefix))?;
                }
                let both = self.stacked(experts, both, 2 * inner, width)?;
                let down = self.stacked(experts, down, width, inner)?;
                if experts.interleaved {
                    (both, None, down)
                } else {
                    let half = |label, half| both.half(&self.tensors, label, half);
                    (half("gate", 0)?, Some(half("up", 1)?), down)
                }
            }
        };
        let mut declare = |Stack { weight, bias }| ExpertProjection {
            stack: self.graph.weight(weight),
            bias: bias.map(|bias| self.graph.weight(bias)),
        };
        Ok(ExpertStacks {
            gate: declare(gate),
            up: up.map(&mut declare),
            down: declare(down),
            gating: experts.gating,
        })
    }

    fn one_by_one(
        &mut self,
        experts: &Experts,
        [start, end]: [&str; 2],
        rows: u32,
        columns: u32,
    ) -> Result<Stack, ModelError> {
        let name = |expert: &str, ending| format!("{}{start}.{expert}.{end}.{ending}", self.prefix);
        let mut gather = |ending, rows, columns| {
            let names = (0..experts.count).map(|expert| name(&expert.to_string(), ending));
            self.tensors.gathered(name("*", ending), names, rows, columns)
        };
        let weight = gather("weight", rows, columns)?;
        Ok(Stack { weight, bias: experts.bias.then(|| gather("bias", 1, rows)).transpose()? })
    }

    fn stacked(
        &mut self,
        experts: &Experts,
        name: &str,
        rows: u32,
        columns: u32,
    ) -> Result<Stack, ModelError> {
        let name = format!("{}{name}", self.prefix);
        let bias = name
            .strip_suffix(".weight")
            .map_or(format!("{name}_bias"), |stem| format!("{stem}.bias"));
        let bias =
            experts.bias.then(|| self.tensors.stack(&bias, experts.count, 1, rows)).transpose()?;
        Ok(Stack { weight: self.tensors.stack(&name, experts.count, rows, columns)?, bias })
    }

    /// The first of `choices` whose tensor this layer has. Without one, the usual choice of the
    /// format, for the error that follows.
    fn first_present<T: Copy, const N: usize>(
        &self,
        choices: [T; N],
        tensor: impl Fn(T) -> String,
    ) -> T {
        let has = |&choice: &T| self.tensors.has(&format!("{}{}", self.prefix, tensor(choice)));
        choices
            .into_iter()
            .find(has)
            .unwrap_or(choices[if self.tensors.is_gguf() { N - 1 } else { 0 }])
    }
}

/// One product of every expert, before it is declared.
struct Stack {
    weight: Weight,
    bias: Option<Weight>,
}

impl Stack {
    /// The first or the second half of each expert's outputs.
    fn half(&self, tensors: &Tensors, label: &str, half: u32) -> Result<Self, ModelError> {
        let rows = self.weight.rows / 2;
        let bias =
            self.bias.as_ref().map(|bias| Tensors::vector_part(bias, label, half * rows, rows));
        Ok(Self { weight: tensors.parts(&self.weight, label, [half * rows], rows)?, bias })
    }
}
