//! A matrix product with an optional bias, however the checkpoint stores it.

use super::Assembly;
use crate::graph::{Builder, Input, Merge, View, Weight, WeightId};
use crate::model::ModelError;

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
    pub fn merge(self, graph: &mut Builder, input: &mut Input, out: View, how: Merge, scale: f32) {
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
        let mut first = 0;
        Ok(parts.map(|(label, rows)| {
            let weight = Weight { rows, ..part(&whole, label, first * whole.row_bytes()) };
            let bias = whole_bias.as_ref().map(|whole| {
                let skipped = first * whole.ty.block_bytes() as u64;
                Weight { columns: rows, ..part(whole, label, skipped) }
            });
            first += u64::from(rows);
            let weight = self.graph.weight(weight);
            let bias = bias.map(|bias| self.graph.weight(bias));
            Projection { label, weight, bias, transposed: false }
        }))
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

/// `whole` from `skipped` bytes on. The caller sets the part's size.
fn part(whole: &Weight, label: &str, skipped: u64) -> Weight {
    let mut part = Weight { name: format!("{}[{label}]", whole.name), ..whole.clone() };
    part.matrices[0].data.offset += skipped;
    part
}
