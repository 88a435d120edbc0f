//! Row-wise operations: embedding lookup, residual add, bias, scale, activation, soft cap, clamp,
//! and gathers of rows and columns.

use forebay_shared::device::Failure;
use forebay_shared::program::{
    Access, Activate, AddBias, CacheSync, Clamp, Combine, Extract, Function, Lookup, Scale, Select,
    SoftCap,
};
use forebay_shared::weight::WeightType;

use super::vector::{Vector, decode_row};
use crate::executor::epilogue::epilogue;
use crate::executor::input::member;
use crate::executor::operands::Operands;
use crate::executor::pages::HeldPages;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::kernels::Activation;
use crate::memory::Rect;
use crate::memory::split::ByRows;

/// Below this many values, waking a second core costs more than it saves.
const VALUES_PER_TILE: usize = 4096;

pub(super) fn row_tiles<A>(area: &Rect<A>) -> Tiles {
    Tiles::new(area.row_count()).sized(VALUES_PER_TILE.div_ceil(area.width()), usize::MAX)
}

pub(super) fn lookup(
    step: &mut Step<'_, '_>,
    op: &Lookup,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let ty = WeightType::from_code(op.type_code).ok_or(Failure::BadStep)?;
    let mut all = operands.write(op.out);
    let set = operands.page_set()?;
    let mut done = 0;
    while done < all.row_count() {
        let wanted = (done..all.row_count()).map(|row| member(&set, row as u32));
        let mut pages = HeldPages::new();
        step.pages.acquire_run(wanted, 1, Access::Read, &mut pages)?;
        let out = all.reborrow().rows(done..done + pages.len());
        step.workers.parallel_for(row_tiles(&out), ByRows::new(out), |core, tiles| {
            tiles.for_each(core, |core, row, out| {
                let values = decode_row(core, pages[row].area(), ty, out.width())?;
                epilogue(core, out, values, op.merge, op.scale)
            })
        })?;
        done += pages.len();
        step.pages.release_run(&mut pages);
    }
    Ok(())
}

pub(super) fn combine(
    step: &mut Step<'_, '_>,
    op: &Combine,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let input = operands.read(op.input);
    let out = operands.write(op.out);
    step.workers.parallel_for(row_tiles(&out), ByRows::new(out), |core, tiles| {
        tiles.for_each(core, |core, row, out| {
            let values = core.load(input.row(row))?;
            epilogue(core, out, values, op.merge, op.scale)
        })
    })
}

pub(super) fn add_bias(
    step: &mut Step<'_, '_>,
    op: &AddBias,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let values = operands.write(op.values);
    let bias = Vector::acquire(step, operands, op.bias)?;
    step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
        let kernels = core.kernels;
        let bias = bias.decode(core)?;
        tiles.for_each(core, |core, _, row| {
            core.update(row, |row| kernels.add_scaled(row, bias, 1.0))
        })
    })?;
    bias.release(step);
    Ok(())
}

pub(super) fn activate(
    step: &mut Step<'_, '_>,
    op: &Activate,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let values = operands.write(op.values);
    let function = match op.function {
        Function::SILU => Activation::Silu,
        Function::GELU => Activation::GeluTanh,
        _ => Activation::Sigmoid,
    };
    step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
        let kernels = core.kernels;
        tiles.for_each(core, |core, _, row| core.update(row, |row| kernels.activate(function, row)))
    })
}

pub(super) fn scale(
    step: &mut Step<'_, '_>,
    op: &Scale,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let values = operands.write(op.values);
    let factor = Vector::acquire(step, operands, op.factor)?;
    step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
        let kernels = core.kernels;
        let factor = factor.decode(core)?[0];
        tiles.for_each(core, |core, _, row| core.update(row, |row| kernels.scale(row, factor)))
    })?;
    factor.release(step);
    Ok(())
}

pub(super) fn soft_cap(
    step: &mut Step<'_, '_>,
    op: &SoftCap,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let values = operands.write(op.values);
    let width = values.width();
    step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
        let kernels = core.kernels;
        tiles.for_each(core, |core, _, mut row| {
            (0..width).step_by(SoftCap::TILE_COLUMNS).try_for_each(|first| {
                let some = row.reborrow().columns(first..width.min(first + SoftCap::TILE_COLUMNS));
                core.update(some, |some| kernels.soft_cap(some, op.cap))
            })
        })
    })
}

pub(super) fn clamp(
    step: &mut Step<'_, '_>,
    op: &Clamp,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let values = operands.write(op.values);
    step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
        let kernels = core.kernels;
        tiles.for_each(core, |core, _, row| {
            core.update(row, |row| kernels.clamp(row, op.min, op.max))
        })
    })
}

pub(super) fn extract(
    step: &mut Step<'_, '_>,
    op: &Extract,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let input = operands.read(op.input);
    let out = operands.write(op.out);
    let group = input.width() / op.groups as usize;
    let part = out.width() / op.groups as usize;
    step.workers.parallel_for(row_tiles(&out), ByRows::new(out), |core, tiles| {
        tiles.for_each(core, |core, row, out| {
            let groups = core.read::<f32>(input.row(row))?.chunks_exact(group);
            core.update(out, |out: &mut [f32]| {
                for (out, group) in out.chunks_exact_mut(part).zip(groups) {
                    out.copy_from_slice(&group[op.first as usize..][..part]);
                }
            })
        })
    })
}

pub(super) fn select(
    step: &mut Step<'_, '_>,
    op: &Select,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let input = operands.read(op.input);
    let mut out = operands.write(op.out);
    (0..out.row_count()).try_for_each(|row| {
        let source = input.row(step.input.output(row)?);
        step.workers.run_serial(|core| {
            let values: &[u8] = core.read(source)?;
            core.store(out.reborrow().row(row), values)
        })
    })
}

/// Cache maintenance for a buffer that the host reads or has written.
pub(super) fn sync_cache(step: &Step<'_, '_>, op: &CacheSync, operands: &Operands<'_>) {
    let board = step.pages.board;
    let addresses = operands.write(op.values).addresses();
    if op.to_host == 1 { board.clean(addresses) } else { board.invalidate(addresses) }
}
