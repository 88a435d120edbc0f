//! A short causal convolution, whose last inputs are a recurrent state of fixed size.
//!
//! Each row needs those before it, so a tile is a run of columns.

use forebay_shared::device::Failure;
use forebay_shared::program::Convolve;

use super::recurrent::advance_state;
use super::vector::Vector;
use crate::executor::step::{Operands, Step};
use crate::executor::tiles::Tiles;

pub(super) fn convolve<'a>(
    step: &mut Step<'_, 'a>,
    op: &Convolve,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (values, states) = (operands.area(op.values)?, operands.page_set()?);
    let stored = Vector::acquire(step, operands, op.taps)?;
    let count = 1 + states.page_bytes as usize / values.row_bytes();
    advance_state(step, &states, |workers, state, rows| {
        let tiles =
            Tiles::new(values.width()).sized(Convolve::TILE_COLUMNS, Convolve::TILE_COLUMNS);
        workers.parallel_for(tiles, &|core, tiles| {
            while let Some(columns) = core.claim(tiles) {
                let (mut core, width) = (core.frame(), columns.len());
                // The file has each column's taps together, and the kernel wants a row for each age.
                let by_column =
                    stored.decode_part(&mut core, columns.start * count..columns.end * count)?;
                let taps = core.stack.alloc::<f32>(by_column.len())?;
                for (age, taps) in taps.chunks_exact_mut(width).enumerate() {
                    let of_age = by_column[age..].iter().step_by(count);
                    taps.iter_mut().zip(of_age).for_each(|(to, tap)| *to = *tap);
                }
                let state = state.in_rows_of(values.row_bytes()).columns(columns.clone());
                let (kernels, history) = (core.kernels, core.load::<f32>(state)?);
                for row in rows.clone() {
                    let row = values.row(row).columns(columns.clone());
                    core.update(row, |row| kernels.convolve(row, history, taps))?;
                }
                core.store(state, history);
            }
            Ok(())
        })
    })?;
    step.pages.release(&[stored.page]);
    Ok(())
}
