//! The kernels of a backward pass. Its GEMMs are `C += A B`, with B stored `[K, N]`.
//!
//! Both factors are packed into 32-bit *elements*: single terms, or pairs of BF16 terms where the
//! CPU multiplies pairs. A keeps its orientation, so neither `dY W` nor `dY^T X` needs a
//! transposition. B is cut into strips as wide as a register block. An output has one accumulator,
//! in ascending `k`.
//!
//! Any other matrix unit is reached through [`Kernels::matmul`], a group of terms at a time.

use forebay_shared::program::TERM_GROUP;
use forebay_shared::weight::{ActivationFormat, WeightType};
use half::{bf16, f16};

use super::float::{Element, F32, with_element};
use super::isa::with_floats;
use super::simd::{MAX_LANES, Simd, enter};
use super::{Kernels, Shape, Strided, WeightTile};
use crate::sram::{OutOfSram, Stack};

/// Rows of a register block. With 4 or 2 vectors across, the sums take three quarters of the
/// registers.
const ROWS: usize = 6;

/// A factor's rows are short runs far apart, which the hardware does not fetch ahead.
const ROWS_AHEAD: usize = 8;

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

/// Where sums will be copied afterwards: the address of their first row, and the bytes from one to
/// the next. A GEMM prefetches it into the cache as it goes, so that the copy waits for no memory.
pub type Destination = Option<(usize, usize)>;

/// How the left factor lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Orientation {
    /// `[M, K]`
    Plain,
    /// `[K, M]`
    Transposed,
}

impl<'a> Factor<'a> {
    fn strided(self, rows: usize, columns: usize) -> StridedFactor<'a> {
        let Self { ty, bytes, stride } = self;
        StridedFactor { ty, rows: Strided::new(bytes, stride, rows, ty.row_bytes(columns)) }
    }
}

/// A [`Factor`] that may have other cores' columns between its rows.
#[derive(Clone, Copy)]
pub(crate) struct StridedFactor<'a> {
    pub ty: WeightType,
    pub rows: Strided<'a, u8>,
}

impl<'a> StridedFactor<'a> {
    /// The first `bytes` of one of its `rows`, or nothing for a row after them.
    #[inline(always)]
    fn row(self, row: usize, rows: usize, bytes: usize) -> &'a [u8] {
        if row < rows { &self.rows.row(row)[..bytes] } else { &[] }
    }

    /// Widens the values of `row` from `first` on, as many as `out` takes.
    #[inline(always)]
    fn widen(self, kernels: &Kernels, row: usize, first: usize, out: &mut [f32]) {
        let data = &self.rows.row(row)[self.ty.row_bytes(first)..];
        kernels.decode(
            WeightTile { ty: self.ty, rows: 1, columns: out.len(), data, scales: &[] },
            out,
        );
    }
}

/// The bits of the nearest BF16, ties to even, in a form that the compiler vectorises.
#[inline(always)]
pub fn round_to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded =
        if x.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    (rounded >> 16) as u16
}

#[inline(always)]
fn pair(first: f32, second: f32) -> f32 {
    f32::from_bits(u32::from(round_to_bf16(first)) | u32::from(round_to_bf16(second)) << 16)
}

/// How two elements are multiplied.
trait ElementProduct<S: Simd>: Copy {
    const ARE_PAIRS: bool;

    fn mul_add(self, s: S, a: S::F, b: S::F, sum: S::F) -> S::F;
}

#[derive(Clone, Copy)]
struct Singles;

impl<S: Simd> ElementProduct<S> for Singles {
    const ARE_PAIRS: bool = false;

    #[inline(always)]
    fn mul_add(self, s: S, a: S::F, b: S::F, sum: S::F) -> S::F {
        s.mul_add(a, b, sum)
    }
}

#[cfg(target_arch = "x86_64")]
impl<S: Simd, D: super::simd::PairDot<S>> ElementProduct<S> for super::float::Pairs<D> {
    const ARE_PAIRS: bool = true;

    #[inline(always)]
    fn mul_add(self, _: S, a: S::F, b: S::F, sum: S::F) -> S::F {
        self.0.dot_pairs(a, b, sum)
    }
}

/// The operands of one call.
#[derive(Clone, Copy)]
pub(crate) struct GradientGemm<'a> {
    pub kernels: &'a Kernels,
    pub a: StridedFactor<'a>,
    pub orientation: Orientation,
    pub b: StridedFactor<'a>,
    pub shape: Shape,
    pub destination: Destination,
}

impl Kernels {
    /// The scratch that [`gemm_accumulate`](Self::gemm_accumulate) needs for a shape of whole
    /// groups of terms.
    pub fn gemm_scratch_bytes(&self, Shape { m, n, k }: Shape) -> usize {
        #[cfg(target_arch = "x86_64")]
        let k = if self.bf16.is_some() { k.div_ceil(2).max(TERM_GROUP) } else { k };
        let m = m.next_multiple_of(ROWS).next_multiple_of(MAX_LANES);
        4 * (m + n.next_multiple_of(4 * MAX_LANES)) * k
    }

    /// `sums += a * b`, where `a` is F32 and `sums` is dense. Kernels with a matrix unit round both
    /// factors to BF16. A longer sum gives the same bits if it is cut at multiples of
    /// [`TERM_GROUP`].
    pub fn gemm_accumulate(
        &self,
        (a, orientation): (Factor, Orientation),
        b: Factor,
        shape: Shape,
        (sums, destination): (&mut [f32], Destination),
        scratch: &mut Stack,
    ) -> Result<(), OutOfSram> {
        assert_eq!((a.ty, Some(sums.len())), (WeightType::F32, shape.m.checked_mul(shape.n)));
        let Shape { m, n, k } = shape;
        if sums.is_empty() || k == 0 {
            return Ok(());
        }
        let a = if orientation == Orientation::Plain { a.strided(m, k) } else { a.strided(k, m) };
        GradientGemm { kernels: self, a, orientation, b: b.strided(k, n), shape, destination }
            .add_to(sums, scratch)
    }

    /// Given the gradient of `silu(gate) * up`, replaces `gate` and `up` with their own gradients,
    /// and `gradient` with `weight * silu(gate) * up`.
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
    let one = s.splat(1.0);
    let minus_one = s.splat(-1.0);
    for at in (0..gate.len()).step_by(S::LANES) {
        let g = s.load_some(&gate[at..]);
        let u = s.load_some(&up[at..]);
        let d = s.load_some(&gradient[at..]);
        let sigmoid = s.div(one, s.add(one, s.exp(s.mul(g, minus_one))));
        let silu = s.mul(g, sigmoid);
        let slope = s.mul_add(silu, s.mul_add(sigmoid, minus_one, one), sigmoid);
        s.store_some(&mut gate[at..], s.mul(s.mul(d, u), slope));
        s.store_some(&mut up[at..], s.mul(d, silu));
        s.store_some(&mut gradient[at..], s.mul(s.mul(silu, u), s.splat(weight)));
    }
}

/// Lays a factor whose `k` rows are terms out as `[strip][k][width]`, padded with zeros.
#[inline(never)]
fn pack_across<S: Simd, C: ElementProduct<S>, E: Element>(
    s: S,
    of: StridedFactor,
    [k, columns]: [usize; 2],
    width: usize,
    out: &mut [f32],
) {
    let terms = 1 + usize::from(C::ARE_PAIRS);
    let row_bytes = columns * E::BYTES;
    let depth = k.div_ceil(terms);
    let row = |term: usize| of.row(term, k, row_bytes);
    enter!(s, {
        for k_index in 0..depth {
            let rows = [row(terms * k_index), row(terms * k_index + terms - 1)];
            (0..terms).for_each(|term| s.prefetch_all(row(terms * k_index + term + ROWS_AHEAD)));
            for (first, strip) in (0..).step_by(width).zip(out.chunks_exact_mut(depth * width)) {
                let elements = strip[k_index * width..][..width].chunks_exact_mut(S::LANES);
                for (column, elements) in (first..).step_by(S::LANES).zip(elements) {
                    let [upper, lower] =
                        rows.map(|row| row.get(column * E::BYTES..).unwrap_or_default());
                    s.store(elements, E::load_some(s, upper));
                    if C::ARE_PAIRS {
                        let mut second = [0.0; MAX_LANES];
                        s.store(&mut second, E::load_some(s, lower));
                        (0..S::LANES)
                            .for_each(|lane| elements[lane] = pair(elements[lane], second[lane]));
                    }
                }
            }
        }
    });
}

/// Lays `m` rows of `k` F32 terms out as `[row][k]`, padded with zeros.
#[inline(never)]
fn pack_along<S: Simd, C: ElementProduct<S>>(
    s: S,
    of: StridedFactor,
    [m, k]: [usize; 2],
    out: &mut [f32],
) {
    let depth = k.div_ceil(1 + usize::from(C::ARE_PAIRS));
    out[m * depth..].fill(0.0);
    enter!(s, {
        for (row, elements) in out.chunks_exact_mut(depth).take(m).enumerate() {
            let terms: &[f32] = bytemuck::cast_slice(of.row(row, m, 4 * k));
            s.prefetch_all(of.row(row + ROWS_AHEAD, m, 4 * k));
            if C::ARE_PAIRS {
                elements[depth - 1] = 0.0;
                let halves: &mut [u16] = bytemuck::cast_slice_mut(elements);
                halves.iter_mut().zip(terms).for_each(|(half, &term)| *half = round_to_bf16(term));
            } else {
                elements.copy_from_slice(terms);
            }
        }
    });
}

/// Both factors, in elements.
struct Packed<'a> {
    a: &'a [f32],
    /// From one of A's rows to the next, and from one of its k indices to the next.
    strides: [usize; 2],
    strips: &'a [f32],
    depth: usize,
    m: usize,
    n: usize,
    destination: Destination,
}

impl Packed<'_> {
    /// A strip of B stays in the first-level cache while all of A passes it.
    #[inline(never)]
    fn add<S: Simd, C: ElementProduct<S>, const VECTORS: usize>(
        &self,
        s: S,
        elements: C,
        sums: &mut [f32],
    ) {
        let &Self { m, n, .. } = self;
        let width = VECTORS * S::LANES;
        enter!(s, {
            for (column, strip) in
                (0..).step_by(width).zip(self.strips.chunks_exact(self.depth * width))
            {
                for row in (0..m).step_by(ROWS) {
                    let sums = &mut sums[row * n + column..];
                    let rows = ROWS.min(m - row);
                    let columns = width.min(n - column);
                    if let Some((start, stride)) = self.destination {
                        for i in row..row + rows {
                            for j in (column..column + columns).step_by(16) {
                                s.prefetch(core::ptr::without_provenance(
                                    start + i * stride + 4 * j,
                                ));
                            }
                        }
                    }
                    if (rows, columns) == (ROWS, width) {
                        self.block::<S, C, VECTORS>(s, elements, row, strip, (sums, n));
                        continue;
                    }
                    let mut edge = [[0.0; 4 * MAX_LANES]; ROWS];
                    (0..rows).for_each(|i| {
                        edge[i][..columns].copy_from_slice(&sums[i * n..][..columns])
                    });
                    self.block::<S, C, VECTORS>(
                        s,
                        elements,
                        row,
                        strip,
                        (edge.as_flattened_mut(), 4 * MAX_LANES),
                    );
                    (0..rows).for_each(|i| {
                        sums[i * n..][..columns].copy_from_slice(&edge[i][..columns])
                    });
                }
            }
        });
    }

    /// The micro-kernel.
    #[inline(always)]
    fn block<S: Simd, C: ElementProduct<S>, const VECTORS: usize>(
        &self,
        s: S,
        elements: C,
        row: usize,
        strip: &[f32],
        (sums, stride): (&mut [f32], usize),
    ) {
        let [down, along] = self.strides;
        let width = VECTORS * S::LANES;
        let a = &self.a[row * down..][..=(ROWS - 1) * down + (self.depth - 1) * along];
        let sums = &mut sums[..(ROWS - 1) * stride + width];
        let mut accumulators = [[s.splat(0.0); VECTORS]; ROWS];
        // SAFETY: `a` and `sums` were cut to end with the block, and a strip has `depth` rows.
        unsafe {
            for i in 0..ROWS {
                for j in 0..VECTORS {
                    accumulators[i][j] = s.read(sums.as_ptr().add(i * stride + j * S::LANES));
                }
            }
            for (k_index, b) in strip.chunks_exact(width).enumerate() {
                let mut across = [s.splat(0.0); VECTORS];
                for j in 0..VECTORS {
                    across[j] = s.load(&b[j * S::LANES..]);
                }
                for i in 0..ROWS {
                    let element = s.splat(*a.get_unchecked(i * down + k_index * along));
                    for j in 0..VECTORS {
                        accumulators[i][j] =
                            elements.mul_add(s, across[j], element, accumulators[i][j]);
                    }
                }
            }
            for i in 0..ROWS {
                for j in 0..VECTORS {
                    s.write(sums.as_mut_ptr().add(i * stride + j * S::LANES), accumulators[i][j]);
                }
            }
        }
    }
}

impl GradientGemm<'_> {
    /// As [`Kernels::gemm_accumulate`].
    pub fn add_to(self, sums: &mut [f32], scratch: &mut Stack) -> Result<(), OutOfSram> {
        let Self { kernels, a, shape, .. } = self;
        assert_eq!((a.ty, Some(sums.len())), (WeightType::F32, shape.m.checked_mul(shape.n)));
        let scratch = &mut scratch.frame();
        if sums.is_empty() || shape.k == 0 {
            return Ok(());
        }
        #[cfg(target_arch = "x86_64")]
        if let (super::isa::Floats::Avx512(s), Some(dot)) = (kernels.floats, kernels.bf16) {
            return self.with_elements(s, super::float::Pairs(dot), sums, scratch);
        }
        if kernels.isa().has_matrix_unit_for(WeightType::Bf16) {
            return self.in_groups(sums, scratch);
        }
        if super::compact::COMPACT {
            return self.with_elements(super::simd::Scalar, Singles, sums, scratch);
        }
        with_floats!(kernels, |s| self.with_elements(s, Singles, sums, scratch))
    }

    #[inline(never)]
    fn with_elements<S: Simd, C: ElementProduct<S>>(
        self,
        s: S,
        elements: C,
        sums: &mut [f32],
        scratch: &mut Stack,
    ) -> Result<(), OutOfSram> {
        let Shape { m, n, k } = self.shape;
        let width = S::LANES * if S::REGISTERS >= 32 { 4 } else { 2 };
        let depth = k.div_ceil(1 + usize::from(C::ARE_PAIRS));
        let height = m.next_multiple_of(ROWS).next_multiple_of(S::LANES);
        let a = scratch.alloc(height * depth)?;
        let strips = scratch.alloc(n.next_multiple_of(width) * depth)?;
        with_element!(self.b.ty, |E| pack_across::<S, C, E>(s, self.b, [k, n], width, strips));
        let strides = if self.orientation == Orientation::Transposed {
            pack_across::<S, C, F32>(s, self.a, [k, m], height, a);
            [1, height]
        } else {
            pack_along::<S, C>(s, self.a, [m, k], a);
            [depth, 1]
        };
        let packed = Packed { a, strides, strips, depth, m, n, destination: self.destination };
        if S::REGISTERS >= 32 {
            packed.add::<S, C, 4>(s, elements, sums);
        } else {
            packed.add::<S, C, 2>(s, elements, sums);
        }
        Ok(())
    }

    /// Turns each group of B's terms into rows of weights, and of A's into activations.
    fn in_groups(self, sums: &mut [f32], scratch: &mut Stack) -> Result<(), OutOfSram> {
        let kernels = self.kernels;
        let Shape { m, n, k } = self.shape;
        let packing = kernels.packing(ActivationFormat::Bf16, TERM_GROUP, 2, 0);
        let weights = scratch.alloc::<u16>(n * TERM_GROUP)?;
        let products = scratch.alloc(2 * n)?;
        let packed = scratch.alloc(2 * packing.row_bytes())?;
        for first in (0..k).step_by(TERM_GROUP) {
            let count = TERM_GROUP.min(k - first);
            weights.fill(0);
            for term in 0..count {
                self.b.widen(kernels, first + term, 0, &mut products[..n]);
                (0..n).for_each(|column| {
                    weights[column * TERM_GROUP + term] = round_to_bf16(products[column])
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
    fn gemms_equal_a_naive_loop_around_every_edge_within_their_scratch() {
        let shapes = [(1, 1, 1), (6, 64, 32), (7, 65, 33), (5, 15, 2), (13, 130, 67), (3, 4, 0)];
        for kernels in Isa::ALL.iter().filter_map(|&isa| Kernels::new(isa)) {
            for ((m, n, k), orientation) in shapes.into_iter().flat_map(|shape| {
                [Orientation::Plain, Orientation::Transposed]
                    .map(|orientation| (shape, orientation))
            }) {
                let a = numbers(m * k, 1);
                let b = numbers(k * n, 2);
                let start = numbers(m * n, 3);
                let (down, along) = if orientation == Orientation::Plain { (k, 1) } else { (1, m) };
                let term = |at: usize, term| a[at / n * down + term * along] * b[term * n + at % n];
                let sum = |at| start[at] + (0..k).map(|it| term(at, it)).sum::<f32>();
                let expected: Vec<_> = (0..m * n).map(sum).collect();

                let factor = |values, row: usize| Factor {
                    ty: WeightType::F32,
                    bytes: bytemuck::cast_slice(values),
                    stride: 4 * row,
                };
                let a = factor(&a, if orientation == Orientation::Plain { k } else { m });
                let b = factor(&b, n);
                let shape = Shape { m, n, k };
                let roomy = Shape { k: k.max(TERM_GROUP), ..shape };
                let mut memory = vec![0xff; kernels.gemm_scratch_bytes(roomy) + 64];
                let used = Cell::new(0);
                let scratch = &mut Stack::new(&mut memory, &used);
                let [mut direct, mut grouped] = [start.clone(), start.clone()];
                kernels
                    .gemm_accumulate((a, orientation), b, shape, (&mut direct, None), scratch)
                    .unwrap();
                let a = if orientation == Orientation::Plain {
                    a.strided(m, k)
                } else {
                    a.strided(k, m)
                };
                let b = b.strided(k, n);
                GradientGemm { kernels: &kernels, a, orientation, b, shape, destination: None }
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
