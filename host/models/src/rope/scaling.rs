//! The formulas that stretch RoPE over a longer context than a model was first trained on.
//!
//! Pairs that turn many times within the original context keep their frequency, pairs that turn
//! little are slowed by the whole factor, and those between get a blend.

use std::f64::consts::TAU;
use std::ops::Range;

/// What divides a frequency of which the share `slowed` is slowed by `factor`.
fn blend(slowed: f64, factor: f64) -> f64 {
    (1.0 - slowed + slowed / factor).recip()
}

/// How far `x` is through `range`, from 0 to 1. An empty range is a step.
fn progress(x: f64, range: &Range<f64>) -> f64 {
    ((x - range.start) / (range.end - range.start).max(1e-3)).clamp(0.0, 1.0)
}

/// Llama 3 blends linearly in the number of `turns`.
pub(super) fn llama3_divisor(
    frequency: f64,
    factor: f64,
    original: u32,
    turns: &Range<f64>,
) -> f64 {
    blend(1.0 - progress(frequency * f64::from(original) / TAU, turns), factor)
}

/// YaRN blends linearly in the pair's index.
pub(super) struct Yarn {
    pub theta: f64,
    pub pairs: usize,
    pub original: u32,
    pub turns: Range<f64>,
    /// Whether the blend starts and ends at whole indices.
    pub whole_pairs: bool,
}

impl Yarn {
    pub fn divisor(&self, pair: usize, factor: f64) -> f64 {
        let pairs = self.pairs as f64;
        let pair_with =
            |turns: f64| pairs * (f64::from(self.original) / (turns * TAU)).log(self.theta);
        let (mut first, mut last) = (pair_with(self.turns.end), pair_with(self.turns.start));
        if self.whole_pairs {
            (first, last) = (first.floor(), last.ceil());
        }
        // transformers bounds the end by the count of values, not of pairs.
        blend(progress(pair as f64, &(first.max(0.0)..last.min(2.0 * pairs - 1.0))), factor)
    }
}

pub(super) fn yarn_attention_factor(factor: f64, strength: f64) -> f64 {
    1.0 + 0.1 * strength * factor.max(1.0).ln()
}

pub(super) fn longrope_attention_factor(factor: f64, original: u32) -> f64 {
    (1.0 + factor.max(1.0).log(f64::from(original.max(2)))).sqrt()
}
