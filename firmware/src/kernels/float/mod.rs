//! GEMM and GEMV with F32, F16, BF16 and FP8 weights, accumulated in FP32.
//!
//! **Order of summation** for weights stored `[N, K]`. A row is a sequence of *elements*: single
//! weights, or pairs where the CPU multiplies BF16 pairs. It is cut into *segments* of
//! [`SEGMENT_VECTORS`] vectors. In a segment, *accumulator* `c` starts from zero and takes in
//! element `c` of each vector in turn. The output starts from zero and adds the accumulators in
//! order, segment after segment.
//!
//! [`dots`] holds a segment's accumulators in the lanes of one register. [`panels`] runs one
//! accumulator at a time, with an output in each lane. So the two give the same bits.

mod dots;
mod element;
mod mul_add;
mod pack;
mod panels;
mod transposed;

use element::Scales;
pub(super) use element::{Bf16, Element, F16, F32, Fp8, with_element};
use mul_add::MulAdd;
#[cfg(target_arch = "x86_64")]
pub(super) use mul_add::Pairs;
pub(super) use pack::{Order, pack};
pub(super) use panels::{MAX_PANELS, panel_bytes, panel_rows};
pub use transposed::Shape;
pub(super) use transposed::{Rows, accumulate_levels};

use super::WeightTile;
use super::compact::COMPACT;
use super::simd::{MAX_LANES, Scalar, Simd, Words};
use crate::sram::Stack;

/// Terms that one accumulator takes. Fewer would spend more time adding up accumulators; more would
/// need more scratch for a panel.
const SEGMENT_VECTORS: usize = 64;

/// Room for a segment of activations on any instruction set.
type Segment = [f32; SEGMENT_VECTORS * MAX_LANES];

/// Rows of weights, or one segment of each.
#[derive(Clone, Copy)]
struct Weights<'a> {
    bytes: &'a [u8],
    rows: usize,
    /// Bytes from one row to the next.
    stride: usize,
    /// Bytes that belong to each row.
    width: usize,
    scales: Scales<'a>,
}

impl Weights<'_> {
    /// The segment that starts at `element`.
    fn segment<S: Words, P: MulAdd<S>>(self, element: usize) -> Self {
        let width = (self.width - element * P::BYTES).min(SEGMENT_VECTORS * S::LANES * P::BYTES);
        Self {
            bytes: &self.bytes[element * P::BYTES..],
            width,
            scales: self.scales.skip(element),
            ..self
        }
    }

    /// Vectors in a row, counting a ragged last one.
    fn depth<S: Words, P: MulAdd<S>>(self) -> usize {
        self.width.div_ceil(S::LANES * P::BYTES)
    }
}

/// Rows of packed activations.
#[derive(Clone, Copy)]
pub(super) struct Activations<'a> {
    pub elements: &'a [f32],
    pub rows: usize,
    /// Elements from one row to the next.
    pub stride: usize,
    pub order: Order,
}

/// The dot product of every row of `x` with every row of `w`.
pub(super) fn multiply<S: Words, P: MulAdd<S>>(
    s: S,
    mul_add: P,
    w: WeightTile,
    x: Activations,
    out: &mut [f32],
    scratch: &mut Stack,
) {
    let width = w.ty.row_bytes(w.columns);
    let w = Weights { bytes: w.data, rows: w.rows, stride: width, width, scales: Scales::of(w) };
    if COMPACT || x.order == Order::ByVector {
        dots::multiply(s, mul_add, w, x, out);
    } else {
        panels::multiply(s, mul_add, w, x, out, scratch);
    }
}

/// Widens `w` into `out`.
#[inline(always)]
pub(super) fn decode<S: Simd, E: Element>(s: S, w: WeightTile, out: &mut [f32]) {
    for (row, out) in w.data.chunks(w.columns * E::BYTES).zip(out.chunks_mut(w.columns)) {
        for column in (0..w.columns).step_by(S::LANES) {
            let values = E::load_some(s, &row[column * E::BYTES..]);
            s.store_some(&mut out[column..], Scales::of(w).apply::<S, E>(s, column, values));
        }
    }
}

/// The scalar GEMM: one accumulator for each output.
pub(super) fn reference<E: Element>(w: WeightTile, x: Activations, out: &mut [f32]) {
    for (n, row) in w.data.chunks_exact(w.columns * E::BYTES).take(w.rows).enumerate() {
        for (m, x) in x.elements.chunks_exact(x.stride).enumerate() {
            let weights = row.chunks_exact(E::BYTES).enumerate().map(|(column, bytes)| {
                Scales::of(w).apply::<_, E>(Scalar, column, E::load_some(Scalar, bytes))
            });
            out[m * w.rows + n] = weights.zip(x).fold(0.0, |sum, (w, x)| w * x + sum);
        }
    }
}
