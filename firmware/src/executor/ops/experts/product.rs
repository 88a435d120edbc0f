//! The segmented product: each expert's matrix times its own rows.
//!
//! A decoded token meets several small matrices, so all that are present share one job. Only when
//! none is does the device wait, and then for the lowest: the host sends them in that order.

use forebay_shared::device::Failure;
use forebay_shared::program::{ExpertBias, ExpertKernel, ExpertMatMul, ExpertSet, Merge};
use forebay_shared::weight::WeightType;
use heapless::Vec;

use super::segments::Offsets;
use crate::executor::ops::matmul::{Packer, Product};
use crate::executor::ops::matrix::Matrix;
use crate::executor::ops::rows::row_tiles;
use crate::executor::ops::vector::decode_row;
use crate::executor::pages::HeldPages;
use crate::executor::step::{Operands, Step};
use crate::executor::team::Team;
use crate::executor::tiles::Tiles;
use crate::memory::Area;

/// The most experts in one job.
const MAX_BATCH: usize = 16;

pub(in crate::executor) fn multiply<'a>(
    step: &mut Step<'_, 'a>,
    op: &ExpertMatMul,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let stack @ (record, ty) = operands.weight(op.stack)?;
    check_kernel(step, ty)?;
    let offsets = Offsets::count(step.team, operands, op.segments)?;
    let packed = offsets.routes.slots(operands, op.packed)?;
    let out = offsets.routes.slots(operands, op.out)?;
    clear(step.team, out.rows(0..offsets.slots().start))?;
    clear(step.team, out.rows(offsets.slots().end..out.row_count()))?;

    let packer = Packer::new(step.team, ty.activation_format(), record.columns as usize);
    let product = |team: &Team<'_>, expert: usize| {
        let (matrix, rows) = (Matrix::new(stack, expert as u32), offsets.segment(expert));
        let (packing, operands) =
            (packer.of(rows.len()), [packed, out].map(|all| all.rows(rows.clone())));
        Product::new(team, matrix, packing, operands, (Merge::STORE, 1.0))
    };
    let mut pending: ExpertSet = offsets.chosen();
    while let Some(lowest) = pending.iter().next() {
        let (mut batch, mut pages) = (Vec::<Product<'a>, MAX_BATCH>::new(), HeldPages::new());
        for expert in pending.iter() {
            let wanted = Matrix::new(stack, expert as u32).pages();
            if !batch.is_full() && step.pages.take_all_if_present(wanted, &mut pages)? {
                batch.extend([product(step.team, expert)]);
                pending.remove(expert);
            }
        }
        if batch.is_empty() {
            product(step.team, lowest).run(step)?;
            pending.remove(lowest);
        } else {
            run_together(step.team, &batch, &pages, record.rows as usize)?;
            step.pages.release(&pages);
        }
    }
    Ok(())
}

/// Nothing stands in for a matrix unit that cannot take the weights.
pub(super) fn check_kernel(step: &Step<'_, '_>, ty: WeightType) -> Result<(), Failure> {
    let wants_unit = step.input.experts().kernel == ExpertKernel::MATRIX;
    let has_unit = step.team.chip().kernels.isa().has_matrix_unit_for(ty);
    if wants_unit && !has_unit { Err(Failure::NoMatrixUnit) } else { Ok(()) }
}

/// Shares out the rows of all the matrices, each `rows` high, as one range.
fn run_together<'a>(
    team: &mut Team<'_>,
    batch: &[Product<'a>],
    pages: &HeldPages<'a>,
    rows: usize,
) -> Result<(), Failure> {
    let pages_each = pages.len() / batch.len();
    let multiple = batch.iter().map(Product::row_multiple).max().unwrap_or(1);
    let shares = Tiles::new(batch.len() * rows).sized(multiple, rows).fenced(rows);
    team.run(shares, &|core, shares| {
        while let Some(share) = core.claim(shares) {
            let (index, first) = (share.start / rows, share.start % rows);
            let pages = &pages[index * pages_each..][..pages_each];
            batch[index].run_alone(&mut core.frame(), pages, first..first + share.len())?;
        }
        Ok(())
    })
}

fn clear(team: &mut Team<'_>, slots: Area<'_>) -> Result<(), Failure> {
    if slots.row_count() == 0 {
        return Ok(());
    }
    team.run(row_tiles(slots), &|core, tiles| {
        let zeros = core.stack.take(slots.width())?;
        zeros.fill(0.0f32);
        core.for_each(tiles, |core, row| {
            core.store(slots.row(row), zeros);
            Ok(())
        })
    })
}

pub(in crate::executor) fn add_bias<'a>(
    step: &mut Step<'_, 'a>,
    op: &ExpertBias,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (record, ty) = operands.weight(op.stack)?;
    let offsets = Offsets::count(step.team, operands, op.segments)?;
    let all = offsets.routes.slots(operands, op.values)?;
    for expert in offsets.chosen().iter() {
        let values = all.rows(offsets.segment(expert));
        let page =
            step.pages.take((record.page(expert as u32, 0), ty.row_bytes(all.width()) as u64))?;
        step.team.run(row_tiles(values), &|core, tiles| {
            let (kernels, bias) = (core.kernels, decode_row(core, page.area, ty, all.width())?);
            core.for_each(tiles, |core, row| {
                core.update(values.row(row), |row| kernels.add_scaled(row, bias, 1.0))
            })
        })?;
        step.pages.release(&[page]);
    }
    Ok(())
}
