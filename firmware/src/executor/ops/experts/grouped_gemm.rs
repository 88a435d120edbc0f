//! The segmented product: each expert's matrix times its own rows.
//!
//! A decoded token meets several small matrices, so all that are present share one job. Only when
//! none is does the device wait, and then for the lowest: the host sends them in that order.

use forebay_shared::device::Failure;
use forebay_shared::program::{Epilogue, ExpertBias, ExpertKernel, ExpertMatMul, ExpertSet};
use forebay_shared::weight::WeightType;
use heapless::Vec;

use super::segments::Offsets;
use crate::executor::ops::matmul::{Gemm, Packer};
use crate::executor::ops::matrix::Matrix;
use crate::executor::ops::rows::row_tiles;
use crate::executor::ops::vector::decode_row;
use crate::executor::pages::HeldPages;
use crate::executor::parallel_for::Workers;
use crate::executor::step::{Operands, Step};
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
    let offsets = Offsets::count(step.workers, operands, op.segments)?;
    let packed = offsets.routes.choice_slots(operands, op.packed)?;
    let out = offsets.routes.choice_slots(operands, op.out)?;
    clear(step.workers, out.rows(0..offsets.slots().start))?;
    clear(step.workers, out.rows(offsets.slots().end..out.row_count()))?;

    let packer = Packer::new(step.workers, ty.activation_format(), record.columns as usize);
    let gemm = |workers: &Workers<'_>, expert: usize| {
        let (matrix, rows) = (Matrix::new(stack, expert as u32), offsets.segment(expert));
        let (packing, operands) =
            (packer.of(rows.len()), [packed, out].map(|all| all.rows(rows.clone())));
        Gemm::new(workers, matrix, packing, operands, (Epilogue::STORE, 1.0))
    };
    let mut pending: ExpertSet = offsets.chosen();
    while let Some(lowest) = pending.iter().next() {
        let (mut batch, mut pages) = (Vec::<Gemm<'a>, MAX_BATCH>::new(), HeldPages::new());
        for expert in pending.iter() {
            let wanted = Matrix::new(stack, expert as u32).pages();
            if !batch.is_full() && step.pages.try_acquire_all(wanted, &mut pages)? {
                batch.extend([gemm(step.workers, expert)]);
                pending.remove(expert);
            }
        }
        if batch.is_empty() {
            gemm(step.workers, lowest).run(step)?;
            pending.remove(lowest);
        } else {
            run_together(step.workers, &batch, &pages, record.rows as usize)?;
            step.pages.release(&pages);
        }
    }
    Ok(())
}

/// Nothing stands in for a matrix unit that cannot take the weights.
pub(super) fn check_kernel(step: &Step<'_, '_>, ty: WeightType) -> Result<(), Failure> {
    let wants_unit = step.input.experts().kernel == ExpertKernel::MATRIX;
    let has_unit = step.workers.chip().kernels.isa().has_matrix_unit_for(ty);
    if wants_unit && !has_unit { Err(Failure::NoMatrixUnit) } else { Ok(()) }
}

/// Shares out the rows of all the matrices, each `rows` high, as one range.
fn run_together<'a>(
    workers: &mut Workers<'_>,
    batch: &[Gemm<'a>],
    pages: &HeldPages<'a>,
    rows: usize,
) -> Result<(), Failure> {
    let pages_each = pages.len() / batch.len();
    let multiple = batch.iter().map(Gemm::row_multiple).max().unwrap_or(1);
    let shares = Tiles::new(batch.len() * rows).sized(multiple, rows).with_boundary(rows);
    workers.parallel_for(shares, &|core, shares| {
        while let Some(share) = core.claim(shares) {
            let (index, first) = (share.start / rows, share.start % rows);
            let pages = &pages[index * pages_each..][..pages_each];
            batch[index].run_alone(&mut core.frame(), pages, first..first + share.len())?;
        }
        Ok(())
    })
}

fn clear(workers: &mut Workers<'_>, slots: Area<'_>) -> Result<(), Failure> {
    if slots.row_count() == 0 {
        return Ok(());
    }
    workers.parallel_for(row_tiles(slots), &|core, tiles| {
        let zeros = core.stack.alloc(slots.width())?;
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
    let offsets = Offsets::count(step.workers, operands, op.segments)?;
    let all = offsets.routes.choice_slots(operands, op.values)?;
    for expert in offsets.chosen().iter() {
        let values = all.rows(offsets.segment(expert));
        let page = step
            .pages
            .acquire((record.page(expert as u32, 0), ty.row_bytes(all.width()) as u64))?;
        step.workers.parallel_for(row_tiles(values), &|core, tiles| {
            let (kernels, bias) = (core.kernels, decode_row(core, page.area, ty, all.width())?);
            core.for_each(tiles, |core, row| {
                core.update(values.row(row), |row| kernels.add_scaled(row, bias, 1.0))
            })
        })?;
        step.pages.release(&[page]);
    }
    Ok(())
}
