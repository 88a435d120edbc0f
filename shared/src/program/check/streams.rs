//! The checks of the operations on several residual streams.

use super::{Checker, OpError, divides, known, shape};
use crate::program::*;

impl MixStreams {
    /// The most columns of a stream that a core sums at a time.
    pub const TILE_COLUMNS: usize = 1024;
}

impl HyperGates {
    /// The most streams.
    pub const MAX_STREAMS: u32 = 64;
    /// The most of Sinkhorn's iterations.
    pub const MAX_ITERATIONS: u32 = 256;
}

impl<T: Tables> Checker<'_, T> {
    pub(super) fn mix_streams(&mut self, op: &MixStreams) -> Result<(), OpError> {
        let width = op.width as usize;
        let input = self.read(op.input)?;
        let weights = self.read(op.weights)?;
        let out = self.write(op.out)?;
        known(op.merge.is_known())?;
        divides(width, input)?;
        divides(width, out)?;
        shape((input / width).checked_mul(out / width) == Some(weights))?;
        self.scratch(4 * weights + 8 * width.min(MixStreams::TILE_COLUMNS));
        Ok(())
    }

    pub(super) fn hyper_gates(&mut self, op: &HyperGates) -> Result<(), OpError> {
        let count = op.count as usize;
        let width = self.write(op.values)?;
        let streams = self.read(op.streams)?;
        known(op.count <= HyperGates::MAX_STREAMS && op.iterations <= HyperGates::MAX_ITERATIONS)?;
        divides(count, streams)?;
        let parts = self.vector(op.scales)?;
        shape((parts, width) == (1, count) || (parts, width) == (3, (2 + count) * count))?;
        shape(self.vector(op.bias)? == width)?;
        self.scratch(4 * (width + streams));
        Ok(())
    }
}
