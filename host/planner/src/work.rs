//! Counts the multiply-adds of a step, in GEMMs and in attention, and predicts the matrix engine's
//! share of them.

use std::ops::Range;

use forebay_shared::plan::{Plan, Program, ProgramId};
use forebay_shared::program::{Op, Rows, Tables, Unit};

use crate::routing::ChoiceProbabilities;

/// The multiply-adds of one program on one chip, as a function of a step's shape. Experts that are
/// spread over chips are taken to be chosen evenly, so the sum over all chips is exact.
#[derive(Clone, Debug, Default)]
pub struct StepWork {
    gemms: Vec<GemmWork>,
    attention: Vec<AttentionWork>,
}

/// GEMMs that differ only in size.
#[derive(Clone, Copy, Debug)]
struct GemmWork {
    rows: Rows,
    is_on_engine: bool,
    /// The part of a step's rows that one matrix sees: 1 for a dense weight.
    row_share: f64,
    per_row: f64,
}

/// The attention layers with one sliding window, or with 0 for none.
#[derive(Clone, Copy, Debug)]
struct AttentionWork {
    window: u32,
    per_position: u64,
}

impl StepWork {
    /// Of a verified program.
    pub fn of(program: &Program<'_, [u32]>) -> Self {
        let mut work = Self::default();
        let mut probabilities = ChoiceProbabilities::default();
        for (op, index) in program.ops().zip(0..) {
            let rows = op.check(program).expect("the plan is verified").rows;
            let gemm = op.as_gemm(program);
            let row_share = probabilities.follow(&op);
            let weight = match op {
                _ if rows == Rows::PREFETCH => continue,
                Op::Attention(op) => {
                    work.add_attention(op.window, 2 * op.query.width);
                    continue;
                }
                Op::LatentAttention(op) => {
                    work.add_attention(0, 2 * op.query.width + op.rotary_query.width);
                    continue;
                }
                Op::MatMulHeads(op) => program.weight(op.weight),
                _ => gemm.map(|gemm| gemm.weight),
            };
            let Some(weight) = weight else { continue };
            let record = program.header.ops.get(program.words, index);
            let sizes = [weight.matrices, weight.rows, weight.columns].map(f64::from);
            work.add_gemm(GemmWork {
                rows,
                is_on_engine: record.is_some_and(|record| record.unit() != Unit::CORES),
                row_share,
                per_row: row_share * sizes.iter().product::<f64>(),
            });
        }
        work
    }

    /// For a step of `step_rows` rows at these `positions`, of which `output_rows` want a result.
    pub fn multiply_adds(
        &self,
        step_rows: u32,
        output_rows: u32,
        positions: impl Iterator<Item = Range<u32>>,
    ) -> u64 {
        let gemms = self.gemms.iter().map(|it| it.rows(step_rows, output_rows) * it.per_row);
        let attention = positions.flatten().flat_map(|position| {
            self.attention.iter().map(move |&AttentionWork { window, per_position }| {
                let seen = if window == 0 { position + 1 } else { window.min(position + 1) };
                u64::from(seen) * per_position
            })
        });
        gemms.sum::<f64>().round() as u64 + attention.sum::<u64>()
    }

    fn add_gemm(&mut self, new: GemmWork) {
        let kind = |it: &GemmWork| (it.rows, it.is_on_engine, it.row_share);
        match self.gemms.iter_mut().find(|it| kind(it) == kind(&new)) {
            Some(known) => known.per_row += new.per_row,
            None => self.gemms.push(new),
        }
    }

    fn add_attention(&mut self, window: u32, per_position: u32) {
        let per_position = u64::from(per_position);
        match self.attention.iter_mut().find(|it| it.window == window) {
            Some(known) => known.per_position += per_position,
            None => self.attention.push(AttentionWork { window, per_position }),
        }
    }
}

impl GemmWork {
    fn rows(&self, step_rows: u32, output_rows: u32) -> f64 {
        f64::from(if self.rows == Rows::STEP { step_rows } else { output_rows })
    }
}

/// The share of the multiply-adds of the first model's first full prefill chunk that an engine with
/// these `min_rows` would do, if experts were chosen evenly.
pub fn predicted_engine_share(plan: &Plan, min_rows: u32) -> f64 {
    let program = ProgramId::prefill(0);
    let rows = plan.max_rows(program);
    let mut all = 0;
    let mut on_engine = 0.0;
    for chip in &plan.chips {
        let work = StepWork::of(&chip.program(program.index()));
        all += work.multiply_adds(rows, 1, std::iter::once(0..rows));
        for gemm in work.gemms.iter().filter(|gemm| gemm.is_on_engine) {
            if gemm.rows(rows, 1) * gemm.row_share >= f64::from(min_rows) {
                on_engine += gemm.rows(rows, 1) * gemm.per_row;
            }
        }
    }
    on_engine / all.max(1) as f64
}
