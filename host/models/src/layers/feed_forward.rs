//! The dense feed-forward step: `down(f(gate) * up)`, or `down(f(up))` without a gate.

use forebay_planner::graph::{Epilogue, Function, Input, View};

use super::projection::Projection;
use super::{Assembly, Sublayer};
use crate::ModelError;
use crate::decoder::{Decoder, FeedForward, Gate};

impl Assembly<'_> {
    pub(super) fn feed_forward(&mut self, mut input: Input) -> Result<Sublayer, ModelError> {
        let &Decoder { ref names, width, .. } = self.decoder;
        let FeedForward { width: inner, gate, function, bias } = self.decoder.feed_forward;
        let parts = [("gate", inner), ("up", inner)];
        let values = match gate {
            Gate::None => {
                let up = self.projection(names.up, width, parts[1], bias)?;
                let values = up.apply(&mut self.graph, &mut input);
                self.graph.activate(values, function);
                values
            }
            Gate::Separate => {
                let gate = self.projection(names.gate, width, parts[0], bias)?;
                let up = self.projection(names.up, width, parts[1], bias)?;
                self.gated([gate, up], &mut input, function)
            }
            Gate::Fused => {
                let both = self.fused_projections(names.fused_gate_up, width, parts, bias)?;
                self.gated(both, &mut input, function)
            }
        };
        Ok(Sublayer { values, out: self.projection(names.down, inner, ("down", width), bias)? })
    }

    pub(super) fn gated(
        &mut self,
        [gate, up]: [Projection; 2],
        input: &mut Input,
        function: Function,
    ) -> View {
        let epilogue =
            if function == Function::GELU { Epilogue::GELU_GATE } else { Epilogue::SILU_GATE };
        let values = gate.apply(&mut self.graph, input);
        up.epilogue(&mut self.graph, input, values, epilogue, 1.0);
        values
    }
}
