//! Batched GEMM with a matrix for each head, as in MLA's absorbed projections. The matrices are
//! small, so a tile is one of them.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::MatMulHeads;
use forebay_shared::weight::WeightType;

use super::matrix::{Matrix, RowPanel};
use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{Shape, WeightTile};
use crate::memory::split::ByColumns;
use crate::memory::{Area, AreaMut};
use crate::sram::ALIGN;

/// Decoded rows should still be in the first-level cache when they are used.
const DECODED_BYTES: usize = 32 << 10;

pub(super) fn multiply(
    step: &mut Step<'_, '_>,
    op: &MatMulHeads,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let weight = operands.weight(op.weight)?;
    let input = operands.read(op.input);
    let mut out = operands.write(op.out);
    let heads = weight.record.matrices;
    let input_width = input.width() / heads as usize;
    let out_width = out.width() / heads as usize;
    let matrix = Matrix::new(weight, 0);
    let quarter = step.workers.scratch_bytes().saturating_sub(8 * ALIGN) / 4;
    matrix.for_each_group(heads, step, |workers, panels| {
        let held = panels[0].index()..panels[0].index() + panels.len();
        let out = out.reborrow().columns(held.start * out_width..held.end * out_width);
        let out = ByColumns::of_bytes(out, 4 * out_width);
        workers.parallel_for(Tiles::new(panels.len()), out, |core, tiles| {
            tiles.for_each(core, |core, panel, out| {
                let panel = &panels[panel];
                let first = panel.index() * input_width;
                let input = input.columns(first..first + input_width);
                let head = Head { matrix, panel, input, quarter };
                if op.transposed == 1 { head.transposed(core, out) } else { head.plain(core, out) }
            })
        })
    })
}

/// One head's input, and the rows of its matrix that the device holds.
struct Head<'a> {
    matrix: Matrix,
    panel: &'a RowPanel<'a>,
    input: Area<'a>,
    /// Of the scratch. Activations take two quarters, weights one, and the kernel the last.
    quarter: usize,
}

impl Head<'_> {
    /// For a matrix stored `[N, K]`: each row panel gives some columns of the result.
    fn plain(&self, core: &mut Core<'_>, mut out: AreaMut<'_>) -> Result<(), TaskError> {
        let kernels = core.kernels;
        let columns = self.matrix.columns();
        let format = self.matrix.ty.activation_format();
        let stored_bytes: usize = self.matrix.row_bytes().iter().sum();
        for rows in self.row_groups(format.packed_row_bytes(columns) + out.row_bytes()) {
            let mut core = core.frame();
            let packing = kernels.packing(format, columns, rows.len(), self.quarter);
            let packed = core.stack.alloc::<u8>(rows.len() * packing.row_bytes())?;
            for (row, packed) in rows.clone().zip(packed.chunks_exact_mut(packing.row_bytes())) {
                kernels.pack(packing, core.frame().read(self.input.row(row))?, packed);
            }
            self.for_each_tile(&mut core, self.quarter / stored_bytes, |core, tile, outputs| {
                let result = core.stack.alloc::<f32>(rows.len() * outputs.len())?;
                kernels.matmul(tile, packing, packed, result, &mut core.stack.frame());
                core.store(out.reborrow().rows(rows.clone()).columns(outputs), result)
            })?;
        }
        Ok(())
    }

    /// For a matrix stored `[K, N]`: each row panel adds terms to all sums, in the order of K.
    fn transposed(&self, core: &mut Core<'_>, mut out: AreaMut<'_>) -> Result<(), TaskError> {
        let kernels = core.kernels;
        let n = self.matrix.columns();
        // A staged row is held as stored and as decoded.
        let max = (self.quarter / 2).min(DECODED_BYTES) / (4 * n);
        for rows in self.row_groups(self.input.row_bytes() + out.row_bytes()) {
            let mut core = core.frame();
            let out = out.reborrow().rows(rows.clone());
            let input: &[f32] = core.read(self.input.rows(rows.clone()))?;
            let sums = core.load::<f32>(out.shared())?;
            if self.panel.rows.start == 0 {
                sums.fill(0.0);
            }
            self.for_each_tile(&mut core, max, |core, tile, terms| {
                let (ty, weights) = if tile.ty.is_float() {
                    (tile.ty, tile.data)
                } else {
                    let decoded = core.stack.alloc::<f32>(tile.rows * n)?;
                    kernels.decode(tile, decoded);
                    (WeightType::F32, bytemuck::cast_slice(decoded))
                };
                let x = &input[terms.start..];
                let stride = self.input.width();
                let shape = Shape { m: rows.len(), n, k: terms.len() };
                kernels.accumulate_transposed(ty, weights, ty.row_bytes(n), x, stride, shape, sums);
                Ok(())
            })?;
            core.store(out, sums)?;
        }
        Ok(())
    }

    /// The step's rows in groups that fit, if each one's input and output take `row_bytes`.
    fn row_groups(&self, row_bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.input.row_count();
        let max = (2 * self.quarter / row_bytes).max(1);
        (0..rows).step_by(max).map(move |first| first..rows.min(first + max))
    }

    /// Hands the row panel to `work` in order, `max` rows at a time, with their place in the matrix.
    fn for_each_tile(
        &self,
        core: &mut Core<'_>,
        max: usize,
        mut work: impl FnMut(&mut Core<'_>, WeightTile<'_>, Range<usize>) -> Result<(), TaskError>,
    ) -> Result<(), TaskError> {
        let Self { matrix, panel, .. } = self;
        let max = max.max(1);
        let tiles =
            Tiles::new(panel.rows.len()).sized(max, max).with_boundary(matrix.tile_boundary());
        while let Some(rows) = tiles.claim(0, 1) {
            let mut core = core.frame();
            let [data, scales] = panel.tile(&rows).map(|area| core.read(area));
            let ty = matrix.ty;
            let columns = matrix.columns();
            let tile = WeightTile { ty, rows: rows.len(), columns, data: data?, scales: scales? };
            work(&mut core, tile, panel.rows.start + rows.start..panel.rows.start + rows.end)?;
        }
        Ok(())
    }
}
