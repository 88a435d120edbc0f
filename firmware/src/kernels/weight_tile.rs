//! The weight operand of the GEMM, GEMV and dequantization kernels.

use forebay_shared::weight::WeightType;

/// Consecutive rows of a weight matrix, as the checkpoint stores them.
#[derive(Clone, Copy, Debug)]
pub struct WeightTile<'a> {
    /// The encoding.
    pub ty: WeightType,
    /// Rows in the tile.
    pub rows: usize,
    /// Weights in a row: a whole number of blocks.
    pub columns: usize,
    /// The rows, at any alignment. Any bytes after them are wanted next, and may be prefetched.
    pub data: &'a [u8],
    /// The rows' scales, for a type that keeps them in a second tensor; otherwise empty. Where rows
    /// share their scales, this is the one row that serves the whole tile.
    pub scales: &'a [u8],
}

impl WeightTile<'_> {
    /// The tile, if it has all its rows, with no scales but theirs.
    pub(super) fn checked(self) -> Self {
        assert!(self.columns > 0 && self.columns.is_multiple_of(self.ty.block_weights()));
        assert!(self.data.len() >= self.rows * self.ty.row_bytes(self.columns));
        let scale_rows = if self.ty.rows_per_scale() > 1 { 1 } else { self.rows };
        let scales = &self.scales[..scale_rows * self.ty.row_scale_bytes(self.columns)];
        Self { scales, ..self }
    }
}
