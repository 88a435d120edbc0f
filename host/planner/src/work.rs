//! Counts multiply-adds: those of an operation, for every cost model and for the profile, and those
//! of a step, with the matrix engine's share of them.

use std::ops::Range;

use forebay_shared::plan::{Plan, Program, ProgramId};
use forebay_shared::program::{Demands, Op, PageUse, Rows, Unit};

use crate::routing::ChoiceProbabilities;

/// The multiply-adds of one operation: a GEMM, attention, a convolution or a recurrence.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpWork {
    /// Of one row with one matrix, or with its recurrent state.
    pub per_matrix: u64,
    /// How many of those there are. A row meets them all, but of experts only those that it chooses.
    pub matrices: u64,
    /// Of one row with each position that it attends to: its scores, and its values.
    pub per_position: u64,
    /// The sliding window, or 0 for none.
    window: u32,
    /// Of sparse attention and its indexer, whose `per_position` is that of an entry.
    sparsity: Option<Sparsity>,
}

/// How many entries of a cache a row meets.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Sparsity {
    /// The positions that share an entry.
    ratio: u32,
    /// Up to this many, it meets none: an indexer takes them all.
    unscored: u32,
    /// The most that it meets.
    budget: u32,
}

impl OpWork {
    /// `demands` are those of `op`.
    pub fn of(op: &Op, demands: &Demands) -> Self {
        let none = Self::default();
        match (op, demands.pages.first()) {
            (Op::Attention(op), _) => {
                Self { per_position: 2 * u64::from(op.query.width), window: op.window, ..none }
            }
            (Op::LatentAttention(op), _) => {
                Self { per_position: (2 * op.query.width + op.rotary_query.width).into(), ..none }
            }
            (Op::IndexTopK(op), _) => {
                let sparsity =
                    Sparsity { ratio: op.ratio, unscored: op.out.width, budget: u32::MAX };
                Self { per_position: op.query.width.into(), sparsity: Some(sparsity), ..none }
            }
            (Op::SparseAttention(op), _) => {
                let chosen = op.chosen.width.saturating_mul(op.group);
                let budget = if chosen == 0 { u32::MAX } else { chosen };
                Self {
                    per_position: (op.query.width + op.out.width).into(),
                    window: op.window,
                    sparsity: Some(Sparsity { ratio: op.ratio, unscored: 0, budget }),
                    ..none
                }
            }
            // The recall, the correction and the output each pass over the state once.
            (Op::DeltaRule(op), _) => {
                let per_matrix = 3 * u64::from(op.key_dim) * u64::from(op.out.width);
                Self { per_matrix, matrices: 1, ..none }
            }
            (
                Op::MatMul(_)
                | Op::MatMulTransposed(_)
                | Op::MatMulHeads(_)
                | Op::Convolve(_)
                | Op::DilatedConvolve(_)
                | Op::ExpertMatMul(_)
                | Op::ExpertMatMulKn(_)
                | Op::ExpertMatMulTransposed(_)
                | Op::ExpertWeightGradient(_),
                Some(PageUse::Weight(_, weight) | PageUse::Experts(_, weight)),
            ) => {
                let per_matrix = u64::from(weight.rows) * u64::from(weight.columns);
                Self { per_matrix, matrices: weight.matrices.into(), ..none }
            }
            _ => none,
        }
    }

    /// The positions that the row at `position` attends to.
    pub fn visible(&self, position: u32) -> Range<u32> {
        let end = position + 1;
        (if self.window == 0 { 0 } else { end.saturating_sub(self.window) })..end
    }

    /// How many of those it computes with, or how many entries that stand for them.
    pub fn attended(&self, position: u32) -> u32 {
        let visible = self.visible(position).len() as u32;
        let Some(Sparsity { ratio, unscored, budget }) = self.sparsity else { return visible };
        if visible / ratio > unscored { budget.min(visible / ratio) } else { 0 }
    }

    /// Those of attention, for the rows at `positions`.
    pub fn in_attention(&self, positions: Range<u32>) -> u64 {
        if self.per_position == 0 {
            return 0;
        }
        self.per_position * positions.map(|at| u64::from(self.attended(at))).sum::<u64>()
    }
}

/// The multiply-adds of one program on one chip, as a function of a step's shape. Experts that are
/// spread over chips are taken to be chosen evenly, so the sum over all chips is exact.
#[derive(Clone, Debug, Default)]
pub struct StepWork {
    gemms: Vec<GemmWork>,
    /// One for the layers of each sliding window and sparsity.
    attention: Vec<OpWork>,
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

impl StepWork {
    /// Of a verified program.
    pub fn of(program: &Program<'_, [u32]>) -> Self {
        let mut work = Self::default();
        let mut probabilities = ChoiceProbabilities::default();
        for (op, index) in program.ops().zip(0..) {
            let demands = op.check(program).expect("the plan is verified");
            let rows = demands.rows;
            let row_share = probabilities.follow(&op);
            let counted = OpWork::of(&op, &demands);
            if rows == Rows::PREFETCH {
                continue;
            }
            if counted.per_position > 0 {
                work.add_attention(counted);
            }
            let record = program.header.ops.get(program.words, index);
            work.add_gemm(GemmWork {
                rows,
                is_on_engine: record.is_some_and(|record| record.unit() != Unit::CORES),
                row_share,
                per_row: row_share * (counted.matrices * counted.per_matrix) as f64,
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
        let attention = positions
            .flat_map(|run| self.attention.iter().map(move |it| it.in_attention(run.clone())));
        gemms.sum::<f64>().round() as u64 + attention.sum::<u64>()
    }

    fn add_gemm(&mut self, new: GemmWork) {
        let kind = |it: &GemmWork| (it.rows, it.is_on_engine, it.row_share);
        match self.gemms.iter_mut().find(|it| kind(it) == kind(&new)) {
            Some(known) => known.per_row += new.per_row,
            None => self.gemms.push(new),
        }
    }

    fn add_attention(&mut self, new: OpWork) {
        match self
            .attention
            .iter_mut()
            .find(|it| (it.window, it.sparsity) == (new.window, new.sparsity))
        {
            Some(known) => known.per_position += new.per_position,
            None => self.attention.push(new),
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
