//! Rotary position embedding.

use forebay_shared::device::Failure;
use forebay_shared::program::{Rope, RopeTable, Tables};

use super::rows::row_tiles;
use super::vector::Vector;
use crate::executor::step::{Operands, Step};

pub(super) fn table<'a>(
    step: &mut Step<'_, 'a>,
    op: &RopeTable,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let all = operands.area(op.out)?;
    let divisors = Vector::acquire_optional(step, operands, op.divisors)?;
    for run in step.input.runs() {
        let run = run?;
        let (out, program) = (all.rows(run.rows), &step.program);
        step.workers.parallel_for(row_tiles(out), &|core, tiles| {
            let frequencies = core.stack.alloc::<f32>(out.width() / 2)?;
            for (frequency, index) in frequencies.iter_mut().zip(op.frequencies..) {
                // The check has found the last of them, so none is missing.
                *frequency = program.constant(index).unwrap_or(f32::NAN);
            }
            if let Some(divisors) = divisors {
                let divisors = divisors.decode(core)?;
                frequencies.iter_mut().zip(divisors).for_each(|(value, by)| *value /= *by);
            }
            core.for_each(tiles, |core, row| {
                let position = (run.positions.start + row as u32) as f32;
                core.update(out.row(row), |row: &mut [f32]| {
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
    step.pages.release(divisors.map(|divisors| divisors.page).as_slice());
    Ok(())
}

pub(super) fn rotate<'a>(
    step: &mut Step<'_, 'a>,
    op: &Rope,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (values, table) = (operands.area(op.values)?, operands.area(op.table)?);
    step.workers.parallel_for(row_tiles(values), &|core, tiles| {
        let kernels = core.kernels;
        core.for_each(tiles, |core, row| {
            let (cosines, sines) = core.read(table.row(row))?.split_at(table.width() / 2);
            core.update(values.row(row), |row: &mut [f32]| {
                for head in row.chunks_exact_mut(op.head_dim as usize) {
                    kernels.rope(head, cosines, sines, op.interleaved == 1);
                }
            })
        })
    })
}
