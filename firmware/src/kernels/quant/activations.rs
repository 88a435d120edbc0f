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

/// Rounds `row` into `out`, to the same bits on every instruction set.
#[inline(always)]
pub fn pack<S: Simd>(s: S, row: &[f32], out: &mut [u8]) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let out: &mut [ActivationRun] = bytemuck::cast_slice_mut(out);
    for (values, out) in row.as_chunks::<RUN>().0.iter().zip(out) {
        // Magnitudes order as their bits do, and a NaN wins, so it reaches the result.
        let largest = f32::from_bits(values.iter().fold(0, |top, x| x.abs().to_bits().max(top)));
        let inverse = s.splat(if largest > 1e-36 { 127.0 / largest } else { 0.0 });
        let mut rounded = [0.0; RUN];
        let mut halves = [s.splat(0.0); 2];
        for vector in 0..RUN / S::LANES {
            let at = vector * S::LANES;
            let levels = s.add(s.mul(s.load(&values[at..]), inverse), s.splat(ROUND));
            s.store(&mut rounded[at..], levels);
            halves[2 * at / RUN] = s.add(halves[2 * at / RUN], s.add(levels, s.splat(-ROUND)));
        }
        for i in 0..RUN {
            out.levels[i] = rounded[i].to_bits() as i8;
        }
        // Sums of so few small integers are exact.
        let low = s.sum(halves[0]);
        let high = s.sum(halves[1]);
        out.scale = largest / 127.0;
        for (span, sum) in [low, high, low + high].into_iter().enumerate() {
            out.negated_sums[span] = ROUND.to_bits().wrapping_sub((sum + ROUND).to_bits()) as i32;
            out.scaled_sums[span] = sum * out.scale;
        }
        out.padding = 0;
    }
}
