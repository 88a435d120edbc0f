//! One position of each recurrence: a short causal convolution, and the delta rule of Gated
//! DeltaNet.

use super::Kernels;
use super::isa::with_floats;
use super::simd::Simd;

/// Added to the squared length of a query or key, as the models were trained with.
const LENGTH_EPSILON: f32 = 1e-6;

/// One head's inputs to the delta rule.
#[derive(Clone, Copy, Debug)]
pub struct Delta<'a> {
    /// It is scaled to the length `1 / sqrt(query.len())`.
    pub query: &'a [f32],
    /// It is scaled to length 1.
    pub key: &'a [f32],
    /// What the state should recall for the key.
    pub value: &'a [f32],
    /// The decay, which multiplies the state first.
    pub decay: f32,
    /// Beta: the fraction of the difference that is corrected.
    pub strength: f32,
}

impl Kernels {
    /// Replaces `row` by its convolution, and shifts it into `history`. That and `taps` are rows as
    /// wide as `row`, oldest first; `taps` has one more.
    pub fn convolve(&self, row: &mut [f32], history: &mut [f32], taps: &[f32]) {
        assert_eq!(taps.len(), history.len() + row.len());
        with_floats!(self, |s| convolve(s, row, history, taps));
    }

    /// Advances `state`, which is `[key][value]`, and writes what it then recalls for the query.
    pub fn delta_rule(&self, delta: Delta<'_>, state: &mut [f32], out: &mut [f32]) {
        assert!(delta.query.len() == delta.key.len() && delta.value.len() == out.len());
        assert_eq!(state.len(), delta.key.len() * out.len());
        with_floats!(self, |s| delta_rule(s, delta, state, out));
    }
}

#[inline(always)]
fn convolve<S: Simd>(s: S, row: &mut [f32], history: &mut [f32], taps: &[f32]) {
    let width = row.len();
    for first in (0..width).step_by(S::LANES) {
        let some = |start: usize| start + first..start + width;
        let mut newer = s.load_some(&row[some(0)]);
        let mut sum = s.mul(newer, s.load_some(&taps[some(history.len())]));
        for age in (0..history.len() / width).rev() {
            let older = s.load_some(&history[some(age * width)]);
            sum = s.mul_add(older, s.load_some(&taps[some(age * width)]), sum);
            s.store_some(&mut history[some(age * width)], newer);
            newer = older;
        }
        s.store_some(&mut row[some(0)], sum);
    }
}

#[inline(always)]
fn delta_rule<S: Simd>(s: S, delta: Delta<'_>, state: &mut [f32], out: &mut [f32]) {
    /// Enough independent sums to hide the latency of each.
    const VECTORS: usize = 4;
    let query_scale = inverse_length(s, delta.query) / libm::sqrtf(delta.query.len() as f32);
    let scales = [query_scale, inverse_length(s, delta.key)];
    let whole = out.len() - out.len() % (VECTORS * S::LANES);
    for first in (0..whole).step_by(VECTORS * S::LANES) {
        delta_columns::<S, VECTORS>(s, delta, scales, first, VECTORS * S::LANES, state, out);
    }
    for first in (whole..out.len()).step_by(S::LANES) {
        delta_columns::<S, 1>(s, delta, scales, first, S::LANES.min(out.len() - first), state, out);
    }
}

/// The rule for `count` columns of the state, in `N` vectors. No column depends on another.
#[inline(always)]
fn delta_columns<S: Simd, const N: usize>(
    s: S,
    Delta { query, key, value, decay, strength: beta }: Delta<'_>,
    [query_scale, key_scale]: [f32; 2],
    first: usize,
    count: usize,
    state: &mut [f32],
    out: &mut [f32],
) {
    let mut recalled = [s.splat(0.0); N];
    for (row, &key) in state.chunks_exact(out.len()).zip(key) {
        let row = &row[first..][..count];
        for n in 0..N {
            recalled[n] = s.mul_add(s.load_some(&row[n * S::LANES..]), s.splat(key), recalled[n]);
        }
    }
    let mut correction = recalled;
    for n in 0..N {
        let value = s.load_some(&value[first + n * S::LANES..]);
        let difference = s.mul_add(recalled[n], s.splat(-decay * key_scale), value);
        correction[n] = s.mul(difference, s.splat(beta * key_scale));
    }
    let mut answer = [s.splat(0.0); N];
    for (row, (&key, &query)) in state.chunks_exact_mut(out.len()).zip(key.iter().zip(query)) {
        let row = &mut row[first..][..count];
        for n in 0..N {
            let decayed = s.mul(s.load_some(&row[n * S::LANES..]), s.splat(decay));
            let new = s.mul_add(correction[n], s.splat(key), decayed);
            s.store_some(&mut row[n * S::LANES..], new);
            answer[n] = s.mul_add(new, s.splat(query), answer[n]);
        }
    }
    for n in 0..N {
        s.store_some(&mut out[first + n * S::LANES..], s.mul(answer[n], s.splat(query_scale)));
    }
}

#[inline(always)]
fn inverse_length<S: Simd>(s: S, x: &[f32]) -> f32 {
    let mut squares = s.splat(0.0);
    for values in x.chunks(S::LANES) {
        let values = s.load_some(values);
        squares = s.mul_add(values, values, squares);
    }
    1.0 / libm::sqrtf(s.sum(squares) + LENGTH_EPSILON)
}
