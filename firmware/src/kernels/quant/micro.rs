//! The micro-kernel: panels of weights against rows of activations.

use core::array::from_fn;

use super::activations::ActivationRun;
use super::formats::vectors;
use super::panel::{LEVELS, Layout, MINIMUM, OFFSET, SIX_BITS, WIDE};
use crate::kernels::simd::{ByteDot, align_spills, enter};

/// The same runs of some weight rows and of all rows of activations.
pub struct MicroGemm<'a, S: ByteDot> {
    /// One panel after another, for `LANES` weight rows each.
    pub panels: &'a [S::I],
    pub weight_rows: usize,
    pub runs: usize,
    /// The base-2 logarithm of the offset of [`OFFSET`] and [`SIX_BITS`] levels.
    pub offset_bits: usize,
    pub x: &'a [ActivationRun],
    pub x_rows: usize,
    pub x_stride: usize,
    pub out_stride: usize,
    /// Whether the outputs have yet to be written.
    pub fresh: bool,
}

impl<const KIND: u8, const GROUPS: usize> Layout<KIND, GROUPS> {
    /// Adds the dot products of one micro-GEMM to `out`.
    pub fn multiply<S: ByteDot>(s: S, gemm: &MicroGemm<S>, out: &mut [f32]) {
        enter!(s, {
            align_spills();
            for first in (0..gemm.x_rows).step_by(4) {
                let mut row = 0;
                while S::REGISTERS >= 32 && row + S::LANES < gemm.weight_rows {
                    Self::block::<S, 4, 2>(s, gemm, first, row, out);
                    row += 2 * S::LANES;
                }
                while row < gemm.weight_rows {
                    Self::block::<S, 4, 1>(s, gemm, first, row, out);
                    row += S::LANES;
                }
            }
        });
    }

    /// `M` rows of activations from `first` on, against `N` panels from weight row `row` on.
    #[inline(always)]
    fn block<S: ByteDot, const M: usize, const N: usize>(
        s: S,
        gemm: &MicroGemm<S>,
        first: usize,
        row: usize,
        out: &mut [f32],
    ) {
        let MicroGemm { runs, weight_rows, out_stride, .. } = *gemm;
        // The last block repeats its last row, and writes the same results again.
        let m: [usize; M] = from_fn(|i| (first + i).min(gemm.x_rows - 1));
        let x = m.map(|m| &gemm.x[m * gemm.x_stride..][..runs]);
        let length = runs * Self::VECTORS;
        let panels: [_; N] = from_fn(|j| &gemm.panels[(row / S::LANES + j) * length..][..length]);
        let outputs = |i: usize, j: usize| {
            m[i] * out_stride + row + j * S::LANES..m[i] * out_stride + weight_rows
        };

        let mut sums = [[s.splat(0.0); N]; M];
        if !gemm.fresh {
            for i in 0..M {
                for j in 0..N {
                    sums[i][j] = s.load_some(&out[outputs(i, j)]);
                }
            }
        }
        // The blocks of one row of activations divide among them the prefetching of the next rows.
        let upcoming =
            gemm.x.as_ptr().wrapping_add((first + M + row / (N * S::LANES) % M) * gemm.x_stride);
        for run in 0..runs {
            s.prefetch(upcoming.wrapping_add(run).cast());
            // SAFETY: the rows and the panels were cut to `runs` runs above.
            let (x, w) = unsafe {
                let vectors = run * Self::VECTORS..(run + 1) * Self::VECTORS;
                (x.map(|x| x.get_unchecked(run)), panels.map(|w| w.get_unchecked(vectors.clone())))
            };
            Self::add_run(s, w, x, gemm.offset_bits, &mut sums);
        }
        for i in 0..M {
            for j in 0..N {
                s.store_some(&mut out[outputs(i, j)], sums[i][j]);
            }
        }
    }

    /// Adds a run to `sums`. All GEMMs go through here, which gives them one order.
    #[inline(always)]
    pub fn add_run<S: ByteDot, const M: usize, const N: usize>(
        s: S,
        w: [&[S::I]; N],
        x: [&ActivationRun; M],
        offset_bits: usize,
        sums: &mut [[S::F; N]; M],
    ) {
        // A loop this long might not be unrolled.
        Self::add_group(s, w, x, 0, offset_bits, sums);
        if GROUPS == 2 {
            Self::add_group(s, w, x, 1, offset_bits, sums);
        }
    }

    #[inline(always)]
    fn add_group<S: ByteDot, const M: usize, const N: usize>(
        s: S,
        w: [&[S::I]; N],
        x: [&ActivationRun; M],
        group: usize,
        offset_bits: usize,
        sums: &mut [[S::F; N]; M],
    ) {
        let span = if GROUPS == 1 { 2 } else { group };
        // Starting from minus the offset times the sum of the activations cancels the offset.
        let mut dots = [[s.word(0); N]; M];
        for i in 0..M {
            let negated_sum = s.word(x[i].negated_sums[span] as u32);
            match KIND {
                // The compiler would shift it as a scalar, and then move it into a vector.
                OFFSET | SIX_BITS => {
                    dots[i] = [s.shift_left(s.opaque(negated_sum), offset_bits); N]
                }
                WIDE if S::WIDE_OFFSET == 128 => dots[i] = [s.shift_left(negated_sum, 7); N],
                _ => {}
            }
        }
        // A lone sum would make each product wait for the one before, so it gets a second.
        let is_lone = M * N * GROUPS == 1;
        let mut second = s.word(0);
        let step = if KIND == WIDE || KIND == SIX_BITS { 2 } else { 4 };
        for part in 0..LEVELS / GROUPS / step {
            let at = group * LEVELS / GROUPS + step * part;
            for i in 0..M {
                let fours: [u32; LEVELS] = bytemuck::cast(x[i].levels);
                for j in 0..N {
                    let dot = if is_lone && part % 2 == 1 { &mut second } else { &mut dots[i][j] };
                    *dot = Self::dot(s, *dot, &w[j][at..], &fours[at..]);
                }
            }
        }
        dots[0][0] = s.add_words(dots[0][0], second);
        if M * N == 1 && KIND != WIDE {
            // The compiler would start on the next group before this one is summed, and spill.
            dots[0][0] = s.as_words(s.settle(s.as_floats(dots[0][0])));
        }
        for i in 0..M {
            for j in 0..N {
                let scale = s.mul(s.as_floats(w[j][LEVELS + group]), s.splat(x[i].scale));
                sums[i][j] = s.mul_add(s.to_floats(dots[i][j]), scale, sums[i][j]);
                if KIND == MINIMUM {
                    let minimum = s.as_floats(w[j][LEVELS + GROUPS + group]);
                    sums[i][j] = s.mul_add(minimum, s.splat(x[i].scaled_sums[span]), sums[i][j]);
                }
            }
        }
    }

    /// Adds to `sum` the products of the first two vectors of levels, or four of small ones.
    #[inline(always)]
    fn dot<S: ByteDot>(s: S, sum: S::I, w: &[S::I], x: &[u32]) -> S::I {
        // The compiler would reorder the additions of the narrow kinds, and spill.
        match KIND {
            WIDE => s.dot_wide(sum, [w[0], w[1]], vectors!(2, |i| s.word(x[i]))),
            SIX_BITS => s.opaque(s.dot_narrow(sum, [w[0], w[1]], vectors!(2, |i| s.word(x[i])))),
            _ => s.opaque(s.dot_small(sum, vectors!(4, |i| w[i]), vectors!(4, |i| s.word(x[i])))),
        }
    }
}
