//! Products in which each head has a matrix of its own. Those are small, so a tile is one of them.

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::program::MatMulHeads;
use forebay_shared::weight::WeightType;

use super::matrix::{Matrix, RowPanel};
use crate::executor::step::{Operands, Step};
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{Shape, WeightTile};
use crate::memory::Area;
use crate::sram::{ALIGN, OutOfSram};

/// Decoded rows should still be in the first-level cache when they are used.
const DECODED_BYTES: usize = 32 << 10;

pub(super) fn multiply<'a>(
    step: &mut Step<'_, 'a>,
    op: &MatMulHeads,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let weight @ (record, _) = operands.weight(op.weight)?;
    let (input, out) = (operands.area(op.input)?, operands.area(op.out)?);
    let (matrix, quarter) =
        (Matrix::new(weight, 0), step.workers.scratch_bytes().saturating_sub(8 * ALIGN) / 4);
    matrix.for_each_group(record.matrices, step, |workers, panels| {
        workers.parallel_for(Tiles::new(panels.len()), &|core, tiles| {
            core.for_each(tiles, |core, panel| {
                let panel = &panels[panel];
                let [input, out] = [input, out].map(|area| {
                    let width = area.width() / record.matrices as usize;
                    area.columns(panel.index() * width..(panel.index() + 1) * width)
                });
                let head = Head { matrix, panel, input, out, quarter };
                if op.transposed == 1 { head.transposed(core) } else { head.plain(core) }
            })
        })
    })
}

/// One head's operands, and the rows of its matrix that the device holds.
struct Head<'h, 'a> {
    matrix: Matrix,
    panel: &'h RowPanel<'h, 'a>,
    input: Area<'a>,
    out: Area<'a>,
    /// Of the scratch. Activations take two quarters, weights one, and the kernel the last.
    quarter: usize,
}

impl Head<'_, '_> {
    /// For a matrix stored `[N, K]`: each band gives some columns of the result.
    fn plain(&self, core: &mut Core<'_>) -> Result<(), OutOfSram> {
        let (kernels, columns) = (core.kernels, self.matrix.columns());
        let format = self.matrix.ty.activation_format();
        let stored_bytes: usize = self.matrix.row_bytes().iter().sum();
        for rows in self.row_groups(format.packed_row_bytes(columns)) {
            let mut core = core.frame();
            let packing = kernels.packing(format, columns, rows.len(), self.quarter);
            let packed = core.stack.alloc::<u8>(rows.len() * packing.row_bytes())?;
            for (row, packed) in rows.clone().zip(packed.chunks_exact_mut(packing.row_bytes())) {
                kernels.pack(packing, core.frame().read(self.input.row(row))?, packed);
            }
            self.for_each_tile(&mut core, self.quarter / stored_bytes, |core, tile, outputs| {
                let result = core.stack.alloc::<f32>(rows.len() * outputs.len())?;
                kernels.matmul(tile, packing, packed, result, &mut core.stack.frame());
                core.store(self.out.rows(rows.clone()).columns(outputs), result);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// For a matrix stored `[K, N]`: each band adds terms to all sums, in the order of K.
    fn transposed(&self, core: &mut Core<'_>) -> Result<(), OutOfSram> {
        let (kernels, n) = (core.kernels, self.matrix.columns());
        // A staged row is held as stored and as decoded.
        let max = (self.quarter / 2).min(DECODED_BYTES) / (4 * n);
        for rows in self.row_groups(self.input.row_bytes()) {
            let (mut core, out) = (core.frame(), self.out.rows(rows.clone()));
            let input: &[f32] = core.read(self.input.rows(rows.clone()))?;
            let sums = core.load::<f32>(out)?;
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
                let (x, stride) = (&input[terms.start..], self.input.width());
                let shape = Shape { m: rows.len(), n, k: terms.len() };
                kernels.accumulate_transposed(ty, weights, ty.row_bytes(n), x, stride, shape, sums);
                Ok(())
            })?;
            core.store(out, sums);
        }
        Ok(())
    }

    /// The step's rows in groups that fit, if each one's input takes `input_bytes`.
    fn row_groups(&self, input_bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.out.row_count();
        let max = (2 * self.quarter / (input_bytes + self.out.row_bytes())).max(1);
        (0..rows).step_by(max).map(move |first| first..rows.min(first + max))
    }

    /// Hands the band to `work` in order, `most` rows at a time, with their place in the matrix.
    fn for_each_tile(
        &self,
        core: &mut Core<'_>,
        max: usize,
        mut work: impl FnMut(&mut Core<'_>, WeightTile<'_>, Range<usize>) -> Result<(), OutOfSram>,
    ) -> Result<(), OutOfSram> {
        let (Self { matrix, panel, .. }, max) = (self, max.max(1));
        let tiles =
            Tiles::new(panel.rows.len()).sized(max, max).with_boundary(matrix.tile_boundary());
        while let Some(rows) = tiles.claim(0, 1) {
            let mut core = core.frame();
            let [data, scales] = panel.tile(&rows).map(|area| core.read(area));
            let (ty, columns) = (matrix.ty, matrix.columns());
            let tile = WeightTile { ty, rows: rows.len(), columns, data: data?, scales: scales? };
            work(&mut core, tile, panel.rows.start + rows.start..panel.rows.start + rows.end)?;
        }
        Ok(())
    }
}
