//! The parts of a backward pass that are not products, and the step that follows it.
//!
//! Every gradient is linear in the weight of its choice, so slots carry theirs unweighted. The weight
//! comes in at the end: with the other factor of a weight's gradient, or in a `Mix`.

use forebay_shared::device::Failure;
use forebay_shared::program::{
    CacheSync, GateGradient, MAX_CHOICES, RouteGradient, Routing, Scatter, Scoring, SgdStep,
};

use super::route::{NEVER_ZERO, to_scores};
use super::segments::Routes;
use crate::executor::ops::matrix::Matrix;
use crate::executor::ops::rows::row_tiles;
use crate::executor::ops::vector::decode_row;
use crate::executor::step::{Operands, Step};

pub(in crate::executor) fn scatter<'a>(
    step: &mut Step<'_, 'a>,
    op: &Scatter,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let routes = Routes(operands.area(op.routes)?);
    let (input, out) = (operands.area(op.input)?, routes.choice_slots(operands, op.out)?);
    routes.for_each_row(step.workers, row_tiles(input), &|core, row, choices| {
        choices.iter().try_for_each(|choice| {
            let mut core = core.frame();
            let values = core.load(input.row(row))?;
            if op.weighted == 1 {
                core.kernels.scale(values, choice.weight);
            }
            core.store(out.row(choice.slot as usize), values);
            Ok(())
        })
    })
}

pub(in crate::executor) fn gate_gradient<'a>(
    step: &mut Step<'_, 'a>,
    op: &GateGradient,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let routes = Routes(operands.area(op.routes)?);
    let [gates, ups, gradients] =
        [op.gate, op.up, op.gradient].map(|view| routes.choice_slots(operands, view));
    let (gates, ups, gradients) = (gates?, ups?, gradients?);
    routes.for_each_row(step.workers, row_tiles(operands.area(op.gate)?), &|core, _, choices| {
        choices.iter().try_for_each(|choice| {
            let (slot, kernels) = (choice.slot as usize, core.kernels);
            core.update_with(gates.row(slot), |core, gate| {
                core.update_with(ups.row(slot), |core, up| {
                    core.update(gradients.row(slot), |it| {
                        kernels.gate_gradient(gate, up, it, choice.weight)
                    })
                })
            })
        })
    })
}

pub(in crate::executor) fn route_gradient<'a>(
    step: &mut Step<'_, 'a>,
    op: &RouteGradient,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let routes = Routes(operands.area(op.routes)?);
    let (logits, out) = (operands.area(op.logits)?, operands.area(op.out)?);
    let (parts, gradient) = (routes.choice_slots(operands, op.parts)?, operands.area(op.gradient)?);
    routes.for_each_row(step.workers, row_tiles(gradient), &|core, row, choices| {
        let (scores, gradient) = (core.load(logits.row(row))?, core.read(gradient.row(row))?);
        to_scores(op.routing.scoring, scores);
        let mut of_weights = heapless::Vec::<_, MAX_CHOICES>::new();
        for choice in choices.iter().filter(|choice| (choice.expert as usize) < scores.len()) {
            let mut core = core.frame();
            let part = core.read(parts.row(choice.slot as usize))?;
            of_weights.extend([(choice.expert as usize, dot(gradient, part))]);
        }
        let of_logits = core.stack.alloc(scores.len())?;
        through_router(&op.routing, scores, &of_weights, of_logits);
        core.store(out.row(row), of_logits);
        Ok(())
    })
}

/// In eight chains, which the compiler vectorises.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut chains = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        chains = core::array::from_fn(|lane| chains[lane] + a[lane] * b[lane]);
    }
    chains.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// From the gradients of the chosen experts' weights to those of all logits.
fn through_router(routing: &Routing, scores: &[f32], of_weights: &[(usize, f32)], out: &mut [f32]) {
    let (mut sum, mut mean) = (1.0, 0.0);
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

pub(in crate::executor) fn sgd_step<'a>(
    step: &mut Step<'_, 'a>,
    op: &SgdStep,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (stack @ (record, ty), gradients) =
        (operands.weight(op.stack)?, operands.weight(op.gradient)?);
    let (columns, learning_rates, mut learning_rate) =
        (record.columns as usize, operands.area(op.rate)?, 0.0);
    step.workers.run_serial(|core| {
        core.load::<f32>(learning_rates.row(0)).map(|copy| learning_rate = copy[0])
    })?;
    let pages =
        |stack| (0..record.matrices).flat_map(move |expert| Matrix::new(stack, expert).pages());
    for (weights, gradients) in pages(stack).zip(pages(gradients)) {
        let pages = [step.pages.acquire(weights?)?, step.pages.acquire(gradients?)?];
        pages[1].check_aligned()?;
        let weights = pages[0].area.in_rows_of(ty.row_bytes(columns));
        let gradients = pages[1].area.in_rows_of(4 * columns);
        step.workers.parallel_for(row_tiles(gradients), &|core, tiles| {
            core.for_each(tiles, |core, row| {
                let (kernels, values) =
                    (core.kernels, decode_row(core, weights.row(row), ty, columns)?);
                kernels.add_scaled(values, core.read(gradients.row(row))?, -learning_rate);
                core.update(weights.row(row), |stored| kernels.encode(ty, values, stored))
            })
        })?;
        step.pages.release_written(&pages);
    }
    Ok(())
}

pub(in crate::executor) fn sync_cache(
    step: &Step<'_, '_>,
    op: &CacheSync,
    operands: &Operands<'_, '_>,
) -> Result<(), Failure> {
    let (board, addresses) = (step.pages.board, operands.area(op.values)?.addresses());
    if op.to_host == 1 {
        board.clean(addresses)
    } else {
        board.invalidate(addresses)
    }
    Ok(())
}
