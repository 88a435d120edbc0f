//! RMSNorm and LayerNorm, alone or fused with the packing for a GEMM.

use forebay_shared::device::Failure;
use forebay_shared::program::{Norm, Normalize, UnweightedNorm};

use super::rows::row_tiles;
use super::vector::Vector;
use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::step::Step;
use crate::executor::worker::Core;
use crate::kernels::Kernels;
use crate::memory::split::ByRows;

/// A norm whose pages the device holds.
pub(super) struct HeldNorm<'a> {
    norm: Norm,
    norm_weight: Vector<'a>,
    bias: Option<Vector<'a>>,
}

/// A norm in one core's scratch.
pub(super) struct Normalizer<'c> {
    kernels: Kernels,
    epsilon: f32,
    norm_weight: &'c [f32],
    bias: Option<&'c mut [f32]>,
}

impl<'a> HeldNorm<'a> {
    pub fn acquire(
        step: &mut Step<'a, '_>,
        operands: &Operands<'_>,
        norm: Norm,
    ) -> Result<Self, Failure> {
        let norm_weight = Vector::acquire(step, operands, norm.weight)?;
        Ok(Self { norm, norm_weight, bias: Vector::acquire_optional(step, operands, norm.bias)? })
    }

    pub fn decode<'c>(&self, core: &mut Core<'c>) -> Result<Normalizer<'c>, TaskError> {
        let norm_weight = self.norm_weight.decode(core)?;
        if self.norm.gain_offset != 0.0 {
            norm_weight.iter_mut().for_each(|weight| *weight += self.norm.gain_offset);
        }
        let bias = self.bias.as_ref().map(|bias| bias.decode(core)).transpose()?;
        Ok(Normalizer { kernels: core.kernels, epsilon: self.norm.epsilon, norm_weight, bias })
    }

    pub fn release(self, step: &mut Step<'a, '_>) {
        self.norm_weight.release(step);
        if let Some(bias) = self.bias {
            bias.release(step);
        }
    }
}

impl Normalizer<'_> {
    pub fn apply(&self, row: &mut [f32]) {
        for group in row.chunks_exact_mut(self.norm_weight.len()) {
            match &self.bias {
                Some(bias) => self.kernels.layer_norm(group, self.norm_weight, bias, self.epsilon),
                None => self.kernels.rms_norm(group, self.norm_weight, self.epsilon),
            }
        }
    }
}

pub(super) fn normalize(
    step: &mut Step<'_, '_>,
    op: &Normalize,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let values = operands.write(op.values);
    let norm = HeldNorm::acquire(step, operands, op.norm)?;
    step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
        let norm = norm.decode(core)?;
        tiles.for_each(core, |core, _, row| core.update(row, |row| norm.apply(row)))
    })?;
    norm.release(step);
    Ok(())
}

pub(super) fn unweighted(
    step: &mut Step<'_, '_>,
    op: &UnweightedNorm,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let values = operands.write(op.values);
    step.workers.parallel_for(row_tiles(&values), ByRows::new(values), |core, tiles| {
        let kernels = core.kernels;
        tiles.for_each(core, |core, _, row| {
            core.update(row, |row: &mut [f32]| {
                for group in row.chunks_exact_mut(op.group as usize) {
                    kernels.unweighted_rms_norm(group, op.epsilon);
                }
            })
        })
    })
}
