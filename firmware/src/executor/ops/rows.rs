//! The operations that treat each row alone, value by value.

use forebay_shared::device::Failure;
use forebay_shared::program::{Activate, AddBias, Combine, Extract, Function, Lookup, Select};
use forebay_shared::weight::WeightType;

use super::epilogue::epilogue;
use super::vector::{Vector, decode_row};
use crate::executor::step::{Operands, Step, member};
use crate::executor::tiles::Tiles;
use crate::kernels::Activation;
use crate::memory::Area;

/// Below this many values, waking a second core costs more than it saves.
const VALUES_PER_TILE: usize = 4096;

pub(super) fn row_tiles(area: Area<'_>) -> Tiles {
    Tiles::new(area.row_count()).sized(VALUES_PER_TILE.div_ceil(area.width()), usize::MAX)
}

pub(super) fn lookup<'a>(
    step: &mut Step<'_, 'a>,
    op: &Lookup,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let ty = WeightType::from_code(op.type_code).ok_or(Failure::BadStep)?;
    let (all, set) = (operands.area(op.out)?, operands.page_set()?);
    let mut done = 0;
    while done < all.row_count() {
        let wanted = (done..all.row_count()).map(|row| member(&set, row as u32));
        let pages = step.pages.acquire_run(wanted, 1)?;
        let out = all.rows(done..done + pages.len());
        step.workers.parallel_for(row_tiles(out), &|core, tiles| {
            core.for_each(tiles, |core, row| {
                let values = decode_row(core, pages[row].area, ty, out.width())?;
                epilogue(core, out.row(row), values, op.merge, op.scale)
            })
        })?;
        step.pages.release(&pages);
        done += pages.len();
    }
    Ok(())
}

pub(super) fn combine<'a>(
    step: &mut Step<'_, 'a>,
    op: &Combine,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (input, out) = (operands.area(op.input)?, operands.area(op.out)?);
    step.workers.parallel_for(row_tiles(out), &|core, tiles| {
        core.for_each(tiles, |core, row| {
            let values = core.load(input.row(row))?;
            epilogue(core, out.row(row), values, op.merge, op.scale)
        })
    })
}

pub(super) fn add_bias<'a>(
    step: &mut Step<'_, 'a>,
    op: &AddBias,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let values = operands.area(op.values)?;
    let bias = Vector::acquire(step, operands, op.bias)?;
    step.workers.parallel_for(row_tiles(values), &|core, tiles| {
        let (kernels, bias) = (core.kernels, bias.decode(core)?);
        core.for_each(tiles, |core, row| {
            core.update(values.row(row), |row| kernels.add_scaled(row, bias, 1.0))
        })
    })?;
    step.pages.release(&[bias.page]);
    Ok(())
}

pub(super) fn activate<'a>(
    step: &mut Step<'_, 'a>,
    op: &Activate,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let values = operands.area(op.values)?;
    let function = match op.function {
        Function::SILU => Activation::Silu,
        Function::GELU => Activation::GeluTanh,
        _ => Activation::Sigmoid,
    };
    step.workers.parallel_for(row_tiles(values), &|core, tiles| {
        let kernels = core.kernels;
        core.for_each(tiles, |core, row| {
            core.update(values.row(row), |row| kernels.activate(function, row))
        })
    })
}

pub(super) fn extract<'a>(
    step: &mut Step<'_, 'a>,
    op: &Extract,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (input, out) = (operands.area(op.input)?, operands.area(op.out)?);
    let [group, part] = [input, out].map(|area| area.width() / op.groups as usize);
    step.workers.parallel_for(row_tiles(out), &|core, tiles| {
        core.for_each(tiles, |core, row| {
            let groups = core.read::<f32>(input.row(row))?.chunks_exact(group);
            core.update(out.row(row), |out: &mut [f32]| {
                for (out, group) in out.chunks_exact_mut(part).zip(groups) {
                    out.copy_from_slice(&group[op.first as usize..][..part]);
                }
            })
        })
    })
}

pub(super) fn select<'a>(
    step: &mut Step<'_, 'a>,
    op: &Select,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (input, out) = (operands.area(op.input)?, operands.area(op.out)?);
    (0..out.row_count()).try_for_each(|row| {
        let source = input.row(step.input.output(row)?);
        step.workers.run_serial(|core| {
            let values: &[u8] = core.read(source)?;
            core.store(out.row(row), values);
            Ok(())
        })
    })
}
