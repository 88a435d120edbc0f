//! Dynamic quantization of activations to 8 bits, with a scale for each 32.

use bytemuck::{Pod, Zeroable};

use super::RUN;
use crate::kernels::simd::Simd;

/// A run of activations, with the sums that offsets and minimums of weights call for. It fills one
/// cache line.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ActivationRun {
    /// From -127 to 127.
    pub levels: [i8; RUN],
    /// What one level stands for.
    pub scale: f32,
    /// Minus the sum of the levels: of the first half, the second half and the whole run.
    pub negated_sums: [i32; 3],
    /// The scale times the sum of the levels, for the same three spans.
    pub scaled_sums: [f32; 3],
    padding: u32,
}

/// Adding this leaves the nearest integer in the low bits.
const ROUND: f32 = 12_582_912.0;

/// Rounds `row` into `out`, to the same bits on every instruction set.
#[inline(always)]
pub fn pack<S: Simd>(s: S, row: &[f32], out: &mut [u8]) {
    let out: &mut [ActivationRun] = bytemuck::cast_slice_mut(out);
    for (values, out) in row.as_chunks::<RUN>().0.iter().zip(out) {
        // Magnitudes order as their bits do, and a NaN wins, so it reaches the result.
        let largest = f32::from_bits(values.iter().fold(0, |top, x| x.abs().to_bits().max(top)));
        let inverse = s.splat(if largest > 1e-36 { 127.0 / largest } else { 0.0 });
        let [low, high] = round(s, values, inverse, &mut out.levels);
        out.scale = largest / 127.0;
        for (span, sum) in [low, high, low + high].into_iter().enumerate() {
            out.negated_sums[span] = ROUND.to_bits().wrapping_sub((sum + ROUND).to_bits()) as i32;
            out.scaled_sums[span] = sum * out.scale;
        }
        out.padding = 0;
    }
}

/// Fills `levels`, and returns the sum of each half. Sums of so few small integers are exact.
#[inline(always)]
fn round<S: Simd>(s: S, values: &[f32; RUN], inverse: S::F, levels: &mut [i8; RUN]) -> [f32; 2] {
    if S::LANES == 1 {
        // Integers do half of the work, since the core may have no floats.
        let mut sums = [0.0; 2];
        let halves = levels.as_chunks_mut::<{ RUN / 2 }>().0.iter_mut();
        for ((levels, values), out) in halves.zip(values.chunks_exact(RUN / 2)).zip(&mut sums) {
            let mut sum = ROUND.to_bits();
            for (level, &value) in levels.iter_mut().zip(values) {
                *level = (s.sum(s.mul(s.splat(value), inverse)) + ROUND).to_bits() as i8;
                sum = sum.wrapping_add_signed((*level).into());
            }
            *out = f32::from_bits(sum) - ROUND;
        }
        return sums;
    }
    let mut rounded = [0.0; RUN];
    let mut halves = [s.splat(0.0); 2];
    for vector in 0..RUN / S::LANES {
        let at = vector * S::LANES;
        let levels = s.add(s.mul(s.load(&values[at..]), inverse), s.splat(ROUND));
        s.store(&mut rounded[at..], levels);
        halves[2 * at / RUN] = s.add(halves[2 * at / RUN], s.add(levels, s.splat(-ROUND)));
    }
    for i in 0..RUN {
        levels[i] = rounded[i].to_bits() as i8;
    }
    [s.sum(halves[0]), s.sum(halves[1])]
}
