//! The selftest's GEMM on the matrix engine: through the pipeline of a step, on the first queue.

use core::cell::Cell;

use forebay_shared::device::{Failure, GemmLayout};
use forebay_shared::program::Epilogue;
use forebay_shared::weight::ActivationFormat;

use super::{Attached, Blocking, Destination, Pipeline, Staging, Tile, cut};
use crate::board::Board;
use crate::executor::stopwatch::Waits;
use crate::executor::worker::{Chip, Core};
use crate::kernels::Shape;
use crate::matrix_engine::WeightKey;
use crate::memory::AreaMut;
use crate::selftest::OperandLayout;
use crate::sram::{OutOfSram, Stack};

/// As [`crate::selftest::run`]. `sram` is one row.
pub(in crate::executor) fn selftest(
    board: &dyn Board,
    layout: GemmLayout,
    shape @ Shape { m, n, k }: Shape,
    pinned: bool,
    places: &OperandLayout,
    mut sram: AreaMut<'_>,
) -> Result<(), Failure> {
    let ty = places.ty;
    let engine = Attached::to(board).filter(|it| it.capabilities.takes(layout, ty, k as u32));
    let engine = engine.ok_or(Failure::Unsupported)?;
    let format = ty.activation_format();
    let is_quantized = format == ActivationFormat::Block32;
    let packed_row = if is_quantized { format.packed_row_bytes(k) } else { 0 };
    let wanted = places.outputs.end.next_multiple_of(64) + m * packed_row;
    if wanted > sram.row_bytes() {
        return Err(OutOfSram { wanted, free: sram.row_bytes() }.into());
    }
    let given = sram.split_off_columns(places.outputs.start / 4);
    let given = given.shared();
    let out = sram.split_off_columns(places.outputs.len().next_multiple_of(64) / 4);
    let mut out = out.columns(0..m * n).in_rows_of(4 * n);
    let mut packed = sram.split_off_columns(m * packed_row / 4);

    let chip = Chip::new(board);
    let high_water = Cell::new(0);
    let waits = Waits::default();
    let core = &mut Core::new(&chip, 0, Stack::new(sram.into_slice(), &high_water), &waits);
    let width = if layout == GemmLayout::Tn { m } else { k };
    let mut x = given.bytes(places.inputs.clone()).in_rows_of(4 * width);
    if is_quantized {
        let packing = chip.kernels.packing(format, k, m, 0);
        for (row, to) in packed.reborrow().into_slice().chunks_mut(packed_row).enumerate() {
            chip.kernels.pack(packing, bytemuck::cast_slice(x.row(row).as_slice()), to);
        }
        x = packed.shared().in_rows_of(packed_row);
    }
    let [w, scales] = places.weights.clone().map(|bytes| given.bytes(bytes));
    let w = w.in_rows_of(ty.row_bytes(if layout == GemmLayout::Nt { k } else { n }));

    let step = if layout == GemmLayout::Nt { x.stride() } else { size_of::<f32>() };
    let staging = Staging {
        activations: !engine.reads_parts(&x, step),
        weights: !engine.reads_parts(&w, 1),
        shared_rows: (layout == GemmLayout::Nt).then_some(m),
    };
    let blocking = Blocking { layout, ty, max: shape, staging };
    let blocking = blocking.fitted(&engine, core.stack.free_bytes());
    engine.engine.unpin_all();
    let outcome = Pipeline::run(core, &engine, blocking, |core, pipeline| {
        for columns in cut(n, blocking.max.n) {
            let mut out = out.split_off_columns(columns.len());
            for rows in cut(m, blocking.max.m) {
                let mut out = Some(out.split_off_rows(rows.len()));
                for terms in cut(k, blocking.max.k) {
                    let shape = Shape { m: rows.len(), n: columns.len(), k: terms.len() };
                    let span = ty.scale_span(columns.clone(), k);
                    let scales = scales.bytes(span.start as usize..span.end as usize);
                    let bytes = || ty.row_bytes(columns.start)..ty.row_bytes(columns.end);
                    let [x, w] = match layout {
                        GemmLayout::Nt => [x.rows(rows.clone()), w.rows(columns.clone())],
                        GemmLayout::Nn => [
                            x.rows(rows.clone()).columns(terms.clone()),
                            w.rows(terms).bytes(bytes()),
                        ],
                        _ => [
                            x.rows(terms.clone()).columns(rows.clone()),
                            w.rows(terms).bytes(bytes()),
                        ],
                    };
                    let epilogue = if out.is_some() { Epilogue::STORE } else { Epilogue::ADD };
                    let tile = Tile {
                        shape,
                        operands: [x, w, scales],
                        activations_id: None,
                        pinned: pinned.then(|| WeightKey::new(0, n, columns.start)),
                        destination: Destination { out: out.take(), epilogue, scale: 1.0 },
                    };
                    pipeline.push(core, tile)?;
                }
            }
        }
        Ok(())
    });
    engine.engine.unpin_all();
    Ok(outcome?)
}
