//! GEMM with weights stored `[K, N]`: each output has one accumulator, in ascending `k`.

use forebay_shared::weight::WeightType;

use super::element::I8;
use super::{Element, with_element};
use crate::kernels::compact::{COMPACT, across, zeros};
use crate::kernels::isa::with_floats;
use crate::kernels::simd::{LINE_BYTES, Simd, enter};
use crate::kernels::{Kernels, Strided};

/// The sizes of a GEMM of `[m, k]` and `[k, n]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Rows of activations.
    pub m: usize,
    /// Outputs for each row.
    pub n: usize,
    /// Terms in each sum.
    pub k: usize,
}

/// Rows of weights by which prefetches lead.
const ROWS_AHEAD: usize = 8;

/// Weights stored `[K, N]`.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub bytes: Strided<'a, u8>,
    /// What lies this many bytes past a weight, wrapping around, is fetched as the weight is read.
    pub ahead: usize,
}

impl Kernels {
    /// For ascending `k`, `acc[m][n] += x[m][k] * w[k][n]`. Rows of `w`, of a floating-point type,
    /// are `w_stride` bytes apart; rows of `x` are `x_stride` floats apart; `acc` is dense.
    #[expect(clippy::too_many_arguments)]
    pub fn accumulate_transposed(
        &self,
        ty: WeightType,
        w: &[u8],
        w_stride: usize,
        x: &[f32],
        x_stride: usize,
        shape: Shape,
        acc: &mut [f32],
    ) {
        assert!(Some(acc.len()) == shape.m.checked_mul(shape.n));
        if !acc.is_empty() && shape.k > 0 {
            let w = Strided::new(w, w_stride, shape.k, ty.row_bytes(shape.n));
            self.accumulate_strided(ty, w, Strided::new(x, x_stride, shape.m, shape.k), shape, acc);
        }
    }

    /// The same, for operands that have other cores' columns between their rows.
    pub(crate) fn accumulate_strided(
        &self,
        ty: WeightType,
        w: Strided<u8>,
        x: Strided<f32>,
        shape: Shape,
        acc: &mut [f32],
    ) {
        #[cfg(all(target_arch = "riscv64", target_os = "none"))]
        if let Some(rvv) = self.rvv {
            return rvv.accumulate(ty, crate::kernels::rvv::Operands { w, x, shape }, acc);
        }
        #[cfg(all(target_arch = "arm", feature = "bare"))]
        if let Some(helium) = self.helium {
            return helium.accumulate(ty, w, x, shape, acc);
        }
        let w = Rows { bytes: w, ahead: ROWS_AHEAD * w.stride() };
        with_floats!(self, |s| with_element!(ty, E, {
            accumulate::<_, E>(s, w, x, shape, acc)
        }, F32 => F32, F16 => F16, Bf16 => Bf16));
    }

    /// The same for F16, inside a kernel that has its token already.
    #[inline(always)]
    pub(in crate::kernels) fn accumulate_f16<S: Simd>(
        &self,
        s: S,
        w: Rows,
        x: Strided<f32>,
        shape: Shape,
        acc: &mut [f32],
    ) {
        #[cfg(all(target_arch = "riscv64", target_os = "none"))]
        if self.rvv.is_some() {
            return self.accumulate_strided(WeightType::F16, w.bytes, x, shape, acc);
        }
        #[cfg(all(target_arch = "arm", feature = "bare"))]
        if let Some(helium) = self.helium {
            return helium.accumulate_f16(w.bytes, x, shape, acc);
        }
        accumulate::<S, super::F16>(s, w, x, shape, acc);
    }
}

/// [`Kernels::accumulate_transposed`] for one type.
#[inline(never)]
fn accumulate<S: Simd, E: Element>(s: S, w: Rows, x: Strided<f32>, shape: Shape, acc: &mut [f32]) {
    let Shape { m, n, k } = shape;
    assert!(Some(acc.len()) == m.checked_mul(n));
    if acc.is_empty() || k == 0 {
        return;
    }
    assert!(w.bytes.holds(k, n * E::BYTES) && x.holds(m, k));
    let operands = Operands { w, x, shape, acc_stride: n };
    enter!(s, {
        let mut column = 0;
        if const { S::REGISTERS >= 32 && !COMPACT } {
            column = operands.strips::<S, E, 4>(s, column, acc);
        }
        column = operands.strips::<S, E, 2>(s, column, acc);
        operands.ragged::<S, E>(s, column, acc);
    });
}

/// The same for one group of a Q8_0 KV block, which is too narrow for wider strips. Rows of `acc`
/// are `acc_stride` floats apart, and no side of the shape is 0.
#[inline(never)]
pub fn accumulate_levels<S: Simd>(
    s: S,
    w: Rows,
    x: Strided<f32>,
    shape: Shape,
    acc: &mut [f32],
    acc_stride: usize,
) {
    let Shape { m, n, k } = shape;
    assert!(m > 0 && (m - 1).saturating_mul(acc_stride).saturating_add(n) <= acc.len());
    assert!(w.bytes.holds(k, n) && x.holds(m, k));
    let operands = Operands { w, x, shape, acc_stride };
    enter!(s, {
        let column = operands.strips::<S, I8, 2>(s, 0, acc);
        operands.ragged::<S, I8>(s, column, acc);
    });
}

/// Operands whose sizes were checked against the shape.
struct Operands<'a> {
    w: Rows<'a>,
    x: Strided<'a, f32>,
    shape: Shape,
    /// Floats from one row of the accumulators to the next.
    acc_stride: usize,
}

impl Operands<'_> {
    /// Does all whole strips of `C` vectors from `column` on, and returns the column after them.
    #[inline(always)]
    fn strips<S: Simd, E: Element, const C: usize>(
        &self,
        s: S,
        mut column: usize,
        acc: &mut [f32],
    ) -> usize {
        while column + C * S::LANES <= self.shape.n {
            let mut row = 0;
            while row < self.shape.m {
                // SAFETY: the strip ends within `n`, and each arm takes no more rows than are left.
                row += unsafe {
                    match self.shape.m - row {
                        left if left == 1 || COMPACT && left < 6 => {
                            self.block::<S, E, 1, C>(s, row, column, acc)
                        }
                        2 if !COMPACT => self.block::<S, E, 2, C>(s, row, column, acc),
                        3 | 5 if !COMPACT => self.block::<S, E, 3, C>(s, row, column, acc),
                        4 | 7 | 8 if !COMPACT => self.block::<S, E, 4, C>(s, row, column, acc),
                        _ => self.block::<S, E, 6, C>(s, row, column, acc),
                    }
                };
            }
            column += C * S::LANES;
        }
        column
    }

    /// Keeps `R` rows of `C` vectors in registers for all of `k`, and returns `R`.
    ///
    /// # Safety
    /// The block must lie within the shape, and `acc` must hold the shape's rows.
    #[inline(always)]
    unsafe fn block<S: Simd, E: Element, const R: usize, const C: usize>(
        &self,
        s: S,
        row: usize,
        column: usize,
        acc: &mut [f32],
    ) -> usize {
        let Self { w: Rows { bytes, ahead }, shape: Shape { k, .. }, acc_stride, .. } = *self;
        let stride = bytes.stride();
        let x_stride = self.x.stride();
        // SAFETY: every index is within the shape, which was checked against the operands.
        unsafe {
            let acc = acc.as_mut_ptr().add(row * acc_stride + column);
            let x = self.x.as_ptr().add(row * x_stride);
            let mut sums = zeros::<S, R, C>(s);
            across!(r in R {
                across!(c in C {
                    sums[r][c] = s.read(acc.add(r * acc_stride + c * S::LANES));
                });
            });
            for k_index in 0..k {
                let w = bytes.as_ptr().add(k_index * stride + column * E::BYTES);
                s.stream(w.wrapping_add(ahead), (C * S::LANES * E::BYTES).div_ceil(LINE_BYTES));
                let [mut weights] = zeros::<S, 1, C>(s);
                across!(c in C {
                    weights[c] = E::read(s, w.add(c * S::LANES * E::BYTES));
                });
                across!(r in R {
                    let x = s.splat(*x.add(r * x_stride + k_index));
                    across!(c in C {
                        sums[r][c] = s.settle(s.mul_add(x, weights[c], sums[r][c]));
                    });
                });
            }
            across!(r in R {
                across!(c in C {
                    s.write(acc.add(r * acc_stride + c * S::LANES), sums[r][c]);
                });
            });
        }
        R
    }

    /// Does the columns from `first` on, a vector or less at a time.
    #[inline(always)]
    fn ragged<S: Simd, E: Element>(&self, s: S, first: usize, acc: &mut [f32]) {
        let Shape { m, n, k } = self.shape;
        for column in (first..n).step_by(S::LANES) {
            for row in 0..m {
                let acc = &mut acc[row * self.acc_stride..][column..n];
                let mut sum = s.load_some(acc);
                for (k_index, &x) in self.x.row(row)[..k].iter().enumerate() {
                    let w = &self.w.bytes.row(k_index)[column * E::BYTES..n * E::BYTES];
                    sum = s.mul_add(s.splat(x), E::load_some(s, w), sum);
                }
                s.store_some(acc, sum);
            }
        }
    }
}
