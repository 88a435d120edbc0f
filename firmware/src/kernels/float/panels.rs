//! The product for many rows of activations: outer products with weights packed in scratch.
//!
//! One segment of the weights is widened and transposed into *panels* of [`VECTORS`] vectors of
//! rows, laid out `[chain][panel][step][row]`. The micro-kernel streams them in that order from the
//! second-level cache, while a chain of activations and its outputs stay in the first.

use super::pack::restore_steps;
use super::{Activations, Order, Product, STEPS, Segment, Weights, dots};
use crate::kernels::simd::{Strip, Words, enter};
use crate::sram::Stack;

/// Vectors across a panel. With 8 or 4 rows of activations, the sums take three quarters of the
/// registers.
const VECTORS: usize = 3;

/// The most panels that are packed at a time. They must stay in the second-level cache.
pub const MOST_PANELS: usize = 4;

/// Floats in a cache line. Chains are an odd number of lines apart, to spread over the cache's sets.
const LINE: usize = 16;

/// Weight rows in a panel.
pub fn panel_rows<S: Words>(_: S) -> usize {
    VECTORS * S::LANES
}

/// Scratch that is enough for each panel of rows that have `columns` weights.
pub fn panel_bytes<S: Words>(s: S, columns: usize) -> usize {
    4 * S::LANES * (panel_rows(s) * columns.div_ceil(S::LANES).min(STEPS) + 2 * LINE)
}

fn chain_floats(rows: usize, steps: usize) -> usize {
    (rows * steps).next_multiple_of(LINE) | LINE
}

/// Overwrites `out`, whose rows are `w.rows` long.
pub fn multiply<S: Words, P: Product<S>>(
    s: S,
    product: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
    scratch: &mut Stack,
) {
    let mut scratch = scratch.frame();
    let bytes = panel_bytes(s, w.width.div_ceil(P::BYTES));
    let count = (scratch.free_bytes() / bytes).min(w.rows.div_ceil(panel_rows(s))).min(MOST_PANELS);
    let panels = scratch.take::<f32>(count * bytes / 4).unwrap_or_default();
    if panels.is_empty() {
        return without_scratch(s, product, w, x, out);
    }
    for first in (0..w.rows).step_by(count * panel_rows(s)) {
        let rows = (w.rows - first).min(count * panel_rows(s));
        let group = Weights { bytes: &w.bytes[first * w.stride..], rows, ..w };
        for cell in (0..w.width.div_ceil(P::BYTES)).step_by(STEPS * S::LANES) {
            let segment = group.segment::<S, P>(cell);
            pack_panels::<S, P>(s, segment, panels);
            let pass = Pass {
                panels,
                rows,
                steps: segment.steps::<S, P>(),
                x: Activations { cells: &x.cells[cell..], ..x },
                out_stride: w.rows,
                fresh: cell == 0,
            };
            if S::REGISTERS >= 32 {
                pass.run::<S, P, 8>(s, product, &mut out[first..]);
            } else {
                pass.run::<S, P, 4>(s, product, &mut out[first..]);
            }
        }
    }
}

fn without_scratch<S: Words, P: Product<S>>(
    s: S,
    product: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
) {
    let mut cells: Segment = [0.0; _];
    out.fill(0.0);
    for (chains, out) in x.cells.chunks(x.stride).zip(out.chunks_exact_mut(w.rows)) {
        for cell in (0..w.width.div_ceil(P::BYTES)).step_by(STEPS * S::LANES) {
            let segment = w.segment::<S, P>(cell);
            restore_steps::<S>(&chains[cell..][..segment.steps::<S, P>() * S::LANES], &mut cells);
            let row = Activations { cells: &cells, rows: 1, stride: 0, order: Order::Steps };
            dots::add(s, product, segment, row, out);
        }
    }
}

#[inline(never)]
fn pack_panels<S: Words, P: Product<S>>(s: S, w: Weights, panels: &mut [f32]) {
    let (steps, panel_rows) = (w.steps::<S, P>(), panel_rows(s));
    let chain_floats = chain_floats(w.rows.next_multiple_of(panel_rows), steps);
    let per_word = 4 / P::BYTES;
    enter!(s, {
        for row in (0..w.rows).step_by(S::LANES) {
            let bytes = &w.bytes[row * w.stride..];
            let strip = Strip::new(bytes, w.stride, S::LANES.min(w.rows - row), w.width);
            let start = row / panel_rows * panel_rows * steps + row % panel_rows;
            for at in (0..steps * S::LANES * P::BYTES).step_by(16) {
                // Each of four passes over a cache line fetches a quarter of the next strip's rows.
                for next in 0..S::LANES / 4 {
                    let next = S::LANES + at / 16 % 4 * (S::LANES / 4) + next;
                    s.prefetch(bytes.as_ptr().wrapping_add(next * w.stride + at / 64 * 64));
                }
                let words = strip.read_padded(s, at);
                for i in 0..4 * per_word {
                    let cell = at / P::BYTES + i;
                    let (chain, step) = (cell % S::LANES, cell / S::LANES);
                    // Sixteen bytes may hold more cells than a vector has lanes.
                    if 4 * per_word <= S::LANES || step < steps {
                        let to = &mut panels[chain * chain_floats + start + step * panel_rows..];
                        let values = P::cell(s, words[i / per_word], i % per_word);
                        s.store(to, w.scales.apply::<S, P::Cell>(s, at, values));
                    }
                }
            }
        }
    });
}

/// One segment of a group of weight rows against all activations.
struct Pass<'a> {
    panels: &'a [f32],
    rows: usize,
    steps: usize,
    x: Activations<'a>,
    out_stride: usize,
    /// Whether the outputs have yet to be written.
    fresh: bool,
}

impl Pass<'_> {
    #[inline(never)]
    fn run<S: Words, P: Product<S>, const M: usize>(&self, s: S, product: P, out: &mut [f32]) {
        let Self { panels, rows, steps, x, out_stride, fresh } = *self;
        let (panel_rows, padded_rows) = (panel_rows(s), rows.next_multiple_of(panel_rows(s)));
        let chain_floats = chain_floats(padded_rows, steps);
        assert!(panels.len() >= S::LANES * chain_floats && padded_rows <= MOST_PANELS * panel_rows);
        assert!(x.cells.len() >= (x.rows - 1) * x.stride + S::LANES * steps);
        // A block's sums stay here for all chains: aligned, close together, and with no edges.
        let mut sums = [[[s.splat(0.0); VECTORS]; M]; MOST_PANELS];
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
                for chain in 0..S::LANES {
                    // The last block repeats its last row, and drops those results.
                    let mut cells = [x.cells.as_ptr(); M];
                    for i in 0..M {
                        let row = first + i.min(height - 1);
                        cells[i] = cells[i].wrapping_add(row * x.stride + chain * steps);
                    }
                    // Each chain fetches its share of the next block's activations.
                    let (row, part) = (chain * M / S::LANES, chain * M % S::LANES);
                    let upcoming = (first + M + row) * x.stride + part * steps;
                    let upcoming = x.cells.as_ptr().wrapping_add(upcoming);
                    for (row, sums) in (0..rows).step_by(panel_rows).zip(&mut sums) {
                        let panel = panels[chain * chain_floats + row * steps..].as_ptr();
                        let block = Block { cells, panel, steps, upcoming };
                        // SAFETY: the assertions above cover `steps` of each chain and panel.
                        unsafe {
                            match (rows - row).div_ceil(S::LANES) {
                                1 => block.add_to::<S, P, 1>(s, product, sums),
                                2 => block.add_to::<S, P, 2>(s, product, sums),
                                _ => block.add_to::<S, P, VECTORS>(s, product, sums),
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

/// One chain of `M` rows of activations against one panel.
struct Block<const M: usize> {
    cells: [*const f32; M],
    panel: *const f32,
    steps: usize,
    /// `M * steps` cells that are needed soon.
    upcoming: *const f32,
}

impl<const M: usize> Block<M> {
    /// The micro-kernel, for the first `N` vectors of the panel.
    ///
    /// # Safety
    /// The panel and each row of cells must have `steps` steps.
    #[inline(always)]
    unsafe fn add_to<S: Words, P: Product<S>, const N: usize>(
        &self,
        s: S,
        product: P,
        sums: &mut [[S::F; VECTORS]; M],
    ) {
        let Self { cells, panel, steps, upcoming } = *self;
        let mut chains = [[s.splat(0.0); N]; M];
        for step in 0..steps {
            s.prefetch(upcoming.wrapping_add(M * step).cast());
            let mut weights = [s.splat(0.0); N];
            for j in 0..N {
                // SAFETY: the caller vouches for this step of the panel.
                weights[j] = unsafe { s.read(panel.add((step * VECTORS + j) * S::LANES)) };
            }
            for i in 0..M {
                // SAFETY: the caller vouches for this step of each row.
                let cell = s.splat(unsafe { *cells[i].add(step) });
                for j in 0..N {
                    chains[i][j] = s.settle(product.mul_add(s, weights[j], cell, chains[i][j]));
                }
            }
        }
        for i in 0..M {
            for j in 0..N {
                sums[i][j] = s.add(sums[i][j], chains[i][j]);
            }
        }
    }
}
