//! Finds the tensors of an MoE router and its experts, in any of the layouts that checkpoints use.

use forebay_planner::graph::{ExpertProjection, ExpertStacks, Weight, WeightId};
use forebay_shared::program::Gating;

use super::settings::{Moe, SharedExpert};
use crate::config::MAX_SIZE;
use crate::context::Context;
use crate::error::ModelError;
use crate::projection::{Linear, Projection};
use crate::tensors::Tensors;

// Each list holds what publishers call one thing. The first that a checkpoint has applies.
const ROUTERS: [&str; 7] = [
    "mlp.gate",
    "ffn.gate",
    "mlp.router",
    "block_sparse_moe.gate",
    "block_sparse_moe.router",
    "block_sparse_moe.router.layer",
    "ffn_gate_inp",
];
const SCORE_CORRECTION_BIASES: [&str; 5] = [
    "mlp.gate.e_score_correction_bias",
    "ffn.gate.bias",
    "mlp.e_score_correction_bias",
    "block_sparse_moe.e_score_correction_bias",
    "exp_probs_b.bias",
];
/// What takes the place of that bias for an image's tokens, in DeepSeek-V4 with a vision encoder.
const IMAGE_BIASES: [&str; 2] = ["ffn.gate.bias_vl", "exp_probs_b_vl.bias"];
const SHARED_GATES: [&str; 2] = ["mlp.shared_expert_gate", "ffn_gate_inp_shexp"];
const HASH_TABLES: [&str; 2] = ["ffn.gate.tid2eid", "ffn_gate_tid2eid.weight"];
/// A name with `{}` for a word, and the words of gate, up and down.
const SHARED_EXPERTS: [(&str, [&str; 3]); 4] = [
    ("mlp.shared_expert.{}_proj", ["gate", "up", "down"]),
    ("mlp.shared_experts.{}_proj", ["gate", "up", "down"]),
    ("ffn.shared_experts.{}", ["w1", "w3", "w2"]),
    ("ffn_{}_shexp", ["gate", "up", "down"]),
];
const LAYOUTS: [Layout; 10] = [
    Layout::PerExpert("mlp.experts", ["gate_proj", "up_proj", "down_proj"]),
    Layout::PerExpert("ffn.experts", ["w1", "w3", "w2"]),
    Layout::PerExpert("block_sparse_moe.experts", ["w1", "w3", "w2"]),
    Layout::PerExpert("experts", ["gate_proj", "up_proj", "down_proj"]),
    Layout::Fused(["experts.gate_up_proj", "experts.down_proj"]),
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
    PerExpert(&'static str, [&'static str; 3]),
    /// Gate, up and down, each of three dimensions.
    Stacked([&'static str; 3]),
    /// The same, with gate and up in one.
    Fused([&'static str; 2]),
}

impl Layout {
    fn first_tensor(self) -> String {
        match self {
            Self::PerExpert(experts, [gate, ..]) => format!("{experts}.0.{gate}.weight"),
            Self::Stacked([gate, ..]) | Self::Fused([gate, _]) => gate.to_owned(),
        }
    }
}

/// One layer's router and routed experts.
#[derive(Clone, Copy)]
pub(crate) struct MoeWeights {
    pub router: Projection,
    pub score_correction_bias: Option<WeightId>,
    /// Each token's experts, for hash routing.
    pub hash_table: Option<WeightId>,
    pub experts: ExpertStacks,
    /// Whether the matrices are stored `[K, N]`, with gate and up side by side in `experts.gate`.
    pub is_transposed: bool,
}

impl MoeWeights {
    pub fn declare(cx: &mut Context, moe: &Moe) -> Result<Self, ModelError> {
        let name = first_present(cx, ROUTERS, |name| format!("{name}.weight"));
        let router = Linear::new("router", cx.hidden_size, moe.experts);
        let router = router.with_bias(moe.router_bias).declare(cx, name)?;
        let name = cx.full_name(first_present(cx, SCORE_CORRECTION_BIASES, str::to_owned));
        let score_correction_bias =
            moe.score_correction_bias.then(|| cx.vector(&name, &[moe.experts])).transpose()?;
        if moe.hash_routing {
            // Some checkpoints have a bias here too, which no choice uses.
            cx.tensors.skip(&name);
        }
        for name in IMAGE_BIASES.map(|name| cx.full_name(name)) {
            cx.tensors.skip(&name);
        }
        let hash_table = moe.hash_routing.then(|| declare_hash_table(cx, moe)).transpose()?;
        let transposed = declare_transposed_experts(cx, moe)?;
        let is_transposed = transposed.is_some();
        let experts = transposed.map_or_else(|| declare_experts(cx, moe), Ok)?;
        Ok(Self { router, score_correction_bias, hash_table, experts, is_transposed })
    }
}

fn declare_hash_table(cx: &mut Context, moe: &Moe) -> Result<WeightId, ModelError> {
    let embedding = cx.outside_layers(|cx| cx.weight_name(cx.names.embedding));
    let vocabulary = cx.tensors.rows(&embedding, MAX_SIZE)?;
    let name = cx.full_name(first_present(cx, HASH_TABLES, str::to_owned));
    Ok(cx.graph.weight(cx.tensors.integer_table(&name, vocabulary, moe.top_k)?))
}

pub(super) struct SharedExpertWeights {
    pub gate_up: [Projection; 2],
    pub down: Projection,
    /// Gives the logit of a gated shared expert.
    pub router: Option<Projection>,
}

impl SharedExpertWeights {
    pub fn declare(cx: &mut Context, shared: SharedExpert) -> Result<Self, ModelError> {
        let hidden_size = cx.hidden_size;
        let size = shared.intermediate_size;
        let up_weight = |(name, [_, up, _]): (&str, [&str; 3])| name.replace("{}", up) + ".weight";
        let (pattern, words) = first_present(cx, SHARED_EXPERTS, up_weight);
        let [gate, up, down] = words.map(|word| pattern.replace("{}", word));
        let gate = Linear::new("shared_gate", hidden_size, size).declare(cx, &gate)?;
        let up = Linear::new("shared_up", hidden_size, size).declare(cx, &up)?;
        let down = Linear::new("shared_down", size, hidden_size).declare(cx, &down)?;
        let router = shared.gated.then(|| {
            let name = first_present(cx, SHARED_GATES, |name| format!("{name}.weight"));
            Linear::new("shared_logit", hidden_size, 1).declare(cx, name)
        });
        Ok(Self { gate_up: [gate, up], down, router: router.transpose()? })
    }
}

/// Qwen3-VL-MoE is published `[K, N]`, and saved `[N, K]` by transformers under the same names. One
/// of the two tensors may be square, but never both, so their shapes tell.
fn declare_transposed_experts(
    cx: &mut Context,
    moe: &Moe,
) -> Result<Option<ExpertStacks>, ModelError> {
    let size = moe.intermediate_size;
    let stacks = [
        (cx.full_name("mlp.experts.gate_up_proj"), [moe.experts, cx.hidden_size, 2 * size]),
        (cx.full_name("mlp.experts.down_proj"), [moe.experts, size, cx.hidden_size]),
    ];
    let is_plain = moe.gating == Gating::plain(moe.gating.function)
        && !moe.interleaved_gate_up
        && !moe.expert_bias;
    if !is_plain || !stacks.iter().all(|(name, shape)| cx.tensors.has_shape(name, *shape)) {
        return Ok(None);
    }
    let [gate_up, down] = stacks.map(|(name, shape)| {
        let stack = cx.tensors.transposed_stack(&name, shape);
        stack.map(|stack| ExpertProjection { stack: cx.graph.weight(stack), bias: None })
    });
    Ok(Some(ExpertStacks { gate: gate_up?, up: None, down: down?, gating: moe.gating }))
}

pub(crate) fn declare_experts(cx: &mut Context, moe: &Moe) -> Result<ExpertStacks, ModelError> {
    let hidden_size = cx.hidden_size;
    let size = moe.intermediate_size;
    let (gate, up, down) = match first_present(cx, LAYOUTS, Layout::first_tensor) {
        Layout::PerExpert(start, [gate, up, down]) => (
            per_expert(cx, moe, [start, gate], size, hidden_size)?,
            Some(per_expert(cx, moe, [start, up], size, hidden_size)?),
            per_expert(cx, moe, [start, down], hidden_size, size)?,
        ),
        Layout::Stacked([gate, up, down]) => (
            stacked(cx, moe, gate, size, hidden_size)?,
            Some(stacked(cx, moe, up, size, hidden_size)?),
            stacked(cx, moe, down, hidden_size, size)?,
        ),
        Layout::Fused([both, down]) => {
            if moe.interleaved_gate_up {
                // Unless they are quantized, such experts are stored `[K, N]`.
                cx.tensors.require_mxfp4(&cx.full_name(both))?;
            }
            let both = stacked(cx, moe, both, 2 * size, hidden_size)?;
            let down = stacked(cx, moe, down, hidden_size, size)?;
            if moe.interleaved_gate_up {
                (both, None, down)
            } else {
                let half = |label, half| both.half(&cx.tensors, label, half);
                (half("gate", 0)?, Some(half("up", 1)?), down)
            }
        }
    };
    let mut declare = |Stack { weight, bias }| ExpertProjection {
        stack: cx.graph.weight(weight),
        bias: bias.map(|bias| cx.graph.weight(bias)),
    };
    Ok(ExpertStacks {
        gate: declare(gate),
        up: up.map(&mut declare),
        down: declare(down),
        gating: moe.gating,
    })
}

/// The tensors whose names have an expert's number between `start` and `end`.
fn per_expert(
    cx: &mut Context,
    moe: &Moe,
    [start, end]: [&str; 2],
    rows: u32,
    columns: u32,
) -> Result<Stack, ModelError> {
    let start = cx.full_name(start);
    let name = |expert: &str, ending| format!("{start}.{expert}.{end}.{ending}");
    let mut gather = |ending, rows, columns| {
        let names = (0..moe.experts).map(|expert| name(&expert.to_string(), ending));
        cx.tensors.gathered(name("*", ending), names, rows, columns)
    };
    let weight = gather("weight", rows, columns)?;
    Ok(Stack { weight, bias: moe.expert_bias.then(|| gather("bias", 1, rows)).transpose()? })
}

fn stacked(
    cx: &mut Context,
    moe: &Moe,
    name: &str,
    rows: u32,
    columns: u32,
) -> Result<Stack, ModelError> {
    let name = cx.full_name(name);
    let bias =
        name.strip_suffix(".weight").map_or(format!("{name}_bias"), |stem| format!("{stem}.bias"));
    let bias =
        moe.expert_bias.then(|| cx.tensors.stack(&bias, moe.experts, 1, rows)).transpose()?;
    Ok(Stack { weight: cx.tensors.stack(&name, moe.experts, rows, columns)?, bias })
}

/// The first of `choices` whose tensor this layer has. Without one, the usual choice of the format,
/// for the error that follows.
fn first_present<T: Copy, const N: usize>(
    cx: &Context,
    choices: [T; N],
    tensor: impl Fn(T) -> String,
) -> T {
    let is_present = |&choice: &T| cx.tensors.has(&cx.full_name(&tensor(choice)));
    choices.into_iter().find(is_present).unwrap_or(cx.by_format(choices[0], choices[N - 1]))
}

/// One projection of every expert, before it is declared.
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
