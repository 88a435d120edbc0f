//! Several residual streams: their weighted sums, and the weights of a hyper-connection (mHC).

use forebay_shared::device::Failure;
use forebay_shared::program::{HyperGates, MixStreams};

use super::rows::row_tiles;
use super::vector::Vector;
use crate::executor::epilogue::epilogue;
use crate::executor::operands::Operands;
use crate::executor::step::Step;
use crate::kernels::{Activation, Kernels, nan_unless_finite};
use crate::memory::split::ByRows;

pub(super) fn mix(
    step: &mut Step<'_, '_>,
    op: &MixStreams,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let input = operands.read(op.input);
    let weights = operands.read(op.weights);
    let out = operands.write(op.out);
    let width = op.width as usize;
    let outputs = out.width() / width;
    step.workers.parallel_for(row_tiles(&out), ByRows::new(out), |core, tiles| {
        let kernels = core.kernels;
        tiles.for_each(core, |core, row, mut out| {
            let weights: &[f32] = core.read(weights.row(row))?;
            for first in (0..width).step_by(MixStreams::TILE_COLUMNS) {
                let end = width.min(first + MixStreams::TILE_COLUMNS);
                let columns = |stream: usize| stream * width + first..stream * width + end;
                for to in 0..outputs {
                    let mut core = core.frame();
                    let sum = core.stack.alloc::<f32>(end - first)?;
                    sum.fill(0.0);
                    for (from, &weight) in weights[to..].iter().step_by(outputs).enumerate() {
                        let stream = input.row(row).columns(columns(from));
                        kernels.add_scaled(sum, core.frame().read(stream)?, weight);
                    }
                    let out = out.reborrow().columns(columns(to));
                    epilogue(&mut core, out, sum, op.merge, op.scale)?;
                }
            }
            Ok(())
        })
    })
}

pub(super) fn hyper_gates(
    step: &mut Step<'_, '_>,
    op: &HyperGates,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let values = operands.write(op.values);
    let streams = operands.read(op.streams);
    let scales = Vector::acquire(step, operands, op.scales)?;
    let bias = Vector::acquire(step, operands, op.bias)?;
    step.workers.parallel_for(row_tiles(&streams), ByRows::new(values), |core, tiles| {
        let kernels = core.kernels;
        let scales = &*scales.decode(core)?;
        let bias = &*bias.decode(core)?;
        tiles.for_each(core, |core, row, values| {
            // The norm has no weight, so it may follow the projection.
            let norm = kernels.inverse_rms(core.read(streams.row(row))?, op.norm_epsilon);
            core.update(values, |values: &mut [f32]| {
                for (at, (value, bias)) in values.iter_mut().zip(bias).enumerate() {
                    *value = *value * norm * scales[(at / op.count as usize).min(2)] + bias;
                }
                activate(kernels, op, values);
            })
        })
    })?;
    scales.release(step);
    bias.release(step);
    Ok(())
}

/// Turns one row's logits into its weights.
fn activate(kernels: Kernels, op: &HyperGates, values: &mut [f32]) {
    let count = op.count as usize;
    let (gates, matrix) = values.split_at_mut(values.len().min(2 * count));
    kernels.activate(Activation::Sigmoid, gates);
    let (read, write) = gates.split_at_mut(count);
    read.iter_mut().for_each(|gate| *gate += op.epsilon);
    write.iter_mut().for_each(|gate| *gate *= 2.0);
    if !matrix.is_empty() {
        sinkhorn(matrix, count, op.iterations, op.epsilon);
    }
}

/// Normalises the rows of a square matrix and then its columns, the first time by a softmax.
fn sinkhorn(matrix: &mut [f32], size: usize, iterations: u32, epsilon: f32) {
    for row in matrix.chunks_exact_mut(size) {
        let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        row.iter_mut().for_each(|it| *it = libm::expf(*it - largest) + nan_unless_finite(*it));
        let sum: f32 = row.iter().sum();
        row.iter_mut().for_each(|it| *it = *it / sum + epsilon);
    }
    let mut normalize = |first: usize, stride: usize| {
        let line = || (first..).step_by(stride).take(size);
        let factor = (line().map(|at| matrix[at]).sum::<f32>() + epsilon).recip();
        line().for_each(|at| matrix[at] *= factor);
    };
    for iteration in 0..iterations {
        if iteration > 0 {
            (0..size).for_each(|row| normalize(row * size, 1));
        }
        (0..size).for_each(|column| normalize(column, size));
    }
}
