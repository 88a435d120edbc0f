//! A short causal depthwise convolution (conv1d), whose last inputs are recurrent state.
//!
//! Each row needs those before it, so a tile is a range of columns. With a dilation of `d` the
//! positions form `d` interleaved sequences, each with a history of its own.

use forebay_shared::device::Failure;
use forebay_shared::program::{Convolve, DilatedConvolve};

use super::recurrent::advance_state;
use super::vector::Vector;
use crate::executor::operands::Operands;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::memory::split::ByColumns;

pub(super) fn convolve(
    step: &mut Step<'_, '_>,
    op: &Convolve,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    run::<false>(step, op, 1, operands)
}

pub(super) fn dilated(
    step: &mut Step<'_, '_>,
    op: &DilatedConvolve,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    run::<true>(step, &op.convolve, op.dilation as usize, operands)
}

/// The constant keeps dilation out of an image that has only the plain convolution.
fn run<const IS_DILATED: bool>(
    step: &mut Step<'_, '_>,
    op: &Convolve,
    dilation: usize,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let mut values = operands.write(op.values);
    let states = operands.page_set()?;
    let stored = Vector::acquire(step, operands, op.taps)?;
    let count = 1 + states.page_bytes as usize / dilation / values.row_bytes();
    advance_state(step, &states, |workers, state, rows| {
        let tiles =
            Tiles::new(values.width()).sized(Convolve::TILE_COLUMNS, Convolve::TILE_COLUMNS);
        let state = ByColumns::new(state.in_rows_of(values.row_bytes()));
        let values = ByColumns::new(values.reborrow().rows(rows));
        workers.parallel_for(tiles, (state, values), |core, tiles| {
            while let Some((columns, (state, mut values))) = tiles.claim(core) {
                let mut core = core.frame();
                // The file has each column's taps together, and the kernel wants a row for each age.
                let by_column =
                    stored.decode_part(&mut core, columns.start * count..columns.end * count)?;
                let taps = core.stack.alloc::<f32>(by_column.len())?;
                for (age, taps) in taps.chunks_exact_mut(columns.len()).enumerate() {
                    let of_age = by_column[age..].iter().step_by(count);
                    taps.iter_mut().zip(of_age).for_each(|(to, tap)| *to = *tap);
                }
                let kernels = core.kernels;
                let history = core.load::<f32>(state.shared())?;
                let each = (count - 1) * columns.len();
                for row in 0..values.row_count() {
                    let own = match IS_DILATED {
                        true => &mut history[row % dilation * each..][..each],
                        false => &mut *history,
                    };
                    let row = values.reborrow().row(row);
                    core.update(row, |row| kernels.convolve(row, own, taps))?;
                }
                if IS_DILATED {
                    history.rotate_left(values.row_count() % dilation * each);
                }
                core.store(state, history)?;
            }
            Ok(())
        })
    })?;
    stored.release(step);
    Ok(())
}
