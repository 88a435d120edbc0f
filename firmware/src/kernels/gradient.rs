//! The kernels of a backward pass. Its products are `C += A B`, with B stored `[K, N]`.
//!
//! Both factors are copied into *cells*: single terms, or pairs of BF16 terms where the CPU multiplies
//! pairs. A keeps its orientation, so neither `dY W` nor `dY^T X` needs a transposition. B is cut
//! into strips as wide as a register block. An output is one chain in ascending `k`.
//!
//! Any other matrix unit is reached through [`Kernels::matmul`], a group of terms at a time.

use forebay_shared::program::TERM_GROUP;
use forebay_shared::weight::{ActivationFormat, WeightType};
use half::{bf16, f16};

use super::isa::with_floats;
use super::simd::{Simd, enter};
use super::{Kernels, Shape, WeightTile};
use crate::sram::{OutOfSram, Stack};

/// Rows of a register block. With 4 or 2 vectors across, the sums take three quarters of the
/// registers.
const ROWS: usize = 6;

/// Rows of F32, F16 or BF16 values.
#[derive(Clone, Copy, Debug)]
pub struct Factor<'a> {
    /// The type of a value.
    pub ty: WeightType,
    /// The rows, each aligned to its values.
    pub bytes: &'a [u8],
    /// Bytes from one row to the next.
    pub stride: usize,
}

/// How the left factor lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Orientation {
    /// `[M, K]`
    Plain,
    /// `[K, M]`
    Transposed,
}

impl Factor<'_> {
    /// Widens the values of `row` from `first` on, as many as `out` takes.
    #[inline(always)]
    fn widen(self, kernels: &Kernels, row: usize, first: usize, out: &mut [f32]) {
        let data = &self.bytes[row * self.stride + self.ty.row_bytes(first)..];
        kernels.decode(
            WeightTile { ty: self.ty, rows: 1, columns: out.len(), data, scales: &[] },
            out,
        );
    }
}

/// Rounds to the nearest BF16, ties to even, and leaves it in the low half. Unlike `half`'s it has no
/// branch, so the compiler vectorises it.
#[inline(always)]
fn round(x: f32) -> u32 {
    let bits = x.to_bits();
    if x.is_nan() { 0x7fc0 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 }
}

#[inline(always)]
fn pair(first: f32, second: f32) -> f32 {
    f32::from_bits(round(first) | round(second) << 16)
}

/// How two cells meet.
trait Cells<S: Simd>: Copy {
    const ARE_PAIRS: bool;

    fn mul_add(self, s: S, a: S::F, b: S::F, sum: S::F) -> S::F;
}

#[derive(Clone, Copy)]
struct Singles;

impl<S: Simd> Cells<S> for Singles {
    const ARE_PAIRS: bool = false;

    #[inline(always)]
    fn mul_add(self, s: S, a: S::F, b: S::F, sum: S::F) -> S::F {
        s.mul_add(a, b, sum)
    }
}

#[cfg(target_arch = "x86_64")]
impl<S: Simd, D: super::simd::PairDot<S>> Cells<S> for super::float::Pairs<D> {
    const ARE_PAIRS: bool = true;

    #[inline(always)]
    fn mul_add(self, _: S, a: S::F, b: S::F, sum: S::F) -> S::F {
        self.0.dot_pairs(a, b, sum)
    }
}

/// The operands of one call.
#[derive(Clone, Copy)]
struct Product<'a> {
    kernels: &'a Kernels,
    a: Factor<'a>,
    orientation: Orientation,
    b: Factor<'a>,
    shape: Shape,
}

impl Kernels {
    /// The scratch that [`add_product`](Self::add_product) needs for a shape, on any instruction set.
    pub const fn product_scratch(Shape { m, n, k }: Shape) -> usize {
        let (m, n) = (m.next_multiple_of(ROWS), n.next_multiple_of(64));
        4 * ((m + n) * k + 2 * (m + n + k)) + 512
    }

    /// `sums += a * b`, where `sums` is dense. Kernels with a matrix unit round both factors to BF16.
    /// A longer sum gives the same bits if it is cut at multiples of [`TERM_GROUP`].
    pub fn add_product(
        &self,
        (a, orientation): (Factor, Orientation),
        b: Factor,
        shape: Shape,
        sums: &mut [f32],
        scratch: &mut Stack,
    ) -> Result<(), OutOfSram> {
        assert_eq!(Some(sums.len()), shape.m.checked_mul(shape.n));
        let (product, scratch) =
            (Product { kernels: self, a, orientation, b, shape }, &mut scratch.frame());
        if sums.is_empty() || shape.k == 0 {
            return Ok(());
        }
        #[cfg(target_arch = "x86_64")]
        if let (super::isa::Floats::Avx512(s), Some(dot)) = (self.floats, self.bf16) {
            return product.in_cells(s, super::float::Pairs(dot), sums, scratch);
        }
        if self.isa().has_matrix_unit_for(WeightType::Bf16) {
            return product.in_groups(sums, scratch);
        }
        with_floats!(self, |s| product.in_cells(s, Singles, sums, scratch))
    }

    /// Given the gradient of `silu(gate) * up`, replaces `gate` and `up` with their own gradients, and
    /// `gradient` with `weight * silu(gate) * up`.
    pub fn gate_gradient(
        &self,
        gate: &mut [f32],
        up: &mut [f32],
        gradient: &mut [f32],
        weight: f32,
    ) {
        assert!(gate.len() == up.len() && gate.len() == gradient.len());
        with_floats!(self, |s| gate_gradient(s, [gate, up, gradient], weight));
    }

    /// Rounds `values` to the nearest of a floating-point type, into `out`.
    pub fn encode(&self, ty: WeightType, values: &[f32], out: &mut [u8]) {
        assert_eq!(out.len(), ty.row_bytes(values.len()));
        let narrow = |out: &mut [u8], narrow: fn(f32) -> [u8; 2]| {
            out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &x)| *out = narrow(x));
        };
        match ty {
            WeightType::F16 => narrow(out, |x| f16::from_f32(x).to_le_bytes()),
            WeightType::Bf16 => narrow(out, |x| bf16::from_f32(x).to_le_bytes()),
            _ => out.copy_from_slice(bytemuck::cast_slice(values)),
        }
    }
}

#[inline(always)]
fn gate_gradient<S: Simd>(s: S, [gate, up, gradient]: [&mut [f32]; 3], weight: f32) {
    let (one, minus_one) = (s.splat(1.0), s.splat(-1.0));
    for at in (0..gate.len()).step_by(S::LANES) {
        let (g, u, d) =
            (s.load_some(&gate[at..]), s.load_some(&up[at..]), s.load_some(&gradient[at..]));
        let sigmoid = s.div(one, s.add(one, s.exp(s.mul(g, minus_one))));
        let silu = s.mul(g, sigmoid);
        let slope = s.mul_add(silu, s.mul_add(sigmoid, minus_one, one), sigmoid);
        s.store_some(&mut gate[at..], s.mul(s.mul(d, u), slope));
        s.store_some(&mut up[at..], s.mul(d, silu));
        s.store_some(&mut gradient[at..], s.mul(s.mul(silu, u), s.splat(weight)));
    }
}

impl Product<'_> {
    #[inline(never)]
    fn in_cells<S: Simd, C: Cells<S>>(
        self,
        s: S,
        cells: C,
        sums: &mut [f32],
        scratch: &mut Stack,
    ) -> Result<(), OutOfSram> {
        if S::REGISTERS >= 32 {
            enter!(s, self.in_strips::<S, C, 4>(s, cells, sums, scratch))
        } else {
            enter!(s, self.in_strips::<S, C, 2>(s, cells, sums, scratch))
        }
    }

    /// A strip of B stays in the first-level cache while all of A passes it.
    #[inline(always)]
    fn in_strips<S: Simd, C: Cells<S>, const VECTORS: usize>(
        self,
        s: S,
        cells: C,
        sums: &mut [f32],
        scratch: &mut Stack,
    ) -> Result<(), OutOfSram> {
        let (Shape { m, n, k }, width) = (self.shape, VECTORS * S::LANES);
        let (steps, height) = (k.div_ceil(1 + usize::from(C::ARE_PAIRS)), m.next_multiple_of(ROWS));
        let (a, strips) =
            (scratch.take(height * steps)?, scratch.take(n.next_multiple_of(width) * steps)?);
        let rows = scratch.take(2 * height.max(n.next_multiple_of(width)).max(k))?;

        for step in 0..steps {
            let row = self.cells_across::<S, C>(
                self.b,
                step,
                n,
                &mut rows[..2 * n.next_multiple_of(width)],
            );
            for (strip, part) in strips.chunks_exact_mut(steps * width).zip(row.chunks_exact(width))
            {
                strip[step * width..][..width].copy_from_slice(part);
            }
        }
        let (row_stride, step_stride) = if self.orientation == Orientation::Transposed {
            for (step, a) in a.chunks_exact_mut(height).enumerate() {
                a.copy_from_slice(self.cells_across::<S, C>(
                    self.a,
                    step,
                    m,
                    &mut rows[..2 * height],
                ));
            }
            (1, height)
        } else {
            a[m * steps..].fill(0.0);
            for (row, a) in a.chunks_exact_mut(steps).take(m).enumerate() {
                self.cells_along::<S, C>(row, rows, a);
            }
            (steps, 1)
        };

        for (column, strip) in (0..).step_by(width).zip(strips.chunks_exact(steps * width)) {
            for row in (0..m).step_by(ROWS) {
                let a = &a[row * row_stride..]
                    [..(ROWS - 1) * row_stride + (steps - 1) * step_stride + 1];
                // A block at an edge has sums that start as zeros and are dropped.
                let place = |i: usize, j: usize| {
                    let start = ((row + i) * n + n.min(column + j * S::LANES)).min(m * n);
                    start..((row + i + 1) * n).min(m * n)
                };
                let mut block = [[s.splat(0.0); VECTORS]; ROWS];
                for i in 0..ROWS {
                    for j in 0..VECTORS {
                        block[i][j] = s.load_some(&sums[place(i, j)]);
                    }
                }
                // An array of its own, which no call can reach, stays in registers.
                let mut chains = block;
                for (step, b) in strip.chunks_exact(width).enumerate() {
                    let mut across = [s.splat(0.0); VECTORS];
                    for j in 0..VECTORS {
                        across[j] = s.load(&b[j * S::LANES..]);
                    }
                    for i in 0..ROWS {
                        // SAFETY: `a` was cut to end at the last row's last step.
                        let down = s.splat(unsafe {
                            *a.get_unchecked(i * row_stride + step * step_stride)
                        });
                        for j in 0..VECTORS {
                            chains[i][j] = cells.mul_add(s, across[j], down, chains[i][j]);
                        }
                    }
                }
                if row + ROWS <= m && column + width <= n {
                    for i in 0..ROWS {
                        let sums = &mut sums[(row + i) * n + column..][..width];
                        for j in 0..VECTORS {
                            s.store(&mut sums[j * S::LANES..], chains[i][j]);
                        }
                    }
                    continue;
                }
                block = chains;
                for i in 0..ROWS {
                    for j in 0..VECTORS {
                        s.store_some(&mut sums[place(i, j)], block[i][j]);
                    }
                }
            }
        }
        Ok(())
    }

    /// One step's cells of a factor whose rows are terms: `count` of them, then zeros, in the first
    /// half of `rows`.
    #[inline(always)]
    fn cells_across<'r, S: Simd, C: Cells<S>>(
        self,
        of: Factor,
        step: usize,
        count: usize,
        rows: &'r mut [f32],
    ) -> &'r [f32] {
        let (first, second) = rows.split_at_mut(rows.len() / 2);
        of.widen(self.kernels, if C::ARE_PAIRS { 2 * step } else { step }, 0, &mut first[..count]);
        first[count..].fill(0.0);
        if C::ARE_PAIRS {
            if 2 * step + 1 < self.shape.k {
                of.widen(self.kernels, 2 * step + 1, 0, &mut second[..count]);
            } else {
                second.fill(0.0);
            }
            first
                .iter_mut()
                .zip(&second[..count])
                .for_each(|(first, &second)| *first = pair(*first, second));
        }
        first
    }

    /// The cells of one row of a plain A.
    #[inline(always)]
    fn cells_along<S: Simd, C: Cells<S>>(self, row: usize, terms: &mut [f32], out: &mut [f32]) {
        if !C::ARE_PAIRS {
            return self.a.widen(self.kernels, row, 0, out);
        }
        self.a.widen(self.kernels, row, 0, &mut terms[..self.shape.k]);
        terms[self.shape.k] = 0.0;
        let halves: &mut [u16] = bytemuck::cast_slice_mut(out);
        halves.iter_mut().zip(&*terms).for_each(|(half, &term)| *half = round(term) as u16);
    }

    /// Turns each group of B's terms into rows of weights, and of A's into activations.
    fn in_groups(self, sums: &mut [f32], scratch: &mut Stack) -> Result<(), OutOfSram> {
        let (kernels, Shape { m, n, k }) = (self.kernels, self.shape);
        let packing = kernels.packing(ActivationFormat::Bf16, TERM_GROUP, 2, 0);
        let (weights, products) = (scratch.take::<u16>(n * TERM_GROUP)?, scratch.take(2 * n)?);
        let packed = scratch.take(2 * packing.row_bytes())?;
        for first in (0..k).step_by(TERM_GROUP) {
            let count = TERM_GROUP.min(k - first);
            weights.fill(0);
            for term in 0..count {
                self.b.widen(kernels, first + term, 0, &mut products[..n]);
                (0..n).for_each(|column| {
                    weights[column * TERM_GROUP + term] = round(products[column]) as u16
                });
            }
            let data = bytemuck::cast_slice(weights);
            let tile = WeightTile {
                ty: WeightType::Bf16,
                rows: n,
                columns: TERM_GROUP,
                data,
                scales: &[],
            };
            for (top, sums) in (0..m).step_by(2).zip(sums.chunks_mut(2 * n)) {
                let packed = &mut packed[..sums.len() / n * packing.row_bytes()];
                for (row, packed) in (top..).zip(packed.chunks_exact_mut(packing.row_bytes())) {
                    let mut terms = [0.0; TERM_GROUP];
                    match self.orientation {
                        Orientation::Plain => {
                            self.a.widen(kernels, row, first, &mut terms[..count])
                        }
                        Orientation::Transposed => (0..count).for_each(|term| {
                            self.a.widen(kernels, first + term, row, &mut terms[term..=term]);
                        }),
                    }
                    kernels.pack(packing, &terms, packed);
                }
                let products = &mut products[..sums.len()];
                kernels.matmul(tile, packing, packed, products, scratch);
                kernels.add_scaled(sums, products, 1.0);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;

    use super::*;
    use crate::kernels::Isa;

    /// Small whole numbers, whose products and sums are exact in every type and order.
    fn numbers(count: usize, seed: usize) -> Vec<f32> {
        (0..count).map(|at| ((at * at + seed * at + seed) % 13) as f32 - 6.0).collect()
    }

    #[test]
    fn products_equal_a_naive_loop_around_every_edge_within_their_scratch() {
        let shapes = [(1, 1, 1), (6, 64, 32), (7, 65, 33), (5, 15, 2), (13, 130, 67), (3, 4, 0)];
        for kernels in Isa::ALL.iter().filter_map(|&isa| Kernels::new(isa)) {
            for ((m, n, k), orientation) in shapes.into_iter().flat_map(|shape| {
                [Orientation::Plain, Orientation::Transposed]
                    .map(|orientation| (shape, orientation))
            }) {
                let (a, b, start) = (numbers(m * k, 1), numbers(k * n, 2), numbers(m * n, 3));
                let (down, along) = if orientation == Orientation::Plain { (k, 1) } else { (1, m) };
                let term = |at: usize, term| a[at / n * down + term * along] * b[term * n + at % n];
                let sum = |at| start[at] + (0..k).map(|it| term(at, it)).sum::<f32>();
                let expected: Vec<_> = (0..m * n).map(sum).collect();

                let factor = |values, row: usize| Factor {
                    ty: WeightType::F32,
                    bytes: bytemuck::cast_slice(values),
                    stride: 4 * row,
                };
                let (a, b) = (
                    factor(&a, if orientation == Orientation::Plain { k } else { m }),
                    factor(&b, n),
                );
                let shape = Shape { m, n, k };
                let roomy = Shape { k: k.max(TERM_GROUP), ..shape };
                let (mut memory, used) =
                    (vec![0xff; Kernels::product_scratch(roomy) + 64], Cell::new(0));
                let scratch = &mut Stack::new(&mut memory, &used);
                let [mut direct, mut grouped] = [start.clone(), start.clone()];
                kernels.add_product((a, orientation), b, shape, &mut direct, scratch).unwrap();
                Product { kernels: &kernels, a, orientation, b, shape }
                    .in_groups(&mut grouped, scratch)
                    .unwrap();
                assert!(
                    direct == expected && grouped == expected,
                    "{shape:?} {orientation:?} {kernels:?}"
                );
            }
        }
    }
}
