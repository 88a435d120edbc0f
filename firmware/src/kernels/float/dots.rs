//! GEMV, and GEMM for few rows of activations: weights are read once, in place.

use core::mem::MaybeUninit;

use super::{Activations, Element, Fp8, MulAdd, SEGMENT_VECTORS, Scales, Weights};
use crate::kernels::compact::{COMPACT, across, zeros};
use crate::kernels::lookahead::Lookahead;
use crate::kernels::simd::{Aligned, LaneRows, MAX_LANES, Words, enter};

/// Outputs of the largest register block: whole vectors on any instruction set.
const MAX_SUMS: usize = 16;

/// Overwrites `out`, whose rows are `w.rows` long.
pub fn multiply<S: Words, P: MulAdd<S>>(
    s: S,
    mul_add: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
) {
    out.fill(0.0);
    add(s, mul_add, w, x, out);
}

/// Adds the products to `out`.
pub fn add<S: Words, P: MulAdd<S>>(s: S, mul_add: P, w: Weights, x: Activations, out: &mut [f32]) {
    match x.rows {
        // The fewer rows side by side, the faster memory is. These are enough to keep up with it.
        1 if const { S::LANES * P::BYTES >= 64 } => in_blocks::<S, P, 1, 2>(s, mul_add, w, x, out),
        1 => in_blocks::<S, P, 1, 4>(s, mul_add, w, x, out),
        2 if const { !COMPACT } => in_blocks::<S, P, 2, 4>(s, mul_add, w, x, out),
        _ if const { S::REGISTERS < 32 } => in_blocks::<S, P, 4, 2>(s, mul_add, w, x, out),
        _ => in_blocks::<S, P, 4, 4>(s, mul_add, w, x, out),
    }
}

/// Blocks of `M` rows of activations by `N` rows of weights.
#[inline(never)]
fn in_blocks<S: Words, P: MulAdd<S>, const M: usize, const N: usize>(
    s: S,
    mul_add: P,
    w: Weights,
    x: Activations,
    out: &mut [f32],
) {
    let depth = w.depth::<S, P>();
    // All blocks that use the same weights divide among them the prefetching of the next.
    let pace = (N * S::LANES * P::BYTES).div_ceil(x.rows.div_ceil(M));
    enter!(s, {
        let mut lanes = [[0.0; MAX_LANES]; MAX_SUMS];
        let mut lookahead = Lookahead::start(s, w.bytes, N * w.stride);
        for first_n in (0..w.rows).step_by(N) {
            // Blocks at an edge repeat their last row, and drop its results.
            let mut weights = [w.bytes; N];
            for j in 0..N {
                weights[j] = &w.bytes[(first_n + j).min(w.rows - 1) * w.stride..][..w.width];
            }
            for first_m in (0..x.rows).step_by(M) {
                let mut elements = [x.elements; M];
                for i in 0..M {
                    let row = (first_m + i).min(x.rows - 1);
                    elements[i] = &x.elements[row * x.stride..][..depth * S::LANES];
                }
                let mut sums = [0.0; MAX_SUMS];
                let place = |sum: usize| {
                    let m = first_m + sum / N;
                    let n = first_n + sum % N;
                    (m < x.rows && n < w.rows).then_some(m * w.rows + n)
                };
                for sum in 0..M * N {
                    sums[sum] = place(sum).map_or(0.0, |at| out[at]);
                }
                block(
                    s,
                    mul_add,
                    weights,
                    w.scales,
                    elements,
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
fn block<S: Words, P: MulAdd<S>, const M: usize, const N: usize>(
    s: S,
    mul_add: P,
    w: [&[u8]; N],
    scales: Scales,
    x: [&[f32]; M],
    (sums, lanes): (&mut [f32; MAX_SUMS], &mut [[f32; MAX_LANES]; MAX_SUMS]),
    (lookahead, pace): (&mut Lookahead, usize),
) {
    let vector_bytes = S::LANES * P::BYTES;
    let whole = w[0].len() / vector_bytes;
    let depth = w[0].len().div_ceil(vector_bytes);
    assert!(w.iter().all(|row| row.len() == w[0].len()));
    assert!(x.iter().all(|row| row.len() == depth * S::LANES));
    for first in (0..depth).step_by(SEGMENT_VECTORS) {
        let end = depth.min(first + SEGMENT_VECTORS);
        let mut accumulators = zeros::<S, M, N>(s);
        // It takes three times the code, and on Arm an image must fit a flash slot.
        if const { P::Storage::SCALED && cfg!(target_arch = "x86_64") } {
            for column in (first * S::LANES..end * S::LANES).step_by(Scales::COLUMNS) {
                let factor = scales.factor(s, column);
                add_fp8_block(s, w, factor, x, column, &mut accumulators, (lookahead, pace));
            }
        } else {
            for k_index in first..end.min(whole) {
                lookahead.advance(s, pace, N * vector_bytes);
                across!(j in N {
                    // SAFETY: every row has `whole` vectors of weights and `depth` of activations.
                    unsafe {
                        let weights = P::Storage::read(s, w[j].as_ptr().add(k_index * vector_bytes));
                        let weights = scales.apply::<S, P::Storage>(s, k_index * S::LANES, weights);
                        across!(i in M {
                            let elements = s.read(x[i].as_ptr().add(k_index * S::LANES));
                            accumulators[i][j] = mul_add.mul_add(s, weights, elements, accumulators[i][j]);
                        });
                    }
                });
            }
        }
        across!(i in M {
            across!(j in N {
                s.store(&mut lanes[i * N + j], accumulators[i][j]);
            });
        });
        // Rows of a scaled type are whole vectors.
        if end > whole {
            for j in 0..N {
                let weights = P::Storage::load_some(s, &w[j][whole * vector_bytes..]);
                for i in 0..M {
                    // SAFETY: the row has `depth` vectors, and `lanes` has room for any vector.
                    unsafe {
                        let elements = s.read(x[i].as_ptr().add(whole * S::LANES));
                        let accumulator = lanes[i * N + j].as_mut_ptr();
                        s.write(
                            accumulator,
                            mul_add.mul_add(s, weights, elements, s.read(accumulator)),
                        );
                    }
                }
            }
        }
        if M == 1 {
            for j in 0..N {
                sums[j] =
                    lanes[j][..S::LANES].iter().fold(sums[j], |sum, accumulator| sum + accumulator);
            }
            continue;
        }
        // Transposed, each vector is the same accumulator of `LANES` outputs.
        for first in (0..M * N).step_by(S::LANES) {
            let bytes = bytemuck::cast_slice(&lanes[first..]);
            let strip = LaneRows::new(bytes, 4 * MAX_LANES, S::LANES, 4 * S::LANES);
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

/// Adds the products of the FP8 weights from `column` on that share `factor`.
///
/// They are first stored as F16. That takes twice as many at a time as widening them does, and
/// Zen 3 widens an F16 from memory faster than from a register.
#[inline(always)]
fn add_fp8_block<S: Words, const M: usize, const N: usize>(
    s: S,
    w: [&[u8]; N],
    factor: S::F,
    x: [&[f32]; M],
    column: usize,
    accumulators: &mut [[S::F; N]; M],
    (lookahead, pace): (&mut Lookahead, usize),
) {
    const COLUMNS: usize = Scales::COLUMNS;
    let mut halves = Aligned([[MaybeUninit::uninit(); COLUMNS]; N]);
    for j in 0..N {
        let row = &w[j][column..][..COLUMNS];
        for at in 0..COLUMNS {
            halves.0[j][at].write(Fp8::to_f16(row[at]));
        }
    }
    let x = x.map(|x| &x[column..][..COLUMNS]);
    // Two vectors of four rows are at least a cache line to prefetch.
    for at in (0..COLUMNS).step_by(2 * S::LANES) {
        lookahead.advance(s, 2 * pace, 2 * N * S::LANES);
        for vector in 0..2 {
            let at = at + vector * S::LANES;
            for j in 0..N {
                // SAFETY: the slice has a vector of values, all written above.
                let weights = unsafe { s.read_f16(halves.0[j][at..][..S::LANES].as_ptr().cast()) };
                let weights = s.mul(weights, factor);
                for i in 0..M {
                    accumulators[i][j] =
                        s.mul_add(weights, s.load(&x[i][at..]), accumulators[i][j]);
                }
            }
        }
    }
}
