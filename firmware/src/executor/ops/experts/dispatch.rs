//! The way into slots, between their two products, and out of them.
//!
//! A slot is packed as suits the height of its own segment, since that is what its product meets.

use forebay_shared::device::Failure;
use forebay_shared::program::{Dispatch, ExpertGate, Function, Gating, Mix};
use forebay_shared::weight::ActivationFormat;

use super::segments::{Offsets, Routes};
use crate::executor::ops::epilogue::epilogue;
use crate::executor::ops::matmul::Packer;
use crate::executor::ops::norm::HeldNorm;
use crate::executor::ops::rows::row_tiles;
use crate::executor::step::{Operands, Step};
use crate::kernels::{Activation, Kernels};

pub(in crate::executor) fn dispatch<'a>(
    step: &mut Step<'_, 'a>,
    op: &Dispatch,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let format = ActivationFormat::from_code(op.format_code).ok_or(Failure::BadStep)?;
    let offsets = Offsets::count(step.workers, operands, op.segments)?;
    let (input, out) = (operands.area(op.input)?, offsets.routes.choice_slots(operands, op.out)?);
    let packer = Packer::new(step.workers, format, input.width());
    let norm =
        op.norm.weight.get().map(|_| HeldNorm::acquire(step, operands, op.norm)).transpose()?;
    step.workers.parallel_for(row_tiles(input), &|core, tiles| {
        let norm = norm.as_ref().map(|norm| norm.decode(core)).transpose()?;
        core.for_each(tiles, |core, row| {
            let (kernels, values) = (core.kernels, core.load(input.row(row))?);
            norm.iter().for_each(|norm| norm.apply(values));
            for choice in offsets.routes.of_row(core, row)? {
                if let Some(segment) = offsets.of_choice(&choice) {
                    let (slot, packing) = (choice.slot as usize, packer.of(segment.len()));
                    core.update(out.row(slot), |out| kernels.pack(packing, values, out))?;
                }
            }
            Ok(())
        })
    })?;
    if let Some(norm) = norm {
        norm.release(step);
    }
    Ok(())
}

pub(in crate::executor) fn gate<'a>(
    step: &mut Step<'_, 'a>,
    op: &ExpertGate,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let format = ActivationFormat::from_code(op.format_code).ok_or(Failure::BadStep)?;
    let offsets = Offsets::count(step.workers, operands, op.segments)?;
    let slots =
        |view| Ok::<_, Failure>(offsets.routes.choice_slots(operands, view)?.rows(offsets.slots()));
    let (gates, ups, out) = (slots(op.gate)?, slots(op.up)?, slots(op.out)?);
    let is_interleaved = op.gate == op.up;
    let width = gates.width() >> usize::from(is_interleaved);
    let packer = Packer::new(step.workers, format, width);
    step.workers.parallel_for(row_tiles(gates), &|core, tiles| {
        core.for_each(tiles, |core, row| {
            let (kernels, gate) = (core.kernels, core.load(gates.row(row))?);
            let up = if is_interleaved {
                let up = core.stack.alloc(width)?;
                (0..width).for_each(|at| (gate[at], up[at]) = (gate[2 * at], gate[2 * at + 1]));
                up
            } else {
                core.load(ups.row(row))?
            };
            let gate = &mut gate[..width];
            apply(kernels, op.gating, gate, up);
            let packing = packer.of(offsets.around(offsets.slots().start + row).len());
            core.update(out.row(row), |out| kernels.pack(packing, gate, out))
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

pub(in crate::executor) fn mix<'a>(
    step: &mut Step<'_, 'a>,
    op: &Mix,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let routes = Routes(operands.area(op.routes)?);
    let (parts, out) = (routes.choice_slots(operands, op.parts)?, operands.area(op.out)?);
    routes.for_each_row(step.workers, row_tiles(out), &|core, row, choices| {
        let sum = core.stack.alloc(out.width())?;
        sum.fill(0.0);
        for choice in choices {
            let mut core = core.frame();
            let part = core.read(parts.row(choice.slot as usize))?;
            core.kernels.add_scaled(sum, part, choice.weight);
        }
        epilogue(core, out.row(row), sum, op.merge, op.scale)
    })
}

/// Keeps a NaN, as `clamp` does, but has no panic that would pull float formatting into the image.
fn at_most(value: f32, limit: f32) -> f32 {
    if value > limit { limit } else { value }
}
