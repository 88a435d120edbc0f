//! A matrix product with an optional bias, however the checkpoint stores it.

use forebay_planner::graph::{Builder, Epilogue, Input, View, Weight, WeightId};

use super::Assembly;
use crate::ModelError;
use crate::tensors::Tensors;

#[derive(Clone, Copy)]
pub(super) struct Projection {
    /// The name of its result.
    label: &'static str,
    weight: WeightId,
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
        if let Some(bias) = self.bias {
            graph.add_bias(out, bias);
        }
        out
    }

    /// Merges `scale` times the result into `out`, within the product where that is possible.
    pub fn epilogue(
        self,
        graph: &mut Builder,
        input: &mut Input,
        out: View,
        how: Epilogue,
        scale: f32,
    ) {
        if self.transposed || self.bias.is_some() {
            let result = self.apply(graph, input);
            graph.combine(out, how, result, scale);
        } else {
            graph.linear_into(out, how, input, self.weight, scale);
        }
    }
}

impl Assembly<'_> {
    /// The projection from `inputs` values to the `outputs` of a label.
    pub(super) fn projection(
        &mut self,
        name: &str,
        inputs: u32,
        (label, outputs): (&'static str, u32),
        bias: bool,
    ) -> Result<Projection, ModelError> {
        let (transposed, weight_name) = (self.decoder.transposed, self.name(name, "weight"));
        let weight = if transposed {
            self.tensors.floats(&weight_name, &[inputs, outputs], inputs)?
        } else {
            self.tensors.matrix(&weight_name, outputs, inputs)?
        };
        let weight = self.graph.weight(weight);
        let bias = self.bias(name, outputs, bias)?.map(|bias| self.graph.weight(bias));
        Ok(Projection { label, weight, bias, transposed })
    }

    /// The projections whose rows lie one after another in a tensor stored `[N, K]`.
    pub(super) fn fused_projections<const N: usize>(
        &mut self,
        name: &str,
        inputs: u32,
        parts: [(&'static str, u32); N],
        bias: bool,
    ) -> Result<[Projection; N], ModelError> {
        let outputs = parts.iter().map(|&(_, outputs)| outputs).sum();
        let whole = self.tensors.matrix(&self.name(name, "weight"), outputs, inputs)?;
        let whole_bias = self.bias(name, outputs, bias)?;
        let (mut first, mut projections) = (0, Vec::new());
        for (label, rows) in parts {
            let weight = self.graph.weight(self.tensors.parts(&whole, label, [first], rows)?);
            let bias =
                whole_bias.as_ref().map(|whole| Tensors::vector_part(whole, label, first, rows));
            let bias = bias.map(|bias| self.graph.weight(bias));
            projections.push(Projection { label, weight, bias, transposed: false });
            first += rows;
        }
        Ok(std::array::from_fn(|part| projections[part]))
    }

    /// The bias beside the weight `name`, if the config has `stated` one or the file implies it.
    pub(super) fn bias(
        &mut self,
        name: &str,
        width: u32,
        stated: bool,
    ) -> Result<Option<Weight>, ModelError> {
        let name = self.name(name, "bias");
        let wanted = stated || self.tensors.implies(&name);
        wanted.then(|| self.tensors.floats(&name, &[width], 1)).transpose()
    }
}
