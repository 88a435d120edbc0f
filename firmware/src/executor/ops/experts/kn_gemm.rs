//! The MoE grouped GEMM for experts stored `[K, N]`, one expert after the other.
//!
//! A row of a fused gate and up matrix holds a term of both, so one pass over its pages makes both.

use forebay_shared::device::Failure;
use forebay_shared::program::{ExpertKernel, ExpertMatMulKn, Function};

use super::grouped_gemm::clear;
use super::segments::Offsets;
use crate::executor::operands::Operands;
use crate::executor::ops::matrix::Matrix;
use crate::executor::ops::rows::row_tiles;
use crate::executor::ops::transposed::TransposedGemm;
use crate::executor::step::Step;
use crate::kernels::Activation;
use crate::memory::split::ByRows;

pub(in crate::executor) fn multiply_kn(
    step: &mut Step<'_, '_>,
    op: &ExpertMatMulKn,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    if step.input.experts().kernel == ExpertKernel::MATRIX {
        return Err(Failure::NoMatrixUnit);
    }
    let stack = operands.weight(op.stack)?;
    let offsets = Offsets::of(step.workers, operands, op.segments)?;
    let input = operands.read(op.input).split_rows(offsets.choices);
    let mut out = operands.write(op.out).split_rows(offsets.choices);
    let mut up = (op.up != op.out).then(|| operands.write(op.up).split_rows(offsets.choices));
    let all_slots = out.row_count();
    let width = out.width();
    clear(step.workers, out.reborrow().rows(0..offsets.slots().start))?;
    clear(step.workers, out.reborrow().rows(offsets.slots().end..all_slots))?;

    for expert in offsets.chosen().iter() {
        let matrix = Matrix::new(stack, expert as u32);
        let rows = offsets.segment(expert);
        let [first, second] = [0..width, width..2 * width].map(|columns| {
            TransposedGemm::new(step.workers, matrix, input.rows(rows.clone()), columns)
        });
        matrix.for_each_row_panel(step, |workers, panel| {
            first.add(workers, panel, out.reborrow().rows(rows.clone()))?;
            match &mut up {
                Some(up) => second.add(workers, panel, up.reborrow().rows(rows.clone())),
                None => Ok(()),
            }
        })?;
    }

    let Some(up) = up else { return Ok(()) };
    let ups = up.shared().rows(offsets.slots());
    let gates = out.rows(offsets.slots());
    let function =
        if op.function == Function::SILU { Activation::Silu } else { Activation::GeluTanh };
    step.workers.parallel_for(row_tiles(&gates), ByRows::new(gates), |core, tiles| {
        let kernels = core.kernels;
        tiles.for_each(core, |core, row, gate| {
            let up = core.read(ups.row(row))?;
            core.update(gate, |gate: &mut [f32]| kernels.gate(function, gate, up))
        })
    })
}
