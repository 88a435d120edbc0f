//! LFM2's gated short convolution: `out(C * conv1d(B * x))`, with `B`, `C` and `x` from one fused
//! projection. The convolution is causal and depthwise, so its recurrent state is the last inputs.

use forebay_planner::graph::{Epilogue, Input};

use crate::block::{Output, Sublayer};
use crate::context::Context;
use crate::error::ModelError;
use crate::projection::Linear;

#[derive(Clone, Copy)]
pub(crate) struct ShortConv {
    pub kernel_size: u32,
    pub bias: bool,
}

impl Sublayer for ShortConv {
    fn mixes_positions(&self) -> bool {
        true
    }

    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError> {
        let names = cx.names;
        let size = cx.hidden_size;
        let linear = |label| Linear::new(label, size, size).with_bias(self.bias);
        let parts = ["gate_before", "gate_after", "signal"].map(linear);
        let [before, after, signal] = Linear::declare_fused(cx, names.conv_in, parts)?;
        let kernel = cx.vector(&cx.weight_name(names.conv), &[size, self.kernel_size])?;

        let values = signal.apply(&mut cx.graph, input);
        before.apply_into(&mut cx.graph, input, values, Epilogue::MULTIPLY, 1.0);
        cx.graph.convolve(values, kernel);
        if let Some(bias) = cx.bias(names.conv, size, self.bias)? {
            let bias = cx.graph.weight(bias);
            cx.graph.add_bias(values, bias);
        }
        after.apply_into(&mut cx.graph, input, values, Epilogue::MULTIPLY, 1.0);
        Ok(Output::projected(values, linear("convolution_out").declare(cx, names.conv_out)?))
    }
}
