//! GEMM for many rows of activations: outer products with weights packed in scratch.
//!
//! One segment of the weights is widened and transposed into *panels* of [`VECTORS`] vectors of
//! rows, laid out `[accumulator][panel][k][row]`. The micro-kernel streams them in that order from
//! the second-level cache, while one accumulator's activations and its outputs stay in the first.

use super::pack::restore_vector_order;
use super::{Activations, MulAdd, Order, SEGMENT_VECTORS, Segment, Weights, dots};
use crate::kernels::simd::{LaneRows, Words, enter};
use crate::sram::Stack;

/// Vectors across a panel. With 8 or 4 rows of activations, the sums take three quarters of the
/// registers.
const VECTORS: usize = 3;

/// The most panels that are packed at a time. They must stay in the second-level cache.
pub const MAX_PANELS: usize = 4;

/// Floats in a cache line. Accumulators' weights are an odd number of lines apart, to spread over
/// the cache's sets.
const LINE: usize = 16;

/// Weight rows in a panel.
pub fn panel_rows<S: Words>(_: S) -> usize {
    VECTORS * S::LANES
}

/// Scratch that is enough for each panel of rows that have `columns` weights.
pub fn panel_bytes<S: Words>(s: S, columns: usize) -> usize {
    4 * S::LANES * (panel_rows(s) * columns.div_ceil(S::LANES).min(SEGMENT_VECTORS) + 2 * LINE)
}

fn accumulator_floats(rows: usize, depth: usize) -> usize {
    (rows * depth).next_multiple_of(LINE) | LINE
}

/// Overwrites `out`, whose rows are `w.rows` long.
pub fn multiply<S: Words, P: MulAdd<S>>(
    s: S,
    mul_add: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
    scratch: &mut Stack,
) {
    let mut scratch = scratch.frame();
    let bytes = panel_bytes(s, w.width.div_ceil(P::BYTES));
    let count = (scratch.free_bytes() / bytes).min(w.rows.div_ceil(panel_rows(s))).min(MAX_PANELS);
    let panels = scratch.alloc::<f32>(count * bytes / 4).unwrap_or_default();
    if panels.is_empty() {
        return without_scratch(s, mul_add, w, x, out);
    }
    for first in (0..w.rows).step_by(count * panel_rows(s)) {
        let rows = (w.rows - first).min(count * panel_rows(s));
        let group = Weights { bytes: &w.bytes[first * w.stride..], rows, ..w };
        for element in (0..w.width.div_ceil(P::BYTES)).step_by(SEGMENT_VECTORS * S::LANES) {
            let segment = group.segment::<S, P>(element);
            pack_panels::<S, P>(s, segment, panels);
            let gemm = PanelGemm {
                panels,
                rows,
                depth: segment.depth::<S, P>(),
                x: Activations { elements: &x.elements[element..], ..x },
                out_stride: w.rows,
                fresh: element == 0,
            };
            if S::REGISTERS >= 32 {
                gemm.run::<S, P, 8>(s, mul_add, &mut out[first..]);
            } else {
                gemm.run::<S, P, 4>(s, mul_add, &mut out[first..]);
            }
        }
    }
}

fn without_scratch<S: Words, P: MulAdd<S>>(
    s: S,
    mul_add: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
) {
    let mut elements: Segment = [0.0; _];
    out.fill(0.0);
    for (accumulators, out) in x.elements.chunks(x.stride).zip(out.chunks_exact_mut(w.rows)) {
        for element in (0..w.width.div_ceil(P::BYTES)).step_by(SEGMENT_VECTORS * S::LANES) {
            let segment = w.segment::<S, P>(element);
            restore_vector_order::<S>(
                &accumulators[element..][..segment.depth::<S, P>() * S::LANES],
                &mut elements,
            );
            let row =
                Activations { elements: &elements, rows: 1, stride: 0, order: Order::ByVector };
            dots::add(s, mul_add, segment, row, out);
        }
    }
}

#[inline(never)]
fn pack_panels<S: Words, P: MulAdd<S>>(s: S, w: Weights, panels: &mut [f32]) {
    let depth = w.depth::<S, P>();
    let panel_rows = panel_rows(s);
    let accumulator_floats = accumulator_floats(w.rows.next_multiple_of(panel_rows), depth);
    let per_word = 4 / P::BYTES;
    enter!(s, {
        for row in (0..w.rows).step_by(S::LANES) {
            let bytes = &w.bytes[row * w.stride..];
            let strip = LaneRows::new(bytes, w.stride, S::LANES.min(w.rows - row), w.width);
            let start = row / panel_rows * panel_rows * depth + row % panel_rows;
            for at in (0..depth * S::LANES * P::BYTES).step_by(16) {
                // Each of four passes over a cache line fetches a quarter of the next strip's rows.
                for next in 0..S::LANES / 4 {
                    let next = S::LANES + at / 16 % 4 * (S::LANES / 4) + next;
                    s.prefetch(bytes.as_ptr().wrapping_add(next * w.stride + at / 64 * 64));
                }
                let words = strip.read_padded(s, at);
                for i in 0..4 * per_word {
                    let element = at / P::BYTES + i;
                    let accumulator = element % S::LANES;
                    let k_index = element / S::LANES;
                    // Sixteen bytes may hold more elements than a vector has lanes.
                    if 4 * per_word <= S::LANES || k_index < depth {
                        let to = &mut panels
                            [accumulator * accumulator_floats + start + k_index * panel_rows..];
                        let values = P::element(s, words[i / per_word], i % per_word);
                        s.store(to, w.scales.apply::<S, P::Storage>(s, at, values));
                    }
                }
            }
        }
    });
}

/// One segment of a group of weight rows against all activations.
struct PanelGemm<'a> {
    panels: &'a [f32],
    rows: usize,
    depth: usize,
    x: Activations<'a>,
    out_stride: usize,
    /// Whether the outputs have yet to be written.
    fresh: bool,
}

impl PanelGemm<'_> {
    #[inline(never)]
    fn run<S: Words, P: MulAdd<S>, const M: usize>(&self, s: S, mul_add: P, out: &mut [f32]) {
        let Self { panels, rows, depth, x, out_stride, fresh } = *self;
        let panel_rows = panel_rows(s);
        let padded_rows = rows.next_multiple_of(panel_rows);
        let accumulator_floats = accumulator_floats(padded_rows, depth);
        assert!(
            panels.len() >= S::LANES * accumulator_floats && padded_rows <= MAX_PANELS * panel_rows
        );
        assert!(x.elements.len() >= (x.rows - 1) * x.stride + S::LANES * depth);
        // A block's sums stay here for all accumulators: aligned, close together, and with no edges.
        let mut sums = [[[s.splat(0.0); VECTORS]; M]; MAX_PANELS];
        enter!(s, {
            for first in (0..x.rows).step_by(M) {
                let height = M.min(x.rows - first);
                for i in 0..height {
                    let out = &out[(first + i) * out_stride..][..rows];
                    for (at, out) in out.chunks(S::LANES).enumerate() {
                        let sum = if fresh { s.splat(0.0) } else { s.load_some(out) };
                        sums[at / VECTORS][i][at % VECTORS] = sum;
                    }
                }
                for accumulator in 0..S::LANES {
                    // The last block repeats its last row, and drops those results.
                    let mut elements = [x.elements.as_ptr(); M];
                    for i in 0..M {
                        let row = first + i.min(height - 1);
                        elements[i] =
                            elements[i].wrapping_add(row * x.stride + accumulator * depth);
                    }
                    // Each accumulator prefetches its part of the next block's activations.
                    let row = accumulator * M / S::LANES;
                    let part = accumulator * M % S::LANES;
                    let upcoming = (first + M + row) * x.stride + part * depth;
                    let upcoming = x.elements.as_ptr().wrapping_add(upcoming);
                    for (row, sums) in (0..rows).step_by(panel_rows).zip(&mut sums) {
                        let panel =
                            panels[accumulator * accumulator_floats + row * depth..].as_ptr();
                        let block = Block { elements, panel, depth, upcoming };
                        // SAFETY: the assertions above cover `depth` of each accumulator and panel.
                        unsafe {
                            match (rows - row).div_ceil(S::LANES) {
                                1 => block.add_to::<S, P, 1>(s, mul_add, sums),
                                2 => block.add_to::<S, P, 2>(s, mul_add, sums),
                                _ => block.add_to::<S, P, VECTORS>(s, mul_add, sums),
                            }
                        }
                    }
                }
                for i in 0..height {
                    let out = &mut out[(first + i) * out_stride..][..rows];
                    for (at, out) in out.chunks_mut(S::LANES).enumerate() {
                        s.store_some(out, sums[at / VECTORS][i][at % VECTORS]);
                    }
                }
            }
        });
    }
}

/// One accumulator's terms of `M` rows of activations, against one panel.
struct Block<const M: usize> {
    elements: [*const f32; M],
    panel: *const f32,
    depth: usize,
    /// `M * depth` elements that are needed soon.
    upcoming: *const f32,
}

impl<const M: usize> Block<M> {
    /// The micro-kernel, for the first `N` vectors of the panel.
    ///
    /// # Safety
    /// The panel and each row of elements must have `depth` k indices.
    #[inline(always)]
    unsafe fn add_to<S: Words, P: MulAdd<S>, const N: usize>(
        &self,
        s: S,
        mul_add: P,
        sums: &mut [[S::F; VECTORS]; M],
    ) {
        let Self { elements, panel, depth, upcoming } = *self;
        let mut accumulators = [[s.splat(0.0); N]; M];
        for k_index in 0..depth {
            s.prefetch(upcoming.wrapping_add(M * k_index).cast());
            let mut weights = [s.splat(0.0); N];
            for j in 0..N {
                // SAFETY: the caller vouches for this k index of the panel.
                weights[j] = unsafe { s.read(panel.add((k_index * VECTORS + j) * S::LANES)) };
            }
            for i in 0..M {
                // SAFETY: the caller vouches for this k index of each row.
                let element = s.splat(unsafe { *elements[i].add(k_index) });
                for j in 0..N {
                    accumulators[i][j] =
                        s.settle(mul_add.mul_add(s, weights[j], element, accumulators[i][j]));
                }
            }
        }
        for i in 0..M {
            for j in 0..N {
                sums[i][j] = s.add(sums[i][j], accumulators[i][j]);
            }
        }
    }
}
