//! The MoE grouped GEMM: each expert's matrix times its own segment of rows.
//!
//! A decoded token meets several small matrices, so all that are present share one parallel-for.
//! Only when none is does the device wait, and then for the lowest: the host sends them in that
//! order.

use forebay_shared::device::Failure;
use forebay_shared::program::{
    Access, Epilogue, ExpertBias, ExpertKernel, ExpertMatMul, ExpertScale, ExpertSet, Tables,
};
use forebay_shared::weight::WeightType;
use heapless::Vec;

use super::segments::Offsets;
use crate::executor::operands::{Operands, Weight};
use crate::executor::ops::engine_gemm::{self, EngineGemm};
use crate::executor::ops::matmul::{Gemm, Packer};
use crate::executor::ops::matrix::Matrix;
use crate::executor::ops::rows::row_tiles;
use crate::executor::ops::vector::decode_row;
use crate::executor::pages::{HeldPage, HeldPages, PageRequest};
use crate::executor::parallel_for::Workers;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::memory::AreaMut;
use crate::memory::split::{ByColumnsInTurn, ByRows};

/// The most experts in one parallel-for.
const MAX_GROUP: usize = 16;

pub(in crate::executor) fn multiply(
    step: &mut Step<'_, '_>,
    op: &ExpertMatMul,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let stack @ Weight { record, ty } = operands.weight(op.stack)?;
    check_kernel(step, ty)?;
    let offsets = Offsets::of(step.workers, operands, op.segments)?;
    let packed = operands.read(op.packed).split_rows(offsets.choices);
    let mut out = operands.write(op.out).split_rows(offsets.choices);
    let all_slots = out.row_count();
    clear(step.workers, out.reborrow().rows(0..offsets.slots().start))?;
    clear(step.workers, out.reborrow().rows(offsets.slots().end..all_slots))?;

    let packer = Packer::new(step.workers, ty.activation_format(), record.columns as usize);
    let gemm = |workers: &Workers<'_>, expert: usize| {
        let rows = offsets.segment(expert);
        let packing = packer.of(rows.len());
        Gemm::new(workers, Matrix::new(stack, expert as u32), packing, packed.rows(rows))
    };
    let serial = step.workers.engine.number_rows(&packed);
    let engine_gemm = |expert: usize| {
        let rows = offsets.segment(expert);
        EngineGemm {
            matrix: Matrix::new(stack, expert as u32),
            serial: serial.after(rows.start),
            packed: packed.rows(rows),
            epilogue: Epilogue::STORE,
            scale: 1.0,
        }
    };
    let engine_rows = step.workers.engine.min_rows();
    let is_for_engine =
        |expert: usize| engine_rows.is_some_and(|min| offsets.segment(expert).len() >= min);
    let mut pending: ExpertSet = offsets.chosen();
    while let Some(lowest) = pending.iter().next() {
        // They all go to one unit.
        let mut group = Vec::<usize, MAX_GROUP>::new();
        let mut outputs = Vec::<_, MAX_GROUP>::new();
        let mut pages = HeldPages::new();
        // The slots after those in `outputs`.
        let mut rest = out.reborrow();
        for expert in pending.iter() {
            let wanted = Matrix::new(stack, expert as u32).pages();
            let belongs =
                group.first().is_none_or(|&it| is_for_engine(it) == is_for_engine(expert));
            if belongs && !group.is_full() && step.pages.try_acquire_all(wanted, &mut pages)? {
                let segment = offsets.segment(expert);
                rest.split_off_rows(segment.start - (all_slots - rest.row_count()));
                outputs.extend([rest.split_off_rows(segment.len())]);
                group.extend([expert]);
                pending.remove(expert);
            }
        }
        let first = offsets.segment(*group.first().unwrap_or(&lowest));
        let engine = step.workers.engine.for_rows(first.len());
        if group.is_empty() {
            let out = rest.rows(first);
            match engine {
                Some(engine) => engine_gemm::multiply(step, &engine, engine_gemm(lowest), out)?,
                None => gemm(step.workers, lowest).run(step, out)?,
            }
            pending.remove(lowest);
            continue;
        }
        if let Some(engine) = engine {
            let member = |index: usize| engine_gemm(group[index]);
            engine_gemm::multiply_group(step.workers, &engine, &member, &pages, &mut outputs)?;
        } else {
            let gemms: Vec<_, MAX_GROUP> = group.iter().map(|&it| gemm(step.workers, it)).collect();
            run_together(step.workers, &gemms, &pages, &mut outputs)?;
        }
        step.pages.release_run(&mut pages);
    }
    Ok(())
}

/// Nothing stands in for a matrix unit that cannot take the weights.
pub(super) fn check_kernel(step: &Step<'_, '_>, ty: WeightType) -> Result<(), Failure> {
    let wants_unit = step.input.experts().kernel == ExpertKernel::MATRIX;
    let has_unit = step.workers.engine.min_rows().is_some()
        || step.workers.chip().kernels.isa().has_matrix_unit_for(ty);
    if wants_unit && !has_unit { Err(Failure::NoMatrixUnit) } else { Ok(()) }
}

/// One parallel-for over the weight rows of all the matrices, as one range.
fn run_together(
    workers: &mut Workers<'_>,
    group: &[Gemm<'_>],
    pages: &[HeldPage<'_>],
    outputs: &mut [AreaMut<'_>],
) -> Result<(), Failure> {
    let rows = outputs[0].width();
    let pages_each = pages.len() / group.len();
    let multiple = group.iter().map(Gemm::row_multiple).max().unwrap_or(1);
    let tiles = Tiles::new(group.len() * rows).sized(multiple, rows).with_boundary(rows);
    workers.parallel_for(tiles, ByColumnsInTurn::new(outputs, rows), |core, tiles| {
        while let Some((tile, out)) = tiles.claim(core) {
            let index = tile.start / rows;
            let first = tile.start % rows;
            let pages = &pages[index * pages_each..][..pages_each];
            group[index].run_on_core(&mut core.frame(), pages, first..first + tile.len(), out)?;
        }
        Ok(())
    })
}

pub(super) fn clear(workers: &mut Workers<'_>, slots: AreaMut<'_>) -> Result<(), Failure> {
    if slots.row_count() == 0 {
        return Ok(());
    }
    let width = slots.width();
    workers.parallel_for(row_tiles(&slots), ByRows::new(slots), |core, tiles| {
        let zeros = core.stack.alloc(width)?;
        zeros.fill(0.0f32);
        tiles.for_each(core, |core, _, slot| core.store(slot, zeros))
    })
}

pub(in crate::executor) fn add_bias(
    step: &mut Step<'_, '_>,
    op: &ExpertBias,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let Weight { record, ty } = operands.weight(op.stack)?;
    let offsets = Offsets::of(step.workers, operands, op.segments)?;
    let mut all = operands.write(op.values).split_rows(offsets.choices);
    let width = all.width();
    for expert in offsets.chosen().iter() {
        let values = all.reborrow().rows(offsets.segment(expert));
        let wanted =
            PageRequest { page: record.page(expert as u32, 0), bytes: ty.row_bytes(width) as u64 };
        let page = step.pages.acquire(wanted, Access::Read)?;
        step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
            let kernels = core.kernels;
            let bias = decode_row(core, page.area(), ty, width)?;
            tiles.for_each(core, |core, _, row| {
                core.update(row, |row| kernels.add_scaled(row, bias, 1.0))
            })
        })?;
        step.pages.release(page);
    }
    Ok(())
}

pub(in crate::executor) fn scale(
    step: &mut Step<'_, '_>,
    op: &ExpertScale,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let offsets = Offsets::of(step.workers, operands, op.segments)?;
    let mut all = operands.write(op.values).split_rows(offsets.choices);
    for expert in offsets.chosen().iter() {
        let index = op.scales + op.segments.first + expert as u32;
        let scale = step.program.constant(index).ok_or(Failure::BadStep)?;
        let values = all.reborrow().rows(offsets.segment(expert));
        step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
            let kernels = core.kernels;
            tiles.for_each(core, |core, _, row| core.update(row, |row| kernels.scale(row, scale)))
        })?;
    }
    Ok(())
}
