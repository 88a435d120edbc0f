//! Products with weights stored `[N, K]`: how activations are packed, and which kernel runs.

use forebay_shared::weight::{ActivationFormat, WeightType};

use super::float::{self, with_element};
use super::isa::with_floats;
use super::{Kernels, quant};
use crate::sram::Stack;

/// Consecutive rows of a weight matrix, as the checkpoint stores them.
#[derive(Clone, Copy, Debug)]
pub struct WeightTile<'a> {
    /// The encoding.
    pub ty: WeightType,
    /// Rows in the tile.
    pub rows: usize,
    /// Weights in a row: a whole number of blocks.
    pub columns: usize,
    /// The rows, at any alignment.
    pub data: &'a [u8],
    /// The rows' scales, for a type that keeps them in a second tensor; otherwise empty.
    pub scales: &'a [u8],
}

impl WeightTile<'_> {
    /// The tile without any bytes that follow its last row.
    fn trimmed(self) -> Self {
        assert!(self.columns > 0 && self.columns.is_multiple_of(self.ty.block_weights()));
        let data = &self.data[..self.rows * self.ty.row_bytes(self.columns)];
        let scales = &self.scales[..self.rows * self.ty.row_scale_bytes(self.columns)];
        Self { data, scales, ..self }
    }
}

/// How rows of activations are packed. Row `r` lies at `r * row_bytes()`, and any run of rows is an
/// operand of [`Kernels::matmul`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    format: ActivationFormat,
    columns: usize,
}

impl Packing {
    /// The format of the rows.
    pub fn format(&self) -> ActivationFormat {
        self.format
    }

    /// Activations in a row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Bytes of a packed row.
    pub fn row_bytes(&self) -> usize {
        self.format.packed_row_bytes(self.columns)
    }
}

/// How a weight matrix is best cut into tiles. Any other cut gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileRows {
    /// Tiles should have a multiple of this many rows.
    pub multiple: usize,
    /// Tiles gain nothing from more rows than this.
    pub most: usize,
}

impl Kernels {
    /// The best packing for `rows` rows on cores that have `scratch_bytes` for a tile's outputs and
    /// for [`matmul`](Self::matmul).
    pub fn packing(
        &self,
        format: ActivationFormat,
        columns: usize,
        _rows: usize,
        _scratch_bytes: usize,
    ) -> Packing {
        Packing { format, columns }
    }

    /// Packs one row into the first `packing.row_bytes()` of `out`.
    pub fn pack(&self, packing: Packing, row: &[f32], out: &mut [u8]) {
        assert_eq!(row.len(), packing.columns);
        let out = &mut out[..packing.row_bytes()];
        match packing.format {
            ActivationFormat::F32 | ActivationFormat::Bf16 => {
                out[..4 * row.len()].copy_from_slice(bytemuck::cast_slice(row));
            }
            _ => with_floats!(self, |_s| quant::pack(row, out)),
        }
    }

    /// How to cut weights of type `ty` that meet rows packed by `packing`.
    pub fn tile_rows(&self, _ty: WeightType, _packing: Packing) -> TileRows {
        TileRows { multiple: 16, most: 96 }
    }

    /// `out[m * w.rows + n]` becomes the dot product of packed row `m` and weight row `n`. Any
    /// amount of `scratch` will do; too little only costs time.
    pub fn matmul(
        &self,
        w: WeightTile,
        packing: Packing,
        packed: &[u8],
        out: &mut [f32],
        _scratch: &mut Stack,
    ) {
        let (w, row_bytes) = (w.trimmed(), packing.row_bytes());
        assert_eq!((w.ty.activation_format(), w.columns), (packing.format, packing.columns));
        assert!(packed.len().is_multiple_of(row_bytes));
        assert_eq!(out.len(), packed.len() / row_bytes * w.rows);
        if out.is_empty() {
            return;
        }
        if !w.ty.is_float() {
            return quant::reference(w, packed, row_bytes, out);
        }
        for (x, out) in packed.chunks_exact(row_bytes).zip(out.chunks_exact_mut(w.rows)) {
            with_element!(w.ty, |E| float::reference::<E>(w, bytemuck::cast_slice(x), out));
        }
    }

    /// Writes the exact value of every weight of `w` to `out`.
    pub fn decode(&self, w: WeightTile, out: &mut [f32]) {
        let w = w.trimmed();
        assert_eq!(out.len(), w.rows * w.columns);
        if w.ty.is_float() {
            with_floats!(self, |s| with_element!(w.ty, |E| float::decode::<_, E>(s, w.data, out)));
        } else {
            quant::decode(w, out);
        }
    }
}
