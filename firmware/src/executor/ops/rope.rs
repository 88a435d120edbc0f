//! Rotary position embedding (RoPE): a step's table of cosines and sines, and the rotation by it.
//! Also the scaling of queries by their position, which some models add for long contexts.

use forebay_shared::device::Failure;
use forebay_shared::program::{GroupRopeTable, Rope, RopeTable, ScaleByPosition, Tables};

use super::rows::row_tiles;
use super::vector::Vector;
use crate::executor::branches::HAS_TREES;
use crate::executor::operands::Operands;
use crate::executor::step::Step;
use crate::memory::split::ByRows;

pub(super) fn group_table(
    step: &mut Step<'_, '_>,
    op: &GroupRopeTable,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    table(step, &op.table, operands, |position| position - position % op.ratio)
}

/// `rotated_as` gives the position whose angles a token gets, from its own.
pub(super) fn table(
    step: &mut Step<'_, '_>,
    op: &RopeTable,
    operands: &Operands<'_>,
    rotated_as: impl Fn(u32) -> u32 + Sync,
) -> Result<(), Failure> {
    let mut all = operands.write(op.out);
    let divisors = Vector::acquire_optional(step, operands, op.divisors)?;
    for run in step.input.runs() {
        let run = run?;
        let branches = step.input.branches(&run)?;
        let out = all.reborrow().rows(run.rows.start..run.branch_rows.end);
        let pairs = out.width() / 2;
        let program = &step.program;
        step.workers.parallel_for(row_tiles(&out), ByRows::new(out), |core, tiles| {
            let frequencies = core.stack.alloc::<f32>(pairs)?;
            for (frequency, index) in frequencies.iter_mut().zip(op.frequencies..) {
                // The check has found the last of them, so none is missing.
                *frequency = program.constant(index).unwrap_or(f32::NAN);
            }
            if let Some(divisors) = &divisors {
                let divisors = divisors.decode(core)?;
                frequencies.iter_mut().zip(divisors).for_each(|(value, by)| *value /= *by);
            }
            tiles.for_each(core, |core, row, out| {
                let position = match row.checked_sub(run.rows.len()) {
                    Some(branch) if HAS_TREES => branches.position(branch),
                    _ => run.positions.start + row as u32,
                };
                let position = rotated_as(position) as f32;
                core.update(out, |row: &mut [f32]| {
                    let (cosines, sines) = row.split_at_mut(frequencies.len());
                    for ((cosine, sine), frequency) in
                        cosines.iter_mut().zip(sines).zip(&*frequencies)
                    {
                        let (y, x) = libm::sincosf(position * frequency);
                        (*cosine, *sine) = (x * op.scale, y * op.scale);
                    }
                })
            })
        })?;
    }
    if let Some(divisors) = divisors {
        divisors.release(step);
    }
    Ok(())
}

/// Rotates the last values of each head if `TAIL`, and else the first.
pub(super) fn rotate<const TAIL: bool>(
    step: &mut Step<'_, '_>,
    op: &Rope,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let values = operands.write(op.values);
    let table = operands.read(op.table);
    step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
        let kernels = core.kernels;
        tiles.for_each(core, |core, row, values| {
            let (cosines, sines) = core.read(table.row(row))?.split_at(table.width() / 2);
            core.update(values, |row: &mut [f32]| {
                for head in row.chunks_exact_mut(op.head_dim as usize) {
                    let first = if TAIL { head.len() - table.width() } else { 0 };
                    kernels.rope(&mut head[first..], cosines, sines, op.interleaved == 1);
                }
            })
        })
    })
}

pub(super) fn scale_by_position(
    step: &mut Step<'_, '_>,
    op: &ScaleByPosition,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let mut all = operands.write(op.values);
    for run in step.input.runs() {
        let run = run?;
        let branches = step.input.branches(&run)?;
        let values = all.reborrow().rows(run.rows.start..run.branch_rows.end);
        step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
            let kernels = core.kernels;
            tiles.for_each(core, |core, row, values| {
                let position = match row.checked_sub(run.rows.len()) {
                    Some(branch) if HAS_TREES => branches.position(branch),
                    _ => run.positions.start + row as u32,
                };
                let factor = 1.0 + op.beta * libm::log1pf((position / op.period) as f32);
                core.update(values, |row: &mut [f32]| kernels.scale(row, factor))
            })
        })?;
    }
    Ok(())
}
