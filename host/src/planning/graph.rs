//! The public graph builder. An operation that takes a value by move reuses its buffer.

use forebay_planner::graph::{
    self, AttentionSpec, Builder, Epilogue, Function, Input, Location, Norm, View, WeightId,
};

use super::WeightType;
use crate::Error;

/// No file is this large.
const MAX_OFFSET: u64 = 1 << 56;

/// What one step computes.
#[derive(Clone, Debug)]
pub struct Graph(pub(super) graph::Graph);

/// A matrix in a file. It means something only to the builder that declared it.
#[derive(Clone, Copy, Debug)]
pub struct Weight(WeightId);

/// One row of `f32` for each token. It means something only to the builder that made it.
///
/// An operation that takes a value, and does not just borrow it, reuses its memory for the result.
#[derive(Debug)]
pub struct Value(View);

/// Builds a [`Graph`] one operation at a time. Shapes that disagree are an error when it is
/// planned.
#[derive(Debug, Default)]
pub struct GraphBuilder {
    builder: Builder,
    /// The first weight that cannot be stored as it was declared.
    bad_weight: Option<String>,
}

impl GraphBuilder {
    /// Prefixes the names of the values and caches that follow, as in `layer.3`.
    pub fn scope(&mut self, scope: &str) {
        self.builder.scope(scope);
    }

    /// Declares a matrix whose rows lie one after the other from byte `offset` of a file. A vector
    /// is one row.
    pub fn weight(
        &mut self,
        name: &str,
        ty: WeightType,
        [rows, columns]: [u32; 2],
        offset: u64,
    ) -> Weight {
        if ty.block_scale_bytes() > 0 || offset > MAX_OFFSET {
            self.bad_weight
                .get_or_insert(format!("{name} cannot be one run of {ty} at byte {offset}"));
        }
        let data = Location { file: 0, offset };
        Weight(self.builder.weight(graph::Weight::new(name, ty, rows, columns, data)))
    }

    /// Each token's row of `table`.
    pub fn embed(&mut self, table: Weight) -> Value {
        Value(self.builder.embed(table.0, 1.0))
    }

    /// `input` times the transpose of `weight`: one column for each of its rows.
    pub fn linear(&mut self, name: &str, input: &Value, weight: Weight) -> Value {
        Value(self.builder.linear(name, &mut Input::new(input.0), weight.0, 1.0))
    }

    /// A second value, for an operation that would consume the first.
    pub fn copy(&mut self, name: &str, input: &Value) -> Value {
        Value(self.builder.copy(name, input.0))
    }

    /// RMSNorm, with a `norm_weight` of one row.
    pub fn normalize(&mut self, values: Value, norm_weight: Weight, epsilon: f32) -> Value {
        self.builder.normalize(values.0, Norm::rms(norm_weight.0, epsilon));
        values
    }

    /// SiLU: `x * sigmoid(x)`.
    pub fn silu(&mut self, values: Value) -> Value {
        self.builder.activate(values.0, Function::SILU);
        values
    }

    /// The element-wise sum.
    pub fn add(&mut self, values: Value, other: &Value) -> Value {
        self.builder.combine(values.0, Epilogue::ADD, other.0, 1.0);
        values
    }

    /// The element-wise product.
    pub fn multiply(&mut self, values: Value, other: &Value) -> Value {
        self.builder.combine(values.0, Epilogue::MULTIPLY, other.0, 1.0);
        values
    }

    /// Causal grouped-query attention (GQA), over a KV cache of its own.
    pub fn attention(&mut self, query: &Value, key: &Value, value: &Value, head_dim: u32) -> Value {
        let scale = (head_dim as f32).sqrt().recip();
        let spec = AttentionSpec { head_dim, scale, sliding_window: None, sinks: None };
        Value(self.builder.attention(query.0, key.0, value.0, spec))
    }

    /// Ends the graph. Its result is `input` times the transpose of `head`, computed only for the
    /// tokens that want one.
    pub fn finish(mut self, input: &Value, head: Weight) -> Result<Graph, Error> {
        if let Some(bad_weight) = self.bad_weight {
            return Err(Error::usage(bad_weight));
        }
        self.builder.scope("head");
        let selected = Value(self.builder.select_outputs(input.0));
        let result = self.linear("result", &selected, head);
        Ok(Graph(self.builder.finish(result.0)))
    }
}
