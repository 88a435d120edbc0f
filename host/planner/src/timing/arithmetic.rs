//! Counts what the cores compute in each operation, as the kernels' source has it.
//!
//! The unit is a flop: an addition or a multiplication of one value, with its share of loads and
//! stores. Other work counts as the flops that take as long.

use forebay_shared::program::{Access, Epilogue, Function, IndexTopK, Norm, Op, PageUse, RopeTail};
use forebay_shared::weight::{ActivationFormat, WeightType};

use crate::cost::{CountedOp, Step};

const DIVIDE: f64 = 10.0;
/// A clamp, a range reduction and a polynomial of degree 7.
const EXP: f64 = 23.0;
const SIGMOID: f64 = EXP + 2.0 + DIVIDE;
const GELU: f64 = SIGMOID + 3.0;
/// A sine and a cosine, which libm computes in FP64.
const SINCOS: f64 = 240.0;
/// The largest magnitude, scaling, rounding, and the sum of the levels.
const QUANTIZE: f64 = 6.0;
/// A clamp and a conversion to F16.
const STORE_KV: f64 = 4.0;
/// From F16 to F32.
const WIDEN: f64 = 3.0;
/// One quantized weight of a row that is looked up.
const DEQUANTIZE: f64 = 12.0;
/// For each group that is normalised: a root, and two divisions.
const INVERSE_RMS: f64 = 5.0 * DIVIDE;
/// Scaling a score, the maximum, the exponential, and the sum.
const SOFTMAX: f64 = EXP + 4.0;
/// A word that is only moved.
const COPY: f64 = 0.5;

/// The queries that attention's kernel scores together, and those that share a load.
const QUERY_TILE: u32 = 12;
const QUERY_BLOCK: f64 = 6.0;

/// The work of one operation, on all cores together.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Arithmetic {
    pub flops: f64,
    pub multiply_adds: f64,
    pub quantized_multiply_adds: f64,
    /// The most cores that can share it.
    pub tiles: f64,
}

impl Arithmetic {
    /// Of any operation but a GEMM.
    pub fn of(counted: &CountedOp, step: &Step) -> Self {
        let rows = f64::from(counted.rows);
        let operands = &counted.demands.operands;
        let written = operands.iter().find(|it| it.access == Access::Write);
        let out = written.map_or(0.0, |it| f64::from(it.view.width));
        let mut tiles = rows;
        let in_attention = counted.work.in_attention(step.positions.clone());
        let mut multiply_adds = (counted.multiply_adds() + in_attention) as f64;
        // The positions that a mean row attends to.
        let seen = in_attention as f64 / counted.work.per_position.max(1) as f64 / rows;
        let per_row = match counted.op {
            Op::Attention(op) => {
                let heads = op.query.width / op.head_dim;
                tiles *= f64::from(op.key.width / op.head_dim);
                let scores = seen * f64::from(heads) * SOFTMAX;
                let (all, widened) = attention(counted, step, op.query.width / op.key.width);
                multiply_adds = all * f64::from(op.query.width);
                let widening = WIDEN * widened * f64::from(op.query.width) / rows;
                scores + widening + STORE_KV * f64::from(2 * op.key.width) + 2.0 * out
            }
            Op::LatentAttention(op) => {
                let heads = op.softmax.width / 2;
                tiles *= f64::from(heads);
                let scores = seen * f64::from(heads) * SOFTMAX;
                scores + STORE_KV * f64::from(op.latent.width) + 2.0 * out
            }
            Op::IndexTopK(op) => {
                tiles *= (seen / IndexTopK::PANEL as f64).max(1.0);
                let heads = op.query.width / op.key.width;
                3.0 * seen * f64::from(heads) + STORE_KV * f64::from(op.key.width)
            }
            Op::SparseAttention(op) => {
                tiles *= f64::from(op.heads());
                let width = f64::from(op.entry.width);
                seen * (f64::from(op.heads()) * SOFTMAX + COPY * width)
                    + STORE_KV * width
                    + 2.0 * out
            }
            Op::DeltaRule(op) => {
                tiles = f64::from(op.strength.width);
                3.0 * f64::from(op.input.width) + 4.0 * SIGMOID * tiles
            }
            Op::Lookup(op) => {
                let is_float =
                    WeightType::from_code(op.type_code).is_some_and(WeightType::is_float);
                out * (if is_float { WIDEN } else { DEQUANTIZE } + epilogue(op.merge, op.scale))
            }
            Op::Combine(op) => out * (COPY + epilogue(op.merge, op.scale)),
            Op::Normalize(op) => out * norm(op.norm),
            Op::Pack(op) => f64::from(op.input.width) * (norm(op.norm) + pack(op.format_code)),
            Op::Activate(op) => out * if op.function == Function::GELU { GELU } else { SIGMOID },
            Op::SoftCap(_) => out * GELU,
            Op::UnweightedNorm(op) => 3.0 * out + out / f64::from(op.group) * INVERSE_RMS,
            Op::DotGate(op) => 2.0 * f64::from(op.query.width) + out * (INVERSE_RMS + SIGMOID),
            Op::RopeTable(_) | Op::GroupRopeTable(_) => out / 2.0 * SINCOS,
            Op::Rope(op) | Op::RopeTail(RopeTail { rope: op }) => {
                3.0 * f64::from(op.values.width / op.head_dim * op.table.width)
            }
            Op::Compress(op) => f64::from(op.values.width) * (2.0 * EXP + DIVIDE + 9.0),
            Op::MixStreams(op) => 2.0 * f64::from(op.weights.width * op.width) + out,
            Op::HyperGates(op) => {
                2.0 * f64::from(op.streams.width) + out * (SIGMOID + 4.0 * f64::from(op.iterations))
            }
            Op::AddBias(_) | Op::ExpertBias(_) => 2.0 * out,
            Op::Route(op) => f64::from(op.logits.width) * SOFTMAX,
            Op::CacheAwareRoute(op) => f64::from(op.route.logits.width) * SOFTMAX,
            Op::Dispatch(op) => {
                let packing = f64::from(op.input.width) * (norm(op.norm) + pack(op.format_code));
                packing + COPY * out
            }
            Op::ExpertGate(op) => {
                let values = f64::from(op.gate.width) / if op.up == op.gate { 2.0 } else { 1.0 };
                values * (SIGMOID + 1.0 + pack(op.format_code))
            }
            Op::Mix(op) => 2.0 * f64::from(op.parts.width) + out * epilogue(op.merge, op.scale),
            _ => COPY * out,
        };
        // Weights of one row, such as a norm's, are decoded for each use.
        let decoded = counted.demands.pages.iter().map(|used| match used {
            PageUse::Weight(_, weight) => f64::from(weight.columns),
            _ => 0.0,
        });
        let groups = match (counted.op, counted.demands.pages.first()) {
            (Op::Normalize(_), Some(PageUse::Weight(_, norm))) => out / f64::from(norm.columns),
            (Op::Pack(_) | Op::Dispatch(_), Some(_)) => 1.0,
            _ => 0.0,
        };
        let flops = rows * (per_row + groups * INVERSE_RMS) + decoded.sum::<f64>();
        Self { flops, multiply_adds, quantized_multiply_adds: 0.0, tiles }
    }
}

/// For each column of the queries: attention's multiply-adds, and the keys and values that it widens.
/// A tile of queries is scored against all that any of them sees. Only what all see shares a load of
/// the values.
fn attention(counted: &CountedOp, step: &Step, group: u32) -> (f64, f64) {
    let height = (QUERY_TILE / group).max(1);
    let mut multiply_adds = 0.0;
    let mut widened = 0.0;
    for first in step.positions.clone().step_by(height as usize) {
        let rows = first..step.positions.end.min(first + height);
        let top = counted.work.visible(first);
        let bottom = counted.work.visible(rows.end - 1);
        let count = rows.len() as f64;
        let scored = count * (top.start..bottom.end).len() as f64;
        let shared = count * (bottom.start..top.end).len() as f64;
        let summed: f64 = rows.map(|row| counted.work.visible(row).len() as f64).sum();
        multiply_adds += scored + summed;
        widened +=
            (scored + shared) / (count * f64::from(group)).min(QUERY_BLOCK) + summed - shared;
    }
    (multiply_adds, widened)
}

/// For each of a GEMM's results: its flops, and whether it reads the destination.
pub(super) fn epilogue_of(op: &Op) -> (f64, bool) {
    match op {
        Op::MatMul(op) => (epilogue(op.merge, op.scale), op.merge != Epilogue::STORE),
        _ => (COPY, false),
    }
}

fn epilogue(how: Epilogue, scale: f32) -> f64 {
    let combining = match how {
        Epilogue::STORE => COPY,
        Epilogue::SILU_GATE => SIGMOID + 1.0,
        Epilogue::GELU_GATE => GELU + 1.0,
        _ => 2.0,
    };
    combining + f64::from(scale != 1.0)
}

fn norm(norm: Norm) -> f64 {
    match (norm.weight.get(), norm.bias.get()) {
        (None, _) => 0.0,
        (Some(_), None) => 4.0,
        (Some(_), Some(_)) => 7.0,
    }
}

fn pack(format_code: u32) -> f64 {
    if format_code == ActivationFormat::Block32 as u32 { QUANTIZE } else { COPY }
}
