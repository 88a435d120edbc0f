//! The gated short convolution: `out(after * convolve(before * signal))`, all three from one tensor.

use forebay_planner::graph::{Epilogue, Input};

use super::{Assembly, Sublayer};
use crate::ModelError;
use crate::decoder::Decoder;

impl Assembly<'_> {
    pub(super) fn convolution(
        &mut self,
        mut input: Input,
        taps: u32,
        bias: bool,
    ) -> Result<Sublayer, ModelError> {
        let &Decoder { ref names, width, .. } = self.decoder;
        let parts = ["gate_before", "gate_after", "signal"].map(|label| (label, width));
        let [before, after, signal] =
            self.fused_projections(names.convolution_in, width, parts, bias)?;
        let taps = self.vector(&self.name(names.convolution, "weight"), &[width, taps])?;

        let values = signal.apply(&mut self.graph, &mut input);
        before.epilogue(&mut self.graph, &mut input, values, Epilogue::MULTIPLY, 1.0);
        self.graph.convolve(values, taps);
        if let Some(bias) = self.bias(names.convolution, width, bias)? {
            let bias = self.graph.weight(bias);
            self.graph.add_bias(values, bias);
        }
        after.epilogue(&mut self.graph, &mut input, values, Epilogue::MULTIPLY, 1.0);
        let out =
            self.projection(names.convolution_out, width, ("convolution_out", width), bias)?;
        Ok(Sublayer { values, out })
    }
}
