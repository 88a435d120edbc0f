//! The two ends of a model with several residual streams, which lie side by side in one value. In
//! between, each sublayer is inside a [`Connection`] that reads and writes them.

use forebay_planner::graph::View;

use crate::block::{Block, Connection};
use crate::context::Context;
use crate::error::ModelError;

/// The first block of the first layer: so many streams, each a copy of the embedding.
pub(crate) struct Widen(pub u32);

impl Block for Widen {
    fn mixes_positions(&self) -> bool {
        false
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        _next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        streams[0] = cx.graph.repeat("streams", streams[0], self.0);
        Ok(())
    }
}

/// The last block of the last layer: the hidden state for the head, as a connection reads it. That
/// one's tensors belong to no layer, and it has no norm of its own.
pub(crate) struct Narrow<C>(pub C);

impl<C: Connection> Block for Narrow<C> {
    fn mixes_positions(&self) -> bool {
        false
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        _next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        streams[0] = cx.outside_layers(|cx| self.0.read(cx, streams))?.values();
        Ok(())
    }
}
