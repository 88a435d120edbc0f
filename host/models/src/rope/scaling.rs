//! RoPE scaling: the formulas of Llama 3, YaRN and LongRoPE that extend the trained context.
//!
//! Pairs that rotate many times within the original context keep their frequency (extrapolation),
//! pairs that rotate little have it divided by the factor (interpolation), and those between get a
//! blend: NTK-by-parts.

use std::f64::consts::TAU;
use std::ops::Range;

/// What divides a frequency of which the share `interpolated` is interpolated by `factor`.
fn blend(interpolated: f64, factor: f64) -> f64 {
    (1.0 - interpolated + interpolated / factor).recip()
}

/// How far `x` is through `range`, from 0 to 1. Over an empty range it jumps.
fn ramp(x: f64, range: &Range<f64>) -> f64 {
    ((x - range.start) / (range.end - range.start).max(1e-3)).clamp(0.0, 1.0)
}

/// Llama 3 blends linearly in the number of `rotations`.
pub(super) fn llama3_divisor(
    frequency: f64,
    factor: f64,
    original: u32,
    rotations: &Range<f64>,
) -> f64 {
    blend(1.0 - ramp(frequency * f64::from(original) / TAU, rotations), factor)
}

/// YaRN blends linearly in the pair's index.
pub(super) struct Yarn {
    pub theta: f64,
    pub pairs: usize,
    pub original: u32,
    /// From `beta_slow` to `beta_fast`.
    pub rotations: Range<f64>,
    /// Whether the blend starts and ends at whole indices.
    pub truncate: bool,
}

impl Yarn {
    pub fn divisor(&self, pair: usize, factor: f64) -> f64 {
        let pairs = self.pairs as f64;
        let pair_with =
            |rotations: f64| pairs * (f64::from(self.original) / (rotations * TAU)).log(self.theta);
        let mut first = pair_with(self.rotations.end);
        let mut last = pair_with(self.rotations.start);
        if self.truncate {
            first = first.floor();
            last = last.ceil();
        }
        // transformers bounds the end by the count of values, not of pairs.
        blend(ramp(pair as f64, &(first.max(0.0)..last.min(2.0 * pairs - 1.0))), factor)
    }
}

pub(super) fn yarn_attention_factor(factor: f64, mscale: f64) -> f64 {
    1.0 + 0.1 * mscale * factor.max(1.0).ln()
}

pub(super) fn longrope_attention_factor(factor: f64, original: u32) -> f64 {
    (1.0 + factor.max(1.0).log(f64::from(original.max(2)))).sqrt()
}
