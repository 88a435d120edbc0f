//! The checks of the operations on a compressed KV cache, which has an entry for each group of
//! positions.

use super::{Checker, OpError, known, shape};
use crate::program::*;

impl Compress {
    /// The most columns that a core pools at a time.
    pub const TILE_COLUMNS: usize = 128;
    /// The words of state for each column of `values`: the largest gate, the sum of the weights and
    /// the weighted sum.
    pub const STATE_WORDS: usize = 3;
}

impl<T: Tables> Checker<'_, T> {
    pub(super) fn compress(&mut self, op: &Compress) -> Result<(), OpError> {
        let values = self.read(op.values)?;
        let width = self.write(op.out)?;
        shape(self.read(op.gates)? == values && (values == width || values == 2 * width))?;
        shape(op.ratio > 0)?;
        if let Some(bias) = op.position_bias.get() {
            let (ty, rows, columns) = self.matrix(bias)?;
            known(ty.block_scale_bytes() == 0)?;
            shape(rows == 1 && values.checked_mul(op.ratio as usize) == Some(columns))?;
            // Whole blocks around a tile's columns, as stored and as decoded.
            self.scratch(8 * (Compress::TILE_COLUMNS + 2 * ty.block_weights()));
        }
        self.page_set(op.state, 4 * Compress::STATE_WORDS * values)?;
        self.scratch(4 * (2 * Compress::STATE_WORDS + 3) * Compress::TILE_COLUMNS);
        self.step_rows()
    }

    pub(super) fn group_rope_table(&mut self, op: &GroupRopeTable) -> Result<(), OpError> {
        self.rope_table(&op.table)?;
        shape(op.ratio > 0)?;
        self.step_rows()
    }
}
