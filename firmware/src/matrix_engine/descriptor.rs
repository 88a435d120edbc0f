//! GEMM descriptors: one tile of work for a matrix engine.

use core::marker::PhantomData;
use core::ptr::NonNull;
use core::slice;

use forebay_shared::device::GemmLayout;
use forebay_shared::weight::{ActivationFormat, WeightType};

use crate::kernels::{Kernels, Shape, Strided, WeightTile, quant};

/// Rows of bytes, a stride apart. The gaps between them are not part of it.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a>(pub(crate) Strided<'a, u8>);

impl<'a> Operand<'a> {
    /// `rows` rows of `row_bytes` from the start of `bytes`. It panics if they leave it.
    pub fn new(bytes: &'a [u8], rows: usize, row_bytes: usize, stride: usize) -> Self {
        Self(Strided::new(bytes, stride, rows, row_bytes))
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }

    /// Bytes from one row to the next.
    pub fn stride(&self) -> usize {
        self.0.stride()
    }

    /// One row. It panics past the last.
    pub fn row(&self, row: usize) -> &'a [u8] {
        self.0.row(row)
    }
}

/// Names one row of pinned weights, for as long as the plan is loaded.
///
/// An engine gets the tiles of a pinned page in any cut, so it keeps them by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct WeightKey {
    /// The page.
    pub page: u32,
    /// The rows that the page has.
    pub page_rows: usize,
    /// The row within the page.
    pub row: usize,
}

impl WeightKey {
    /// Row number `row` of a page of `page_rows`.
    pub fn new(page: u32, page_rows: usize, row: usize) -> Self {
        Self { page, page_rows, row }
    }
}

/// `out[m][n]` becomes the sum over `k` of activation `(m, k)` times weight `(n, k)`.
///
/// With quantized weights the result must have the bits that [`WeightRun::accumulate`] gives.
///
/// [`WeightRun::accumulate`]: super::WeightRun::accumulate
#[derive(Debug)]
#[non_exhaustive]
pub struct GemmDescriptor<'a> {
    /// How the operands are stored. Only [`GemmLayout::Nt`] has quantized or FP8 weights.
    pub layout: GemmLayout,
    /// No side is 0.
    pub shape: Shape,
    /// Rows of [`ActivationRun`](super::ActivationRun) for quantized weights, or else of `f32`.
    pub activations: Operand<'a>,
    /// Equal for two GEMMs only if their activations are, in every queue. An engine with a memory
    /// of its own uploads them once.
    pub activations_id: Option<u64>,
    /// The weights' encoding.
    pub weight_type: WeightType,
    /// As the checkpoint stores them. For [`GemmLayout::Nt`] the rows have no gaps.
    pub weights: Operand<'a>,
    /// As [`WeightTile::scales`].
    pub scales: &'a [u8],
    /// The first row's key, if the plan pins these weights in the engine's memory.
    pub pinned: Option<WeightKey>,
    out: NonNull<[f32]>,
    workspace: NonNull<[u8]>,
    borrowed: PhantomData<&'a mut [u8]>,
}

impl<'a> GemmDescriptor<'a> {
    /// A GEMM whose result is `out`, `[M, N]` without gaps. It panics if the operands are smaller
    /// than `shape` says.
    pub fn new(
        layout: GemmLayout,
        shape: Shape,
        activations: Operand<'a>,
        weight_type: WeightType,
        weights: Operand<'a>,
        out: &'a mut [f32],
    ) -> Self {
        let Shape { m, n, k } = shape;
        assert!(m > 0 && n > 0 && k > 0 && out.len() == m * n);
        assert!(match (layout, weight_type.activation_format()) {
            (GemmLayout::Nt, ActivationFormat::Block32) => activations.0.holds(m, 2 * k),
            (GemmLayout::Tn, _) => activations.0.holds(k, 4 * m),
            _ => activations.0.holds(m, 4 * k),
        });
        let row_bytes = weight_type.row_bytes(k);
        assert!(match layout {
            GemmLayout::Nt => weights.0.holds(n, row_bytes) && weights.stride() == row_bytes,
            _ => weight_type.is_float() && weights.0.holds(k, weight_type.row_bytes(n)),
        });
        Self {
            layout,
            shape,
            activations,
            activations_id: None,
            weight_type,
            weights,
            scales: &[],
            pinned: None,
            out: out.into(),
            workspace: NonNull::from(&mut [][..]),
            borrowed: PhantomData,
        }
    }

    /// The same GEMM, with the scratch that the engine's capabilities ask for.
    #[must_use]
    pub fn with_workspace(self, workspace: &'a mut [u8]) -> Self {
        Self { workspace: workspace.into(), ..self }
    }

    /// Where the result goes: `[M, N]` without gaps. The engine overwrites it.
    pub fn out(&self) -> NonNull<[f32]> {
        self.out
    }

    /// Scratch for this GEMM alone, aligned to 64 bytes.
    pub fn workspace(&self) -> NonNull<[u8]> {
        self.workspace
    }

    /// The result and the workspace, for an engine that uses them from the calling core.
    pub fn out_and_workspace(&mut self) -> (&mut [f32], &mut [u8]) {
        // SAFETY: both were borrowed exclusively for `'a`, and `self` is borrowed.
        unsafe { (self.out.as_mut(), self.workspace.as_mut()) }
    }

    /// The weights of a [`GemmLayout::Nt`] GEMM. It panics for any other.
    pub fn weight_tile(&self) -> WeightTile<'a> {
        let Shape { n: rows, k: columns, .. } = self.shape;
        let ty = self.weight_type;
        let row_bytes = ty.row_bytes(columns);
        assert!(self.weights.0.holds(rows, row_bytes) && self.weights.stride() == row_bytes);
        assert!(self.layout == GemmLayout::Nt);
        // SAFETY: these are the operand's rows, which have no gaps.
        let data = unsafe { slice::from_raw_parts(self.weights.as_ptr(), rows * row_bytes) };
        WeightTile { ty, rows, columns, data, scales: self.scales }
    }

    /// Does the GEMM with the calling core, slowly. It defines the result, for a model of an engine.
    pub fn compute_now(mut self) {
        let Self { layout, shape, activations, weight_type: ty, weights, .. } = self;
        let tile = (layout == GemmLayout::Nt).then(|| self.weight_tile());
        let (out, _) = self.out_and_workspace();
        for (m, out) in out.chunks_exact_mut(shape.n).enumerate() {
            let activation = |k: usize| {
                let (row, column) = if layout == GemmLayout::Tn { (k, m) } else { (m, k) };
                bytemuck::pod_read_unaligned::<f32>(&activations.row(row)[4 * column..][..4])
            };
            match tile {
                Some(tile) if ty.activation_format() == ActivationFormat::Block32 => {
                    let row = &activations.row(m)[..2 * shape.k];
                    quant::reference(tile, row, row.len(), out, quant::dot_bytes);
                }
                Some(tile) => {
                    for (n, out) in out.iter_mut().enumerate() {
                        let weight = |k| float_weight(ty, weights.row(n), tile.scales, k);
                        *out = (0..shape.k).map(|k| activation(k) * weight(k)).sum();
                    }
                }
                None => {
                    for (n, out) in out.iter_mut().enumerate() {
                        let weight = |k| float_weight(ty, weights.row(k), &[], n);
                        *out = (0..shape.k).map(|k| activation(k) * weight(k)).sum();
                    }
                }
            }
        }
    }
}

/// The value of one weight in a row of floats or FP8.
fn float_weight(ty: WeightType, row: &[u8], scales: &[u8], column: usize) -> f32 {
    let columns = ty.block_weights();
    let block = column / columns;
    let data = &row[block * ty.block_bytes()..];
    let scales = &scales[block * ty.block_scale_bytes()..];
    let mut values = [0.0; 128];
    let values = &mut values[..columns];
    Kernels::SCALAR.decode(WeightTile { ty, rows: 1, columns, data, scales }, values);
    values[column % columns]
}
