//! Elementwise kernels on one row: RMSNorm, LayerNorm, RoPE, SiLU, GELU and their gates.
//!
//! The ragged end of a slice goes through the same vector code as the rest, so a value's result
//! does not depend on where it lies.

use super::Kernels;
use super::isa::with_floats;
use super::simd::{Scalar, Simd};

/// A pointwise function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU in its `tanh` approximation.
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
}

/// Replaces each vector `$x` of a slice with `$value`, which may use the matching vectors `$y` of
/// other slices.
macro_rules! update {
    ($s:ident, $x:ident $(, $y:ident)* => $value:expr) => {{
        $(assert_eq!($x.len(), $y.len());)*
        for at in (0..$x.len()).step_by(lanes($s)) {
            let value = {
                let $x = $s.load_some(&$x[at..]);
                $(let $y = $s.load_some(&$y[at..]);)*
                $value
            };
            $s.store_some(&mut $x[at..], value);
        }
    }};
}

impl Kernels {
    /// Divides `x` by its root mean square and multiplies it by `weight`.
    pub fn rms_norm(&self, x: &mut [f32], weight: &[f32], epsilon: f32) {
        with_floats!(self, |s| {
            let factor = s.splat(inverse_rms(s, x, epsilon));
            update!(s, x, weight => s.mul(s.mul(x, factor), weight));
        });
    }

    /// Divides `x` by its root mean square.
    pub fn unweighted_rms_norm(&self, x: &mut [f32], epsilon: f32) {
        with_floats!(self, |s| {
            let factor = inverse_rms(s, x, epsilon);
            scale(s, x, factor);
        });
    }

    /// Gives `x` mean 0 and variance 1, multiplies it by `weight` and adds `bias`.
    pub fn layer_norm(&self, x: &mut [f32], weight: &[f32], bias: &[f32], epsilon: f32) {
        with_floats!(self, |s| {
            let mut sum = s.splat(0.0);
            for values in x.chunks(lanes(s)) {
                sum = s.add(sum, s.load_some(values));
            }
            let shift = s.splat(-s.sum(sum) / x.len() as f32);
            update!(s, x => s.add(x, shift));
            let factor = s.splat(inverse_rms(s, x, epsilon));
            update!(s, x, weight, bias => s.mul_add(s.mul(x, factor), weight, bias));
        });
    }

    /// Rotates the first `2 * cos.len()` values of `head` in pairs: `(2i, 2i + 1)` if
    /// `interleaved`, else `(i, i + cos.len())`.
    pub fn rope(&self, head: &mut [f32], cos: &[f32], sin: &[f32], interleaved: bool) {
        assert_eq!(cos.len(), sin.len());
        let head = &mut head[..2 * cos.len()];
        let angles = cos.iter().zip(sin);
        let rotate = |a: f32, b: f32, (cos, sin)| [a * cos - b * sin, b * cos + a * sin];
        // The compiler vectorises these loops.
        with_floats!(self, |_s| if interleaved {
            for (pair, angle) in head.as_chunks_mut::<2>().0.iter_mut().zip(angles) {
                *pair = rotate(pair[0], pair[1], angle);
            }
        } else {
            let (low, high) = head.split_at_mut(cos.len());
            for ((a, b), angle) in low.iter_mut().zip(high).zip(angles) {
                [*a, *b] = rotate(*a, *b, angle);
            }
        });
    }

    /// `x = f(x)`.
    pub fn activate(&self, f: Activation, x: &mut [f32]) {
        with_floats!(self, |s| update!(s, x => activation(s, f, x)));
    }

    /// `x = cap * tanh(x / cap)`.
    pub fn soft_cap(&self, x: &mut [f32], cap: f32) {
        with_floats!(self, |s| update!(s, x => soft_cap(s, x, cap)));
    }

    /// Brings `x` within `min` and `max`. A value that is not finite becomes a NaN.
    pub fn clamp(&self, x: &mut [f32], min: f32, max: f32) {
        with_floats!(self, |s| {
            update!(s, x => s.if_finite(x, s.min(s.splat(max), s.max(s.splat(min), x))));
        });
    }

    /// What an RMSNorm multiplies `x` by.
    pub fn inverse_rms(&self, x: &[f32], epsilon: f32) -> f32 {
        with_floats!(self, |s| inverse_rms(s, x, epsilon))
    }

    /// `gate = f(gate) * up`.
    pub fn gate(&self, f: Activation, gate: &mut [f32], up: &[f32]) {
        with_floats!(self, |s| update!(s, gate, up => s.mul(activation(s, f, gate), up)));
    }

    /// `sigmoid(sign(s) * sqrt(|s|))` for the scaled dot product `s = query . key / sqrt(len)`.
    pub fn dot_gate(&self, query: &[f32], key: &[f32]) -> f32 {
        /// The least magnitude of a score that is not 0, as the models were trained with.
        const MIN_SCORE: f32 = 1e-6;
        assert_eq!(query.len(), key.len());
        let dot = with_floats!(self, |s| {
            let mut sum = s.splat(0.0);
            for (query, key) in query.chunks(lanes(s)).zip(key.chunks(lanes(s))) {
                sum = s.mul_add(s.load_some(query), s.load_some(key), sum);
            }
            s.sum(sum)
        });
        let score = dot / libm::sqrtf(query.len() as f32);
        let root = libm::sqrtf(score.abs().max(MIN_SCORE)).copysign(score);
        let root = if score == 0.0 { 0.0 } else { root };
        activation(Scalar, Activation::Sigmoid, root) + nan_unless_finite(score)
    }

    /// `acc += scale * x`.
    pub fn add_scaled(&self, acc: &mut [f32], x: &[f32], scale: f32) {
        with_floats!(self, |s| update!(s, acc, x => s.mul_add(s.splat(scale), x, acc)));
    }

    /// `x *= factor`.
    pub fn scale(&self, x: &mut [f32], factor: f32) {
        with_floats!(self, |s| scale(s, x, factor));
    }
}

/// 0, or NaN. It is added to the result of a function that saturates, which would hide an infinity.
#[inline(always)]
pub(crate) fn nan_unless_finite(input: f32) -> f32 {
    Scalar.if_finite(input, 0.0)
}

#[inline(always)]
pub(super) fn scale<S: Simd>(s: S, x: &mut [f32], factor: f32) {
    update!(s, x => s.mul(x, s.splat(factor)));
}

#[inline(always)]
fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}

#[inline(always)]
fn inverse_rms<S: Simd>(s: S, x: &[f32], epsilon: f32) -> f32 {
    let mut squares = s.splat(0.0);
    for values in x.chunks(S::LANES) {
        let values = s.load_some(values);
        squares = s.mul_add(values, values, squares);
    }
    1.0 / libm::sqrtf(s.sum(squares) / x.len() as f32 + epsilon)
}

#[inline(always)]
fn activation<S: Simd>(s: S, f: Activation, x: S::F) -> S::F {
    // (1 + tanh(u)) / 2 is sigmoid(2u), and GELU has u = sqrt(2 / pi) * (x + 0.044715 x^3).
    const GELU: f32 = -core::f32::consts::FRAC_2_SQRT_PI * core::f32::consts::SQRT_2;
    let slope = match f {
        Activation::Silu | Activation::Sigmoid => s.splat(-1.0),
        Activation::GeluTanh => s.mul_add(s.mul(x, x), s.splat(GELU * 0.044715), s.splat(GELU)),
    };
    let height = if f == Activation::Sigmoid { s.if_finite(x, s.splat(1.0)) } else { x };
    s.div(height, s.add(s.splat(1.0), s.exp(s.mul(x, slope))))
}

#[inline(always)]
fn soft_cap<S: Simd>(s: S, x: S::F, cap: f32) -> S::F {
    // tanh(u) is (e - 1) / (e + 1) for e = exp(2u), and rounds to 1 long before e overflows.
    const SATURATED: f32 = 40.0;
    let e = s.exp(s.clamp(s.mul(x, s.splat(2.0 / cap)), SATURATED));
    let tanh = s.div(s.add(e, s.splat(-1.0)), s.add(e, s.splat(1.0)));
    s.if_finite(x, s.mul(tanh, s.splat(cap)))
}
