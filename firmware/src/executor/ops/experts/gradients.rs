//! The elementwise parts of an MoE backward pass, the router's gradient, and the SGD step.
//!
//! Every gradient is linear in the weight of its choice, so choice slots carry theirs unweighted.
//! The weight comes in at the end: with the other factor of a weight's gradient, or in a `Mix`.

use forebay_shared::device::Failure;
use forebay_shared::program::{
    Access, GateGradient, MAX_CHOICES, MAX_EXPERTS, RouteGradient, Routing, Scatter, Scoring,
    Segments, SgdStep, View,
};

use super::by_slots::BySlots;
use super::route::{NEVER_ZERO, to_scores};
use super::segments::{Offsets, Routes};
use crate::executor::operands::{Operands, Weight};
use crate::executor::ops::matrix::Matrix;
use crate::executor::ops::rows::row_tiles;
use crate::executor::ops::vector::decode_row;
use crate::executor::step::Step;
use crate::memory::split::ByRows;

fn all_experts(routes: View) -> Segments {
    Segments { routes, first: 0, experts: MAX_EXPERTS as u32 }
}

pub(in crate::executor) fn scatter(
    step: &mut Step<'_, '_>,
    op: &Scatter,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let routes = Routes(operands.read(op.routes));
    let offsets = Offsets::count(step.workers, routes, all_experts(op.routes))?;
    let input = operands.read(op.input);
    let out = BySlots::new(step.workers, routes, &offsets, [operands.write(op.out)])?;
    step.workers.parallel_for(row_tiles(&input), out, |core, tiles| {
        tiles.for_each(core, |core, row, slots| {
            slots.for_each(core, |core, choice, _, [out]| {
                let values = core.load(input.row(row))?;
                if op.weighted == 1 {
                    core.kernels.scale(values, choice.weight);
                }
                core.store(out, values)
            })
        })
    })
}

pub(in crate::executor) fn gate_gradient(
    step: &mut Step<'_, '_>,
    op: &GateGradient,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let routes = Routes(operands.read(op.routes));
    let offsets = Offsets::count(step.workers, routes, all_experts(op.routes))?;
    let buffers = [operands.write(op.gate), operands.write(op.up), operands.write(op.gradient)];
    let tiles = row_tiles(&buffers[0]);
    let buffers = BySlots::new(step.workers, routes, &offsets, buffers)?;
    step.workers.parallel_for(tiles, buffers, |core, tiles| {
        let kernels = core.kernels;
        tiles.for_each(core, |core, _, slots| {
            slots.for_each(core, |core, choice, _, [gate, up, gradient]| {
                core.update_with(gate, |core, gate| {
                    core.update_with(up, |core, up| {
                        core.update(gradient, |it| {
                            kernels.gate_gradient(gate, up, it, choice.weight)
                        })
                    })
                })
            })
        })
    })
}

pub(in crate::executor) fn route_gradient(
    step: &mut Step<'_, '_>,
    op: &RouteGradient,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let routes = Routes(operands.read(op.routes));
    let logits = operands.read(op.logits);
    let out = operands.write(op.out);
    let parts = operands.read(op.parts).split_rows(routes.choices());
    let gradient = operands.read(op.gradient);
    routes.for_each_row(step.workers, row_tiles(&gradient), out, &|core, row, choices, out| {
        let scores = core.load(logits.row(row))?;
        let gradient = core.read(gradient.row(row))?;
        to_scores(op.routing.scoring, scores);
        let mut of_weights = heapless::Vec::<_, MAX_CHOICES>::new();
        for choice in choices.iter().filter(|choice| (choice.expert as usize) < scores.len()) {
            let mut core = core.frame();
            let part = core.read(parts.row(choice.slot as usize))?;
            of_weights.extend([(choice.expert as usize, dot(gradient, part))]);
        }
        let of_logits = core.stack.alloc(scores.len())?;
        through_router(&op.routing, scores, &of_weights, of_logits);
        core.store(out, of_logits)
    })
}

/// In eight accumulators, which the compiler vectorises.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    let mut accumulators = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        accumulators = core::array::from_fn(|lane| accumulators[lane] + a[lane] * b[lane]);
    }
    accumulators.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// From the gradients of the chosen experts' weights to those of all logits.
fn through_router(routing: &Routing, scores: &[f32], of_weights: &[(usize, f32)], out: &mut [f32]) {
    let mut sum = 1.0;
    let mut mean = 0.0;
    if routing.renormalize == 1 {
        sum = of_weights.iter().map(|&(expert, _)| scores[expert]).sum::<f32>() + NEVER_ZERO;
        mean = of_weights.iter().map(|&(expert, it)| it * scores[expert]).sum::<f32>() / sum;
    }
    out.fill(0.0);
    for &(expert, of_weight) in of_weights {
        out[expert] = routing.scale * (of_weight - mean) / sum;
    }
    let shared = dot(out, scores);
    for (out, &score) in out.iter_mut().zip(scores) {
        *out = score
            * if routing.scoring == Scoring::SOFTMAX {
                *out - shared
            } else {
                *out * (1.0 - score)
            };
    }
}

pub(in crate::executor) fn sgd_step(
    step: &mut Step<'_, '_>,
    op: &SgdStep,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let stack @ Weight { record, ty } = operands.weight(op.stack)?;
    let gradients = operands.weight(op.gradient)?;
    let columns = record.columns as usize;
    let learning_rates = operands.read(op.rate);
    let mut learning_rate = 0.0;
    step.workers.run_serial(|core| {
        core.load::<f32>(learning_rates.row(0)).map(|copy| learning_rate = copy[0])
    })?;
    let pages =
        |stack| (0..record.matrices).flat_map(move |expert| Matrix::new(stack, expert).pages());
    for (weights, gradients) in pages(stack).zip(pages(gradients)) {
        let mut weight_page = step.pages.acquire(weights?, Access::Write)?;
        let gradient_page = step.pages.acquire(gradients?, Access::Read)?;
        gradient_page.check_aligned()?;
        let weights = ByRows::new(weight_page.area_mut().in_rows_of(ty.row_bytes(columns)));
        let gradients = gradient_page.area().in_rows_of(4 * columns);
        step.workers.parallel_for(row_tiles(&gradients), weights, |core, tiles| {
            tiles.for_each(core, |core, row, weights| {
                let kernels = core.kernels;
                let values = decode_row(core, weights.shared(), ty, columns)?;
                kernels.add_scaled(values, core.read(gradients.row(row))?, -learning_rate);
                core.update(weights, |stored| kernels.encode(ty, values, stored))
            })
        })?;
        step.pages.release(weight_page);
        step.pages.release(gradient_page);
    }
    Ok(())
}
