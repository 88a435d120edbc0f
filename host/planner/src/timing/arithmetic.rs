//! Counts what the cores compute in each operation, as the kernels' source has it.
//!
//! A flop is an addition, a multiplication, a division, a comparison or a conversion of one value.

use forebay_shared::program::{Access, Epilogue, Function, Norm, Op, PageUse};
use forebay_shared::weight::{ActivationFormat, KV_BLOCK_POSITIONS};

use crate::cost::{CountedOp, Step};

/// A clamp, a range reduction and a polynomial of degree 7.
const EXP: f64 = 24.0;
const SIGMOID: f64 = EXP + 3.0;
const GELU: f64 = SIGMOID + 3.0;
/// A sine and a cosine, which libm computes in FP64.
const SINCOS: f64 = 200.0;
/// The largest magnitude, scaling, rounding, and the sum of the levels.
const QUANTIZE: f64 = 6.0;
/// A clamp and a conversion to F16.
const STORE_KV: f64 = 4.0;
/// Scaling a score, the maximum, the exponential, and the sum.
const SOFTMAX: f64 = EXP + 4.0;
/// A word that is only moved.
const COPY: f64 = 0.5;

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
        let mut multiply_adds = counted.multiply_adds() as f64;
        let per_row = match counted.op {
            Op::Attention(op) => {
                let heads = op.query.width / op.head_dim;
                tiles *= f64::from(op.key.width / op.head_dim);
                let scores = attend(counted, step, heads, &mut multiply_adds);
                scores + STORE_KV * f64::from(2 * op.key.width) + 2.0 * out
            }
            Op::LatentAttention(op) => {
                let heads = op.softmax.width / 2;
                tiles *= f64::from(heads);
                let scores = attend(counted, step, heads, &mut multiply_adds);
                scores + STORE_KV * f64::from(op.latent.width) + 2.0 * out
            }
            Op::DeltaRule(op) => {
                tiles = f64::from(op.strength.width);
                3.0 * f64::from(op.input.width) + 4.0 * SIGMOID * tiles
            }
            Op::Lookup(op) => out * (1.0 + epilogue(op.merge, op.scale)),
            Op::Combine(op) => out * (COPY + epilogue(op.merge, op.scale)),
            Op::Normalize(op) => out * norm(op.norm),
            Op::Pack(op) => f64::from(op.input.width) * (norm(op.norm) + pack(op.format_code)),
            Op::Activate(op) => out * if op.function == Function::GELU { GELU } else { SIGMOID },
            Op::RopeTable(_) => out / 2.0 * SINCOS,
            Op::Rope(op) => 3.0 * f64::from(op.values.width / op.head_dim * op.table.width),
            Op::AddBias(_) | Op::ExpertBias(_) => 2.0 * out,
            Op::Route(op) => f64::from(op.logits.width) * SOFTMAX,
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
        let flops = rows * per_row + decoded.sum::<f64>();
        Self { flops, multiply_adds, quantized_multiply_adds: 0.0, tiles }
    }
}

/// Adds attention's multiply-adds, and returns the softmax's flops for a mean row. Scores are made
/// for whole blocks of the KV cache, and values are summed only where they are visible.
fn attend(counted: &CountedOp, step: &Step, heads: u32, multiply_adds: &mut f64) -> f64 {
    const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;
    let mut scored = 0.0;
    let mut summed = 0.0;
    for visible in step.positions.clone().map(|position| counted.work.visible(position)) {
        scored += f64::from(visible.end.div_ceil(BLOCK) - visible.start / BLOCK) * f64::from(BLOCK);
        summed += visible.len() as f64;
    }
    *multiply_adds += (scored + summed) * counted.work.per_position as f64 / 2.0;
    scored * f64::from(heads) * SOFTMAX / f64::from(counted.rows)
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
