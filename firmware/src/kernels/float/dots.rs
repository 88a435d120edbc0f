//! The product for few rows of activations: weights are read once, where they lie.

use core::array::from_fn;

use super::{Activations, Element, Product, STEPS, Scales, Weights};
use crate::kernels::simd::{MAX_LANES, Words, enter};

/// Bytes by which prefetches lead each stream of weights.
const AHEAD: usize = 1024;

/// Overwrites `out`, whose rows are `w.rows` long.
pub fn multiply<S: Words, P: Product<S>>(
    s: S,
    product: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
) {
    out.fill(0.0);
    match x.rows {
        1 => add::<S, P, 1, 8>(s, product, w, x, out),
        2 => add::<S, P, 2, 4>(s, product, w, x, out),
        _ if S::REGISTERS < 32 => add::<S, P, 4, 2>(s, product, w, x, out),
        _ => add::<S, P, 4, 4>(s, product, w, x, out),
    }
}

/// Adds the products to `out`, in blocks of `M` rows of activations by `N` rows of weights.
#[inline(never)]
pub fn add<S: Words, P: Product<S>, const M: usize, const N: usize>(
    s: S,
    product: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
) {
    let steps = w.steps::<S, P>();
    // Each of a block's weight rows comes from its own part of the tile and is followed by the next
    // row of that part. Memory serves `N` long streams faster than one.
    let part = w.rows.div_ceil(N);
    enter!(s, {
        for first_n in 0..part {
            // Blocks at an edge repeat their last row, and drop its results.
            let n: [usize; N] = from_fn(|i| first_n + i * part);
            let weights = n.map(|n| &w.bytes[n.min(w.rows - 1) * w.stride..][..w.width]);
            for first_m in (0..x.rows).step_by(M) {
                let m: [usize; M] = from_fn(|i| first_m + i);
                let cells = m.map(|m| &x.cells[m.min(x.rows - 1) * x.stride..][..steps * S::LANES]);
                let mut sums = [[0.0; N]; M];
                let place = |i: usize, j: usize| {
                    (m[i] < x.rows && n[j] < w.rows).then_some(m[i] * w.rows + n[j])
                };
                for i in 0..M {
                    for j in 0..N {
                        sums[i][j] = place(i, j).map_or(0.0, |at| out[at]);
                    }
                }
                block(s, product, weights, w.scales, cells, &mut sums);
                for i in 0..M {
                    for j in 0..N {
                        if let Some(at) = place(i, j) {
                            out[at] = sums[i][j];
                        }
                    }
                }
            }
        }
    });
}

#[inline(always)]
fn block<S: Words, P: Product<S>, const M: usize, const N: usize>(
    s: S,
    product: P,
    w: [&[u8]; N],
    scales: Scales,
    x: [&[f32]; M],
    sums: &mut [[f32; N]; M],
) {
    let vector_bytes = S::LANES * P::BYTES;
    let (whole, steps) = (w[0].len() / vector_bytes, w[0].len().div_ceil(vector_bytes));
    assert!(w.iter().all(|row| row.len() == w[0].len()));
    assert!(x.iter().all(|row| row.len() == steps * S::LANES));
    for first in (0..steps).step_by(STEPS) {
        let end = steps.min(first + STEPS);
        let mut chains = [[s.splat(0.0); N]; M];
        for step in first..end.min(whole) {
            for j in 0..N {
                // SAFETY: every row has `whole` vectors of weights and `steps` of activations.
                unsafe {
                    let at = w[j].as_ptr().add(step * vector_bytes);
                    s.prefetch(at.wrapping_add(AHEAD));
                    let weights =
                        scales.apply::<S, P::Cell>(s, step * S::LANES, P::Cell::read(s, at));
                    for i in 0..M {
                        let cells = s.read(x[i].as_ptr().add(step * S::LANES));
                        chains[i][j] = product.mul_add(s, weights, cells, chains[i][j]);
                    }
                }
            }
        }
        let mut lanes = [[[0.0; MAX_LANES]; N]; M];
        for i in 0..M {
            for j in 0..N {
                s.store(&mut lanes[i][j], chains[i][j]);
            }
        }
        // Rows of a scaled type are whole vectors.
        if end > whole {
            for (i, x) in x.iter().enumerate() {
                for (w, lanes) in w.iter().zip(&mut lanes[i]) {
                    let weights = P::Cell::load_some(s, &w[whole * vector_bytes..]);
                    let cells = s.load(&x[whole * S::LANES..]);
                    let chains = product.mul_add(s, weights, cells, s.load(lanes));
                    s.store(lanes, chains);
                }
            }
        }
        for (sum, lanes) in sums.as_flattened_mut().iter_mut().zip(lanes.as_flattened()) {
            *sum = lanes[..S::LANES].iter().fold(*sum, |sum, chain| sum + chain);
        }
    }
}
