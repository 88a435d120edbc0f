//! The dense feed-forward network (FFN, or MLP): `down(f(gate(x)) * up(x))`, which is SwiGLU with
//! SiLU and GeGLU with GELU, or `down(f(up(x)))` without a gate.

use forebay_planner::graph::{Builder, Epilogue, Function, Input, View};

use crate::block::{Output, Sublayer};
use crate::context::Context;
use crate::error::ModelError;
use crate::projection::{Linear, Projection};

#[derive(Clone, Copy)]
pub(crate) struct Ffn {
    pub intermediate_size: u32,
    pub gate: Gate,
    pub activation: Function,
    pub bias: bool,
}

/// Where the checkpoint keeps the gate projection.
#[derive(Clone, Copy)]
pub(crate) enum Gate {
    None,
    Separate,
    /// In the first half of the rows of one tensor, with the up projection in the second.
    Fused,
}

impl Sublayer for Ffn {
    fn mixes_positions(&self) -> bool {
        false
    }

    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError> {
        let Self { intermediate_size, activation, bias, .. } = *self;
        let names = cx.names;
        let [gate, up] = ["gate", "up"]
            .map(|label| Linear::new(label, cx.hidden_size, intermediate_size).with_bias(bias));
        let values = match self.gate {
            Gate::None => {
                let values = up.project(cx, names.up, input)?;
                cx.graph.activate(values, activation);
                values
            }
            Gate::Separate => {
                let both = [gate.declare(cx, names.gate)?, up.declare(cx, names.up)?];
                glu(&mut cx.graph, input, both, activation)
            }
            Gate::Fused => {
                let both = Linear::declare_fused(cx, names.fused_gate_up, [gate, up])?;
                glu(&mut cx.graph, input, both, activation)
            }
        };
        let down = Linear::new("down", intermediate_size, cx.hidden_size).with_bias(bias);
        Ok(Output::projected(values, down.declare(cx, names.down)?))
    }
}

/// The gated linear unit `activation(gate(input)) * up(input)`.
pub(super) fn glu(
    graph: &mut Builder,
    input: &mut Input,
    [gate, up]: [Projection; 2],
    activation: Function,
) -> View {
    let epilogue =
        if activation == Function::GELU { Epilogue::GELU_GATE } else { Epilogue::SILU_GATE };
    let values = gate.apply(graph, input);
    up.apply_into(graph, input, values, epilogue, 1.0);
    values
}

/// SwiGLU with the gate at most `limit`, and the up projection within `limit` of zero.
pub(super) fn clamped_swiglu(
    graph: &mut Builder,
    input: &mut Input,
    gate_up: [Projection; 2],
    limit: f32,
) -> View {
    let [gate, up] = gate_up.map(|projection| projection.apply(graph, input));
    graph.clamp(gate, f32::NEG_INFINITY, limit);
    graph.clamp(up, -limit, limit);
    graph.combine(gate, Epilogue::SILU_GATE, up, 1.0);
    gate
}
