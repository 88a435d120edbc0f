//! A linear layer: a matrix and an optional bias, however the checkpoint stores them.

use forebay_planner::graph::{Builder, Epilogue, Input, View, WeightId};

use crate::context::Context;
use crate::error::ModelError;
use crate::tensors::Tensors;

/// The shape of a linear layer.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    /// Names its result in plans and traces.
    pub label: &'static str,
    pub inputs: u32,
    pub outputs: u32,
    /// Whether the config states a bias. A GGUF file may hold one without saying so.
    pub bias: bool,
}

impl Linear {
    /// Without a bias.
    pub fn new(label: &'static str, inputs: u32, outputs: u32) -> Self {
        Self { label, inputs, outputs, bias: false }
    }

    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Declares the tensors of `module`.
    pub fn declare(self, cx: &mut Context, module: &str) -> Result<Projection, ModelError> {
        let Self { label, inputs, outputs, bias } = self;
        let name = cx.weight_name(module);
        let transposed = cx.names.transposed;
        let (weight, row_scales) = if transposed {
            (cx.tensors.floats(&name, &[inputs, outputs], inputs)?, None)
        } else {
            cx.tensors.matrix_with_row_scales(&name, outputs, inputs)?
        };
        let weight = cx.graph.weight(weight);
        let row_scales = row_scales.map(|scales| cx.graph.weight(scales));
        let bias = cx.bias(module, outputs, bias)?.map(|bias| cx.graph.weight(bias));
        Ok(Projection { label, weight, row_scales, bias, transposed })
    }

    /// Declares the tensors of `module`, and applies them to `input`.
    pub fn project(
        self,
        cx: &mut Context,
        module: &str,
        input: &mut Input,
    ) -> Result<View, ModelError> {
        Ok(self.declare(cx, module)?.apply(&mut cx.graph, input))
    }

    /// Declares linear layers of one input whose rows lie one after another in `module`, such as a
    /// fused QKV. The tensor must be stored `[N, K]`.
    pub fn declare_fused<const N: usize>(
        cx: &mut Context,
        module: &str,
        parts: [Self; N],
    ) -> Result<[Projection; N], ModelError> {
        let Self { inputs, bias, .. } = parts[0];
        let outputs = parts.iter().map(|part| part.outputs).sum();
        let (whole, whole_scales) =
            cx.tensors.matrix_with_row_scales(&cx.weight_name(module), outputs, inputs)?;
        let whole_bias = cx.bias(module, outputs, bias)?;
        let mut first = 0;
        let mut projections = Vec::new();
        for Self { label, outputs: rows, .. } in parts {
            let weight = cx.graph.weight(cx.tensors.parts(&whole, label, [first], rows)?);
            let [row_scales, bias] = [&whole_scales, &whole_bias].map(|whole| {
                Some(cx.graph.weight(Tensors::vector_part(whole.as_ref()?, label, first, rows)))
            });
            projections.push(Projection { label, weight, row_scales, bias, transposed: false });
            first += rows;
        }
        Ok(std::array::from_fn(|part| projections[part]))
    }
}

/// A linear layer whose weights the graph has.
#[derive(Clone, Copy)]
pub(crate) struct Projection {
    label: &'static str,
    weight: WeightId,
    /// Of FP8 weights that have one for each output.
    row_scales: Option<WeightId>,
    bias: Option<WeightId>,
    transposed: bool,
}

impl Projection {
    pub fn apply(self, graph: &mut Builder, input: &mut Input) -> View {
        let out = if self.transposed {
            graph.linear_transposed(self.label, input, self.weight)
        } else {
            graph.linear(self.label, input, self.weight, 1.0)
        };
        if let Some(scales) = self.row_scales {
            graph.scale_columns(out, scales);
        }
        if let Some(bias) = self.bias {
            graph.add_bias(out, bias);
        }
        out
    }

    /// Combines `scale` times the result with `out`, as the matmul's epilogue where it can be.
    pub fn apply_into(
        self,
        graph: &mut Builder,
        input: &mut Input,
        out: View,
        epilogue: Epilogue,
        scale: f32,
    ) {
        if self.transposed || self.row_scales.is_some() || self.bias.is_some() {
            let result = self.apply(graph, input);
            graph.combine(out, epilogue, result, scale);
        } else {
            graph.linear_into(out, epilogue, input, self.weight, scale);
        }
    }
}
