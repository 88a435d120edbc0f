//! Softmax pooling, one position at a time: each column has an online softmax of its own.
//!
//! The state is three rows: the largest gate so far, the sum of the weights, and the weighted sum.

use super::Kernels;
use super::isa::with_floats;
use super::simd::Simd;

impl Kernels {
    /// Sets `state` to that before any position.
    pub fn start_pool(&self, state: &mut [f32]) {
        let (largest, sums) = state.split_at_mut(state.len() / 3);
        largest.fill(f32::NEG_INFINITY);
        sums.fill(0.0);
    }

    /// Folds one position into `state`, and replaces its `values` by the weighted means so far.
    pub fn pool(&self, state: &mut [f32], values: &mut [f32], gates: &[f32]) {
        assert!(state.len() == 3 * values.len() && gates.len() == values.len());
        with_floats!(self, |s| pool(s, state, values, gates));
    }
}

#[inline(always)]
fn pool<S: Simd>(s: S, state: &mut [f32], values: &mut [f32], gates: &[f32]) {
    let (maxima, rest) = state.split_at_mut(values.len());
    let (weights, sums) = rest.split_at_mut(values.len());
    for at in (0..values.len()).step_by(S::LANES) {
        let gate = s.load_some(&gates[at..]);
        // A gate of minus infinity must not pass for a small one.
        let gate = s.if_finite(gate, gate);
        let old_max = s.load_some(&maxima[at..]);
        let max = s.max(old_max, gate);
        let shift = s.mul(max, s.splat(-1.0));
        let decay = s.exp(s.add(old_max, shift));
        let weight = s.exp(s.add(gate, shift));
        let total = s.mul_add(s.load_some(&weights[at..]), decay, weight);
        let term = s.mul(weight, s.load_some(&values[at..]));
        let sum = s.mul_add(s.load_some(&sums[at..]), decay, term);
        s.store_some(&mut maxima[at..], max);
        s.store_some(&mut weights[at..], total);
        s.store_some(&mut sums[at..], sum);
        s.store_some(&mut values[at..], s.div(sum, total));
    }
}
