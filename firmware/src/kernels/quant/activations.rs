//! Activations rounded to 8 bits.

use bytemuck::{Pod, Zeroable};

use super::RUN;

/// A run of activations, with the sums that offsets and minimums of weights call for. It fills one
/// cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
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

/// Rounds `row` into `out`. Written so that the compiler vectorises it.
#[inline(always)]
pub fn pack(row: &[f32], out: &mut [u8]) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let out: &mut [ActivationRun] = bytemuck::cast_slice_mut(out);
    for (values, out) in row.as_chunks::<RUN>().0.iter().zip(out) {
        // Magnitudes order as their bits do, and a NaN wins, so it reaches the result.
        let largest = f32::from_bits(values.iter().fold(0, |top, x| x.abs().to_bits().max(top)));
        let inverse = if largest > 1e-36 { 127.0 / largest } else { 0.0 };
        for (level, x) in out.levels.iter_mut().zip(values) {
            *level = (x * inverse + ROUND).to_bits() as i8;
        }
        let sum = |levels: &[i8]| levels.iter().map(|&level| i32::from(level)).sum::<i32>();
        let (low, high) = (sum(&out.levels[..RUN / 2]), sum(&out.levels[RUN / 2..]));
        let scale = largest / 127.0;
        out.scale = scale;
        out.negated_sums = [-low, -high, -low - high];
        out.scaled_sums = [low as f32 * scale, high as f32 * scale, (low + high) as f32 * scale];
        out.padding = 0;
    }
}
