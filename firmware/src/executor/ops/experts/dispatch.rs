//! MoE dispatch and combine: rows into their choice slots, the gate between an expert's two GEMMs,
//! and the weighted sum back into rows.
//!
//! A choice slot is packed as suits the height of its own segment, since that is its GEMM's height.

use forebay_shared::device::Failure;
use forebay_shared::program::{Dispatch, ExpertGate, Function, Gating, Mix};
use forebay_shared::weight::ActivationFormat;

use super::by_slots::BySlots;
use super::segments::{Offsets, Routes};
use crate::executor::epilogue::epilogue;
use crate::executor::operands::Operands;
use crate::executor::ops::matmul::Packer;
use crate::executor::ops::norm::HeldNorm;
use crate::executor::ops::rows::row_tiles;
use crate::executor::parallel_for::IS_FOR_MANY_CORES;
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::kernels::{Activation, Kernels};
use crate::memory::AreaMut;
use crate::memory::split::ByRows;
use crate::work_counter::Work;

pub(in crate::executor) fn dispatch(
    step: &mut Step<'_, '_>,
    op: &Dispatch,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let format = ActivationFormat::from_code(op.format_code).ok_or(Failure::BadStep)?;
    let routes = Routes(operands.read(op.segments.routes));
    let offsets = Offsets::count(step.workers, routes, op.segments)?;
    let input = operands.read(op.input);
    let out = BySlots::new(step.workers, routes, &offsets, [operands.write(op.out)])?;
    let packer = Packer::new(step.workers, format, input.width());
    let norm =
        op.norm.weight.get().map(|_| HeldNorm::acquire(step, operands, op.norm)).transpose()?;
    step.workers.parallel_for(row_tiles(&input), out, |core, tiles| {
        let norm = norm.as_ref().map(|norm| norm.decode(core)).transpose()?;
        tiles.for_each(core, |core, row, slots| {
            let values = core.load(input.row(row))?;
            norm.iter().for_each(|norm| norm.apply(values));
            // In decode all segments are as high, so the row is packed once and then copied.
            let mut packed: Option<(usize, AreaMut<'_>)> = None;
            slots.for_each(core, |core, _, segment, [mut out]| {
                if let Some((_, earlier)) = packed.as_ref().filter(|it| it.0 == segment.len()) {
                    return core.store(out, earlier.shared().as_slice());
                }
                core.update(out.reborrow(), |out| packer.pack(segment.len(), values, out))?;
                packed = (IS_FOR_MANY_CORES && !core.chip.staged).then_some((segment.len(), out));
                Ok(())
            })
        })
    })?;
    if let Some(norm) = norm {
        norm.release(step);
    }
    Ok(())
}

pub(in crate::executor) fn gate(
    step: &mut Step<'_, '_>,
    op: &ExpertGate,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let format = ActivationFormat::from_code(op.format_code).ok_or(Failure::BadStep)?;
    let offsets = Offsets::of(step.workers, operands, op.segments)?;
    let gates = operands.read(op.gate).split_rows(offsets.choices).rows(offsets.slots());
    let ups = operands.read(op.up).split_rows(offsets.choices).rows(offsets.slots());
    let out = operands.write(op.out).split_rows(offsets.choices).rows(offsets.slots());
    let is_interleaved = op.gate == op.up;
    let width = gates.width() >> usize::from(is_interleaved);
    let packer = Packer::new(step.workers, format, width);
    let mut tiles = row_tiles(&gates);
    if IS_FOR_MANY_CORES && tiles.can_be_shared() {
        // Once the barrier is paid for, a few rows are best shared out singly.
        tiles = Tiles::new(gates.row_count());
    }
    step.workers.parallel_for(tiles, ByRows::new(out), |core, tiles| {
        tiles.for_each(core, |core, row, out| {
            let kernels = core.kernels;
            let gate = core.load(gates.row(row))?;
            let up = if is_interleaved {
                let up = core.stack.alloc(width)?;
                (0..width).for_each(|at| (gate[at], up[at]) = (gate[2 * at], gate[2 * at + 1]));
                up
            } else {
                core.load(ups.row(row))?
            };
            let gate = &mut gate[..width];
            apply(kernels, op.gating, gate, up);
            core.count(Work::Transformed(width));
            let segment = offsets.around(offsets.slots().start + row);
            core.update(out, |out| packer.pack(segment.len(), gate, out))
        })
    })
}

/// Leaves the result in `gate`.
fn apply(kernels: Kernels, gating: Gating, gate: &mut [f32], up: &mut [f32]) {
    let Gating { function, limit, slope, up_offset } = gating;
    if gating != Gating::plain(function) {
        for (gate, up) in gate.iter_mut().zip(&mut *up) {
            *gate = at_most(*gate, limit) * slope;
            *up = (-at_most(-at_most(*up, limit), limit) + up_offset) / slope;
        }
    }
    let function = if function == Function::SILU { Activation::Silu } else { Activation::GeluTanh };
    kernels.gate(function, gate, up);
}

pub(in crate::executor) fn mix(
    step: &mut Step<'_, '_>,
    op: &Mix,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let routes = Routes(operands.read(op.routes));
    let parts = operands.read(op.parts).split_rows(routes.choices());
    let out = operands.write(op.out);
    routes.for_each_row(step.workers, row_tiles(&out), out, &|core, _, choices, out| {
        let sum = core.stack.alloc(out.width())?;
        sum.fill(0.0);
        for choice in choices {
            let mut core = core.frame();
            let part = core.read(parts.row(choice.slot as usize))?;
            core.kernels.add_scaled(sum, part, choice.weight);
        }
        epilogue(core, out, sum, op.merge, op.scale)
    })
}

/// Keeps a NaN and an infinity, so that they reach the logits. Unlike `clamp` it has no panic, which
/// would pull float formatting into the image.
fn at_most(value: f32, limit: f32) -> f32 {
    if (value > limit) & (value != f32::INFINITY) { limit } else { value }
}
