//! The public graph builder. An operation that takes a value by move reuses its buffer.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_planner::graph::{
    self, AttentionSpec, Builder, Epilogue, Function, Input, Location, Norm, View, WeightId,
};

use super::WeightType;
use crate::Error;

/// No file is this large.
const MAX_OFFSET: u64 = 1 << 56;
/// The most rows or columns that an operation takes.
pub(super) const MAX_SIZE: u32 = 1 << 24;

/// What one step computes.
#[derive(Clone, Debug)]
pub struct Graph {
    pub(super) ir: graph::Graph,
    pub(super) builder: BuilderId,
    /// In the order of their page sets.
    pub(super) inputs: Vec<InputSpec>,
    /// The numbers of those that an operation reads.
    pub(super) used_weights: BTreeSet<u32>,
    bad_gemm: Option<String>,
}

impl Graph {
    /// The planner compares only the sizes of packed rows, whose padding hides a small difference.
    pub(super) fn check_gemms(&self) -> Result<(), Error> {
        self.bad_gemm.as_ref().map_or(Ok(()), |fault| Err(Error::usage(fault)))
    }
}

#[derive(Clone, Debug)]
pub(super) struct InputSpec {
    pub name: String,
    pub columns: u32,
}

/// Tells one builder's weights and values from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BuilderId(u64);

impl Default for BuilderId {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A matrix. It means something only to the builder that declared it, and to that one's graph.
#[derive(Clone, Copy, Debug)]
pub struct Weight {
    pub(super) id: WeightId,
    columns: u32,
    pub(super) builder: BuilderId,
}

/// One row of `f32` for each token. It means something only to the builder that made it.
///
/// An operation that takes a value, and does not just borrow it, reuses its memory for the result.
#[derive(Debug)]
pub struct Value {
    view: View,
    builder: BuilderId,
}

/// Builds a [`Graph`] one operation at a time. Shapes that disagree are an error when it is
/// planned.
#[derive(Debug, Default)]
pub struct GraphBuilder {
    builder: Builder,
    id: BuilderId,
    inputs: Vec<InputSpec>,
    used_weights: BTreeSet<u32>,
    /// The first mistake, which `finish` reports. No operation is added after it.
    mistake: Option<String>,
    /// The first GEMM whose shapes disagree, which planning reports.
    bad_gemm: Option<String>,
}

impl GraphBuilder {
    /// Prefixes the names of the values and caches that follow, as in `layer.3`.
    pub fn scope(&mut self, scope: &str) {
        self.builder.scope(scope);
    }

    /// Declares a matrix whose rows lie one after the other from byte `offset` of a file. A vector
    /// is one row. The offset is ignored if [`Weights`](super::Weights) give it a source of its own.
    pub fn weight(
        &mut self,
        name: &str,
        ty: WeightType,
        [rows, columns]: [u32; 2],
        offset: u64,
    ) -> Weight {
        if ty.block_scale_bytes() > 0 || offset > MAX_OFFSET {
            self.mistake
                .get_or_insert(format!("{name} cannot be one run of {ty} at byte {offset}"));
        }
        let data = Location { file: 0, offset };
        let id = self.builder.weight(graph::Weight::new(name, ty, rows, columns, data));
        Weight { id, columns, builder: self.id }
    }

    /// Rows of `columns` values, which the caller [gives](super::Inputs::values) each step under
    /// this name. The scope is no part of it.
    pub fn input(&mut self, name: &str, columns: u32) -> Value {
        if self.inputs.iter().any(|input| input.name == name) {
            self.mistake.get_or_insert(format!("two inputs are called {name}"));
        }
        if !(1..=MAX_SIZE).contains(&columns) {
            self.mistake.get_or_insert(format!(
                "input {name} cannot have {columns} columns\ngive 1 to {MAX_SIZE}"
            ));
        }
        self.inputs.push(InputSpec { name: name.to_owned(), columns });
        self.add_op("input", &[], None, |builder| builder.input(name, columns))
    }

    /// Each token's row of `table`.
    pub fn embed(&mut self, table: Weight) -> Value {
        self.add_op("embed", &[], Some(table), |builder| builder.embed(table.id, 1.0))
    }

    /// `input` times the transpose of `weight`: one column for each of its rows.
    pub fn linear(&mut self, name: &str, input: &Value, weight: Weight) -> Value {
        self.check_gemm(name, input, weight);
        self.add_op("linear", &[input], Some(weight), |builder| {
            builder.linear(name, &mut Input::new(input.view), weight.id, 1.0)
        })
    }

    /// A second value, for an operation that would consume the first.
    pub fn copy(&mut self, name: &str, input: &Value) -> Value {
        self.add_op("copy", &[input], None, |builder| builder.copy(name, input.view))
    }

    /// RMSNorm, with a `norm_weight` of one row.
    pub fn normalize(&mut self, values: Value, norm_weight: Weight, epsilon: f32) -> Value {
        self.add_op("normalize", &[&values], Some(norm_weight), |builder| {
            builder.normalize(values.view, Norm::rms(norm_weight.id, epsilon));
            values.view
        })
    }

    /// SiLU: `x * sigmoid(x)`.
    pub fn silu(&mut self, values: Value) -> Value {
        self.add_op("silu", &[&values], None, |builder| {
            builder.activate(values.view, Function::SILU);
            values.view
        })
    }

    /// The element-wise sum.
    pub fn add(&mut self, values: Value, other: &Value) -> Value {
        self.combine("add", values, Epilogue::ADD, other)
    }

    /// The element-wise product.
    pub fn multiply(&mut self, values: Value, other: &Value) -> Value {
        self.combine("multiply", values, Epilogue::MULTIPLY, other)
    }

    /// Causal grouped-query attention (GQA), over a KV cache of its own.
    pub fn attention(&mut self, query: &Value, key: &Value, value: &Value, head_dim: u32) -> Value {
        let scale = (head_dim as f32).sqrt().recip();
        let spec = AttentionSpec { head_dim, scale, sliding_window: None, sinks: None };
        self.add_op("attention", &[query, key, value], None, |builder| {
            builder.attention(query.view, key.view, value.view, spec)
        })
    }

    /// Ends the graph. Its result is `input` times the transpose of `head`, computed only for the
    /// tokens that want one.
    pub fn finish(mut self, input: &Value, head: Weight) -> Result<Graph, Error> {
        self.builder.scope("head");
        self.check_gemm("the head", input, head);
        let result = self.add_op("finish", &[input], Some(head), |builder| {
            let selected = builder.select_outputs(input.view);
            builder.linear("result", &mut Input::new(selected), head.id, 1.0)
        });
        let Self { builder, id, inputs, used_weights, mistake, bad_gemm } = self;
        match mistake {
            Some(mistake) => Err(Error::usage(mistake)),
            None => Ok(Graph {
                ir: builder.finish(result.view),
                builder: id,
                inputs,
                used_weights,
                bad_gemm,
            }),
        }
    }

    fn check_gemm(&mut self, name: &str, input: &Value, weight: Weight) {
        if input.view.width != weight.columns {
            self.bad_gemm.get_or_insert(format!(
                "the shapes of {name} disagree: its input has {} columns, and its weight {}",
                input.view.width, weight.columns
            ));
        }
    }

    fn combine(&mut self, op: &str, values: Value, epilogue: Epilogue, other: &Value) -> Value {
        self.add_op(op, &[&values, other], None, |builder| {
            builder.combine(values.view, epilogue, other.view, 1.0);
            values.view
        })
    }

    /// Calls `build` only with operands that are this builder's own.
    fn add_op(
        &mut self,
        op: &str,
        values: &[&Value],
        weight: Option<Weight>,
        build: impl FnOnce(&mut Builder) -> View,
    ) -> Value {
        let values = values.iter().map(|value| ("value", value.builder));
        let mut operands = values.chain(weight.map(|weight| ("weight", weight.builder)));
        if let Some((what, _)) = operands.find(|(_, builder)| *builder != self.id) {
            self.mistake.get_or_insert(format!("`{op}` was given a {what} of another graph"));
        }
        if self.mistake.is_some() {
            return Value { view: bytemuck::Zeroable::zeroed(), builder: self.id };
        }
        self.used_weights.extend(weight.map(|weight| weight.id.0));
        Value { view: build(&mut self.builder), builder: self.id }
    }
}
