//! The product for few rows of activations: weights are read once, where they lie.

use super::{Activations, Element, Product, STEPS, Scales, Weights};
use crate::kernels::compact::{COMPACT, across, zeros};
use crate::kernels::lookahead::Lookahead;
use crate::kernels::simd::{MAX_LANES, Strip, Words, enter};

/// Outputs of the largest register block: whole vectors on any instruction set.
const MOST_SUMS: usize = 16;

/// Overwrites `out`, whose rows are `w.rows` long.
pub fn multiply<S: Words, P: Product<S>>(
    s: S,
    product: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
) {
    out.fill(0.0);
    add(s, product, w, x, out);
}

/// Adds the products to `out`.
pub fn add<S: Words, P: Product<S>>(s: S, product: P, w: Weights, x: Activations, out: &mut [f32]) {
    match x.rows {
        // The fewer rows side by side, the faster memory is. These are enough to keep up with it.
        1 if const { S::LANES * P::BYTES >= 64 } => in_blocks::<S, P, 1, 2>(s, product, w, x, out),
        1 => in_blocks::<S, P, 1, 4>(s, product, w, x, out),
        2 if const { !COMPACT } => in_blocks::<S, P, 2, 4>(s, product, w, x, out),
        _ if const { S::REGISTERS < 32 } => in_blocks::<S, P, 4, 2>(s, product, w, x, out),
        _ => in_blocks::<S, P, 4, 4>(s, product, w, x, out),
    }
}

/// Blocks of `M` rows of activations by `N` rows of weights.
#[inline(never)]
fn in_blocks<S: Words, P: Product<S>, const M: usize, const N: usize>(
    s: S,
    product: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
) {
    let steps = w.steps::<S, P>();
    // All blocks that use the same weights share out the fetching of the next.
    let pace = (N * S::LANES * P::BYTES).div_ceil(x.rows.div_ceil(M));
    enter!(s, {
        let mut lanes = [[0.0; MAX_LANES]; MOST_SUMS];
        let mut lookahead = Lookahead::start(s, w.bytes, N * w.stride);
        for first_n in (0..w.rows).step_by(N) {
            // Blocks at an edge repeat their last row, and drop its results.
            let mut weights = [w.bytes; N];
            for j in 0..N {
                weights[j] = &w.bytes[(first_n + j).min(w.rows - 1) * w.stride..][..w.width];
            }
            for first_m in (0..x.rows).step_by(M) {
                let mut cells = [x.cells; M];
                for i in 0..M {
                    let row = (first_m + i).min(x.rows - 1);
                    cells[i] = &x.cells[row * x.stride..][..steps * S::LANES];
                }
                let mut sums = [0.0; MOST_SUMS];
                let place = |sum: usize| {
                    let (m, n) = (first_m + sum / N, first_n + sum % N);
                    (m < x.rows && n < w.rows).then_some(m * w.rows + n)
                };
                for sum in 0..M * N {
                    sums[sum] = place(sum).map_or(0.0, |at| out[at]);
                }
                block(
                    s,
                    product,
                    weights,
                    w.scales,
                    cells,
                    (&mut sums, &mut lanes),
                    (&mut lookahead, pace),
                );
                for sum in 0..M * N {
                    if let Some(at) = place(sum) {
                        out[at] = sums[sum];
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
    (sums, lanes): (&mut [f32; MOST_SUMS], &mut [[f32; MAX_LANES]; MOST_SUMS]),
    (lookahead, pace): (&mut Lookahead, usize),
) {
    let vector_bytes = S::LANES * P::BYTES;
    let (whole, steps) = (w[0].len() / vector_bytes, w[0].len().div_ceil(vector_bytes));
    assert!(w.iter().all(|row| row.len() == w[0].len()));
    assert!(x.iter().all(|row| row.len() == steps * S::LANES));
    for first in (0..steps).step_by(STEPS) {
        let end = steps.min(first + STEPS);
        let mut chains = zeros::<S, M, N>(s);
        for step in first..end.min(whole) {
            lookahead.advance(s, pace, N * vector_bytes);
            across!(j in N {
                // SAFETY: every row has `whole` vectors of weights and `steps` of activations.
                unsafe {
                    let at = w[j].as_ptr().add(step * vector_bytes);
                    let weights =
                        scales.apply::<S, P::Cell>(s, step * S::LANES, P::Cell::read(s, at));
                    across!(i in M {
                        let cells = s.read(x[i].as_ptr().add(step * S::LANES));
                        chains[i][j] = product.mul_add(s, weights, cells, chains[i][j]);
                    });
                }
            });
        }
        across!(i in M {
            across!(j in N {
                s.store(&mut lanes[i * N + j], chains[i][j]);
            });
        });
        // Rows of a scaled type are whole vectors.
        if end > whole {
            for j in 0..N {
                let weights = P::Cell::load_some(s, &w[j][whole * vector_bytes..]);
                for i in 0..M {
                    // SAFETY: the row has `steps` vectors, and `lanes` has room for any vector.
                    unsafe {
                        let cells = s.read(x[i].as_ptr().add(whole * S::LANES));
                        let chain = lanes[i * N + j].as_mut_ptr();
                        s.write(chain, product.mul_add(s, weights, cells, s.read(chain)));
                    }
                }
            }
        }
        if M == 1 {
            for j in 0..N {
                sums[j] = lanes[j][..S::LANES].iter().fold(sums[j], |sum, chain| sum + chain);
            }
            continue;
        }
        // Transposed, each vector is the same chain of `LANES` outputs.
        for first in (0..M * N).step_by(S::LANES) {
            let bytes = bytemuck::cast_slice(&lanes[first..]);
            let strip = Strip::new(bytes, 4 * MAX_LANES, S::LANES, 4 * S::LANES);
            let mut total = s.load(&sums[first..]);
            for four in 0..S::LANES / 4 {
                let [a, b, c, d] = strip.read(s, 16 * four);
                total = s.add(s.add(total, s.as_floats(a)), s.as_floats(b));
                total = s.add(s.add(total, s.as_floats(c)), s.as_floats(d));
            }
            s.store(&mut sums[first..], total);
        }
    }
}
