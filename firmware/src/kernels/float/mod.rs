//! Products with F32, F16 and BF16 weights, accumulated in FP32.

mod element;
mod transposed;

pub(super) use element::{Bf16, Element, F16, F32, with_element};
pub use transposed::Shape;
pub(super) use transposed::accumulate;

use super::WeightTile;
use super::simd::{Scalar, Simd};

/// Widens `bytes` into `out`.
#[inline(always)]
pub(super) fn decode<S: Simd, E: Element>(s: S, bytes: &[u8], out: &mut [f32]) {
    for (bytes, out) in bytes.chunks(S::LANES * E::BYTES).zip(out.chunks_mut(S::LANES)) {
        s.store_some(out, E::load_some(s, bytes));
    }
}

/// The reference product: one chain for each output.
pub(super) fn reference<E: Element>(w: WeightTile, x: &[f32], out: &mut [f32]) {
    for (row, out) in w.data.chunks_exact(w.columns * E::BYTES).zip(out) {
        let weights = row.chunks_exact(E::BYTES).map(|bytes| E::load_some(Scalar, bytes));
        *out = weights.zip(x).fold(0.0, |sum, (w, x)| w * x + sum);
    }
}
