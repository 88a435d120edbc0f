//! The two grouped GEMMs of an MoE backward pass: `dX = dY W` and `dW = dY^T X`, for each segment.
//!
//! A tile is a block of the result. One core keeps its sums in scratch through all the terms that
//! are present, in their order.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::{Access, ExpertMatMulTransposed, ExpertWeightGradient, TERM_GROUP};
use forebay_shared::weight::WeightType;

use super::grouped_gemm::check_kernel;
use super::segments::Offsets;
use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::ops::engine_gemm;
use crate::executor::ops::matrix::Matrix;
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{Destination, GradientGemm, Orientation, Shape, StridedFactor};
use crate::memory::split::{ByCells, Cuts, Grid, GridCell, Walk};
use crate::memory::{Area, AreaMut};
use crate::sram::ALIGN;

/// The largest that fits is used. The first fills most of a second-level cache of 1 MiB.
const BLOCKS: [Shape; 6] = [
    Shape { m: 264, n: 256, k: 8 * TERM_GROUP },
    Shape { m: 264, n: 256, k: 4 * TERM_GROUP },
    Shape { m: 132, n: 128, k: 4 * TERM_GROUP },
    Shape { m: 66, n: 128, k: 2 * TERM_GROUP },
    Shape { m: 36, n: 64, k: TERM_GROUP },
    Shape { m: 6, n: 64, k: TERM_GROUP },
];

pub(in crate::executor) fn multiply_transposed(
    step: &mut Step<'_, '_>,
    op: &ExpertMatMulTransposed,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let stack = operands.weight(op.stack)?;
    let ty = stack.ty;
    check_kernel(step, ty)?;
    let offsets = Offsets::of(step.workers, operands, op.segments)?;
    let input = operands.read(op.input).split_rows(offsets.choices);
    let mut out = operands.write(op.out).split_rows(offsets.choices);
    for expert in offsets.chosen().iter() {
        let matrix = Matrix::new(stack, expert as u32);
        let rows = offsets.segment(expert);
        let input = input.rows(rows.clone());
        let mut out = out.reborrow().rows(rows);
        if let Some(engine) = step.workers.engine.for_rows(input.row_count()) {
            engine_gemm::accumulate(step, &engine, input, matrix, out, op.accumulate == 0)?;
            continue;
        }
        let per_page = matrix.rows_per_page();
        matrix.for_each_row_panel(step, |workers, panel| {
            let is_fresh = panel.rows.start == 0 && op.accumulate == 0;
            for_each_block(workers, out.reborrow(), is_fresh, &|core, block| {
                let mut pages = (0..panel.rows.len()).step_by(per_page);
                pages.try_for_each(|first| {
                    let terms = first..panel.rows.len().min(first + per_page);
                    let weights = panel.tile(&terms)[0].in_rows_of(matrix.row_bytes()[0]);
                    let input =
                        input.columns(panel.rows.start + terms.start..panel.rows.start + terms.end);
                    block.add(core, input, Orientation::Plain, weights, ty)
                })
            })
        })?;
    }
    Ok(())
}

pub(in crate::executor) fn weight_gradient(
    step: &mut Step<'_, '_>,
    op: &ExpertWeightGradient,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let stack = operands.weight(op.stack)?;
    // Both factors are activations, which a matrix unit takes as BF16.
    check_kernel(step, WeightType::Bf16)?;
    let offsets = Offsets::of(step.workers, operands, op.segments)?;
    let gradient = operands.read(op.gradient).split_rows(offsets.choices);
    let input = operands.read(op.input).split_rows(offsets.choices);
    for expert in 0..stack.record.matrices {
        let matrix = Matrix::new(stack, expert);
        let rows = offsets.segment(expert as usize);
        let gradient = gradient.rows(rows.clone());
        let input = input.rows(rows);
        for (first, wanted) in (0..).step_by(matrix.rows_per_page()).zip(matrix.pages()) {
            let mut page = step.pages.acquire(wanted?, Access::Write)?;
            page.check_aligned()?;
            let out = page.area_mut().in_rows_of(input.row_bytes());
            let gradient = gradient.columns(first..first + out.row_count());
            match step.workers.engine.for_rows(input.row_count()) {
                Some(engine) => {
                    engine_gemm::weight_gradient(step.workers, &engine, gradient, input, out)?
                }
                None => for_each_block(step.workers, out, true, &|core, block| {
                    block.add(core, gradient, Orientation::Transposed, input, WeightType::F32)
                })?,
            }
            step.pages.release(page);
        }
    }
    Ok(())
}

/// Some sums of a result, in one core's scratch.
struct Block<'s> {
    rows: Range<usize>,
    columns: Range<usize>,
    max_terms: usize,
    sums: &'s mut [f32],
    destination: Destination,
}

type Work<'w> = dyn Fn(&mut Core<'_>, &mut Block<'_>) -> Result<(), TaskError> + Sync + 'w;

/// Has `work` add to each block of `out`, which starts from zeros if it `is_fresh`.
fn for_each_block(
    workers: &mut Workers<'_>,
    out: AreaMut<'_>,
    is_fresh: bool,
    work: &Work<'_>,
) -> Result<(), Failure> {
    let chip = workers.chip();
    let rows = out.row_count();
    let columns = out.width();
    let fits = |block @ &Shape { m, n, k }: &Shape| {
        let staged = if chip.staged { (m + n) * k } else { 0 };
        4 * (m * n + staged) + chip.kernels.gemm_scratch_bytes(*block) + 4 * ALIGN
            <= workers.scratch_bytes()
    };
    let max = BLOCKS.into_iter().find(fits).unwrap_or(BLOCKS[BLOCKS.len() - 1]);
    let down = rows.div_ceil(max.m);
    let height = rows.div_ceil(down).next_multiple_of(6);
    let width = max.n.min(columns.div_ceil(chip.cores.div_ceil(down)).next_multiple_of(64));
    let grid = Grid {
        rows: Cuts::every(height, rows),
        columns: Cuts::every(width, columns),
        walk: Walk::RowsDownwards,
    };
    let tiles = Tiles::new(grid.items()).sized(1, 1);
    workers.parallel_for(tiles, ByCells::new(out, grid), |core, tiles| {
        tiles.for_each(core, |core, item, out| {
            let GridCell { rows, columns } = grid.cell(item);
            let sums = if is_fresh {
                core.stack.alloc(rows.len() * columns.len())?
            } else {
                core.load(out.shared())?
            };
            if is_fresh {
                sums.fill(0.0);
            }
            // A block that was loaded is in the cache already, and needs no prefetch.
            let is_cold = is_fresh && core.chip.reaches(&out);
            let destination = is_cold.then(|| (out.addresses().start, out.stride()));
            let mut block = Block { rows, columns, max_terms: max.k, sums, destination };
            work(core, &mut block)?;
            core.store(out, block.sums)
        })
    })
}

impl Block<'_> {
    /// Adds its part of `a * b`. Each row of `b` is a term.
    fn add(
        &mut self,
        core: &mut Core<'_>,
        a: Area<'_>,
        orientation: Orientation,
        b: Area<'_>,
        b_type: WeightType,
    ) -> Result<(), TaskError> {
        let b = b.bytes(b_type.row_bytes(self.columns.start)..b_type.row_bytes(self.columns.end));
        for first in (0..b.row_count()).step_by(self.max_terms) {
            let terms = first..b.row_count().min(first + self.max_terms);
            let mut core = core.frame();
            let shape = Shape { m: self.rows.len(), n: self.columns.len(), k: terms.len() };
            let a_rows = core.read_strided(match orientation {
                Orientation::Plain => a.rows(self.rows.clone()).columns(terms.clone()),
                Orientation::Transposed => a.rows(terms.clone()).columns(self.rows.clone()),
            })?;
            let b_rows = core.read_strided(b.rows(terms))?;
            let gemm = GradientGemm {
                kernels: &core.kernels,
                a: StridedFactor { ty: WeightType::F32, rows: a_rows },
                orientation,
                b: StridedFactor { ty: b_type, rows: b_rows },
                shape,
                destination: self.destination.take(),
            };
            gemm.add_to(self.sums, &mut core.stack)?;
        }
        Ok(())
    }
}
