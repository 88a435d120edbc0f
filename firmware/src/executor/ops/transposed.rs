//! GEMM with transposed weights, stored `[K, N]`.
//!
//! A page holds some of the terms of every sum, so the sums stay in the destination between pages.
//! They grow in the order of K, wherever the pages end. A tile is a range of columns.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::MatMulTransposed;

use super::engine_gemm;
use super::matrix::{Matrix, RowPanel};
use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::Shape;
use crate::memory::split::ByColumns;
use crate::memory::{Area, AreaMut};
use crate::sram::ALIGN;

/// A register block is this wide.
const COLUMN_MULTIPLE: usize = 64;

pub(super) fn multiply(
    step: &mut Step<'_, '_>,
    op: &MatMulTransposed,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let matrix = Matrix::new(operands.weight(op.weight)?, 0);
    let input = operands.read(op.input);
    let mut out = operands.write(op.out);
    if let Some(engine) = step.workers.engine.for_rows(input.row_count()) {
        return engine_gemm::accumulate(step, &engine, input, matrix, out, true);
    }

    let gemm = TransposedGemm::new(step.workers, matrix, input, 0..out.width());
    matrix.for_each_row_panel(step, |workers, panel| gemm.add(workers, panel, out.reborrow()))
}

pub(super) struct TransposedGemm<'a> {
    matrix: Matrix,
    input: Area<'a>,
    /// The matrix's column that gives the destination's first.
    first_column: usize,
    max: Shape,
}

impl<'a> TransposedGemm<'a> {
    /// `input` times these `columns` of `matrix`.
    pub fn new(
        workers: &Workers<'_>,
        matrix: Matrix,
        input: Area<'a>,
        columns: Range<usize>,
    ) -> Self {
        // Sums, staged weights and staged inputs each take a third of the scratch at most.
        let values = workers.scratch_bytes().saturating_sub(3 * ALIGN) / 3 / 4;
        let per_core =
            columns.len().div_ceil(workers.chip().cores).next_multiple_of(COLUMN_MULTIPLE);
        let n = per_core.min(values / input.row_count().min(values.isqrt()).max(1)).max(1);
        let m = (values / n).clamp(1, input.row_count());
        let k = if workers.chip().staged { (values / n.max(m)).max(1) } else { usize::MAX };
        Self { matrix, input, first_column: columns.start, max: Shape { m, n, k } }
    }

    /// Adds a row panel's terms to `out`, which the first panel overwrites.
    pub fn add(
        &self,
        workers: &mut Workers<'_>,
        panel: &RowPanel<'_>,
        out: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let Shape { m, n, .. } = self.max;
        // Wide tiles, because the prefetcher follows long runs of each stored row best.
        let width = if n > COLUMN_MULTIPLE { n / COLUMN_MULTIPLE * COLUMN_MULTIPLE } else { n };
        let tiles = Tiles::new(out.width()).sized(width, width);
        workers.parallel_for(tiles, ByColumns::new(out), |core, tiles| {
            while let Some((tile, mut out)) = tiles.claim(core) {
                let columns = self.first_column + tile.start..self.first_column + tile.end;
                for first in (0..out.row_count()).step_by(m) {
                    let rows = first..out.row_count().min(first + m);
                    let out = out.reborrow().rows(rows.clone());
                    self.block(&mut core.frame(), panel, rows, columns.clone(), out)?;
                }
            }
            Ok(())
        })
    }

    /// Adds a row panel's terms to one block of sums.
    fn block(
        &self,
        core: &mut Core<'_>,
        panel: &RowPanel<'_>,
        rows: Range<usize>,
        columns: Range<usize>,
        out: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        let ty = self.matrix.ty;
        let per_page = self.matrix.rows_per_page();
        let input = self.input.rows(rows);
        let sums = core.load::<f32>(out.shared())?;
        if panel.rows.start == 0 {
            sums.fill(0.0);
        }
        let mut first = 0;
        while first < panel.rows.len() {
            let k = self.max.k.min(per_page - first % per_page).min(panel.rows.len() - first);
            let [stored, _] = panel.tile(&(first..first + k));
            let stored = stored.in_rows_of(self.matrix.row_bytes()[0]);
            let terms = panel.rows.start + first..panel.rows.start + first + k;

            let mut core = core.frame();
            let w = core.read_strided(
                stored.bytes(ty.row_bytes(columns.start)..ty.row_bytes(columns.end)),
            )?;
            let x = core.read_strided(input.columns(terms))?.as_floats();
            let shape = Shape { m: out.row_count(), n: columns.len(), k };
            core.kernels.accumulate_strided(ty, w, x, shape, sums);
            first += k;
        }
        core.store(out, sums)
    }
}
