//! Builds a graph one operation at a time.
//!
//! Operations work in place wherever they can, and say so. Shapes are not checked here: the
//! verifier does that for every program, whoever built it.

mod compression;
mod experts;
mod exports;
mod global_scales;
mod mixers;
mod ngrams;
mod sparse;
mod streams;
mod training;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use forebay_shared::program::{
    Activate, AddBias, Attention, BufferId, Clamp, Combine, Convolve, Epilogue, Function, Lookup,
    MatMul, MatMulTransposed, Norm, Normalize, Op, Pack, PageSetId, Rope, RopeTable, RopeTail,
    Rows, Scale, ScaleByPosition, Select, SoftCap, UnweightedNorm, View, WeightId,
};
use forebay_shared::weight::{ActivationFormat, WeightType, kv_head_block_bytes};

pub use self::compression::PoolGates;
pub use self::experts::{ExpertActivations, ExpertProjection, ExpertStacks};
use self::global_scales::GlobalScale;
pub use self::mixers::DeltaNetSpec;
pub use self::sparse::{Entries, SparseSource, SparseSpec};
pub use self::streams::HyperGateSpec;
use super::ir::{Graph, LookupKey, PageSet, PageSetKind, Value, Weight};
use super::ngram_table::NgramTable;

/// The input of one or more GEMMs. It is normalised and packed once for each activation format
/// that they need, at its first use, so its values must not change in between.
#[derive(Debug)]
pub struct Input {
    values: View,
    norm: Norm,
    packed: Vec<(ActivationFormat, View)>,
}

impl Input {
    /// Without a norm.
    pub fn new(values: View) -> Self {
        Self::normalized(values, Norm::NONE)
    }

    /// `values` themselves stay as they are.
    pub fn normalized(values: View, norm: Norm) -> Self {
        Self { values, norm, packed: Vec::new() }
    }

    /// Before the norm.
    pub fn values(&self) -> View {
        self.values
    }
}

/// The settings of one attention layer. Head counts follow from the widths of its operands.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec {
    /// Values in a head.
    pub head_dim: u32,
    /// Multiplies the scores.
    pub scale: f32,
    /// Positions that a query sees, its own included.
    pub sliding_window: Option<u32>,
    /// Attention sinks: a score for each query head that joins its softmax.
    pub sinks: Option<WeightId>,
}

/// A graph under construction.
#[derive(Debug, Default)]
pub struct Builder {
    ops: Vec<Op>,
    values: Vec<Value>,
    weights: Vec<Weight>,
    page_sets: Vec<PageSet>,
    ngram_tables: Vec<NgramTable>,
    constants: Vec<f32>,
    /// By the file and the offset where their weights start.
    global_scales: BTreeMap<(usize, u64), GlobalScale>,
    phases: Vec<Range<u32>>,
    scope: String,
    name_counts: HashMap<String, u32>,
}

impl Builder {
    /// Prefixes the names of the values and states that follow, as in `layer.3`.
    pub fn scope(&mut self, scope: &str) {
        self.scope = format!("{scope}.");
    }

    /// Declares a weight. Declare tied weights once, so that their bytes count once.
    pub fn weight(&mut self, weight: Weight) -> WeightId {
        self.weights.push(weight);
        WeightId(self.weights.len() as u32 - 1)
    }

    /// Each token's row of `table`, times `scale`.
    pub fn embed(&mut self, table: WeightId, scale: f32) -> View {
        let out = self.value("hidden", Rows::STEP, self.weights[table.index()].columns);
        self.lookup(table, LookupKey::Token, out, Epilogue::STORE, scale);
        out
    }

    /// Rows that the host gives each step. They come as pages, so they reach any board and any
    /// chip as the rows of an embedding do.
    pub fn input(&mut self, name: &str, width: u32) -> View {
        let out = self.value(name, Rows::STEP, width);
        let page_bytes = width.saturating_mul(4);
        let rows = self.page_set(&format!("{name}.rows"), page_bytes, PageSetKind::Input);
        let type_code = WeightType::F32 as u32;
        self.push(Lookup { rows, type_code, out, merge: Epilogue::STORE, scale: 1.0 });
        out
    }

    /// Adds each position's row of `table` to `values`.
    pub fn add_positions(&mut self, values: View, table: WeightId) {
        self.lookup(table, LookupKey::Position, values, Epilogue::ADD, 1.0);
    }

    /// Normalises in place, in groups as wide as the norm's weight.
    pub fn normalize(&mut self, values: View, norm: Norm) {
        self.push(Normalize { values, norm });
    }

    /// RMSNorm without a weight, in place, in groups of `group` values.
    pub fn normalize_unweighted(&mut self, values: View, group: u32, epsilon: f32) {
        self.push(UnweightedNorm { values, group, epsilon });
    }

    /// `scale * input * weight^T`, for a weight stored `[N, K]`.
    pub fn linear(&mut self, name: &str, input: &mut Input, weight: WeightId, scale: f32) -> View {
        let packed = self.pack(input, weight);
        let out = self.value(name, self.rows(packed), self.weights[weight.index()].rows);
        let scale = scale * self.scale_of(weight);
        self.push(MatMul { packed, weight, out, merge: Epilogue::STORE, scale });
        out
    }

    /// `scale * input * weight^T` with a fused `epilogue` on `out`, such as a residual add.
    pub fn linear_into(
        &mut self,
        out: View,
        epilogue: Epilogue,
        input: &mut Input,
        weight: WeightId,
        scale: f32,
    ) {
        let packed = self.pack(input, weight);
        let scale = scale * self.scale_of(weight);
        self.push(MatMul { packed, weight, out, merge: epilogue, scale });
    }

    /// A block-diagonal linear layer: each of `weights` takes its own equal part of `input`, and
    /// their results lie side by side.
    pub fn linear_groups(&mut self, name: &str, input: View, weights: &[WeightId]) -> View {
        let Weight { rows, columns, .. } = self.weights[weights[0].index()];
        let out = self.value(name, self.rows(input), rows * weights.len() as u32);
        for (group, &weight) in (0..).zip(weights) {
            let mut input = Input::new(input.columns(group * columns, columns));
            let out = out.columns(group * rows, rows);
            self.linear_into(out, Epilogue::STORE, &mut input, weight, 1.0);
        }
        out
    }

    /// `input * weight`, for a floating-point weight stored `[K, N]`.
    pub fn linear_transposed(&mut self, name: &str, input: &Input, weight: WeightId) -> View {
        let mut values = input.values;
        if input.norm != Norm::NONE {
            values = self.copy("normalized", values);
            self.normalize(values, input.norm);
        }
        let out = self.value(name, self.rows(values), self.weights[weight.index()].columns);
        self.push(MatMulTransposed { input: values, weight, out });
        out
    }

    /// A new value with the contents of `input`.
    pub fn copy(&mut self, name: &str, input: View) -> View {
        let out = self.value(name, self.rows(input), input.width);
        self.combine(out, Epilogue::STORE, input, 1.0);
        out
    }

    /// Applies `epilogue` to `out` and `scale * input`, element by element.
    pub fn combine(&mut self, out: View, epilogue: Epilogue, input: View, scale: f32) {
        self.push(Combine { input, out, merge: epilogue, scale });
    }

    /// Adds one row of weights in place.
    pub fn add_bias(&mut self, values: View, bias: WeightId) {
        self.push(AddBias { values, bias });
    }

    /// Multiplies in place by a weight of one value.
    pub fn scale(&mut self, values: View, factor: WeightId) {
        self.push(Scale { values, factor });
    }

    /// `cap * tanh(values / cap)`, in place.
    pub fn soft_cap(&mut self, values: View, cap: f32) {
        self.push(SoftCap { values, cap });
    }

    /// Brings `values` within `min` and `max`, in place.
    pub fn clamp(&mut self, values: View, min: f32, max: f32) {
        self.push(Clamp { values, min, max });
    }

    /// Applies an activation function in place.
    pub fn activate(&mut self, values: View, function: Function) {
        self.push(Activate { values, function });
    }

    /// The RoPE cosines and sines that [`rope`](Self::rope) takes. One table serves every layer.
    pub fn rope_table(
        &mut self,
        frequencies: &[f32],
        divisors: Option<WeightId>,
        scale: f32,
    ) -> View {
        let out = self.value("rope", Rows::STEP, 2 * frequencies.len() as u32);
        let divisors = divisors.unwrap_or(WeightId::NONE);
        self.push(RopeTable { frequencies: self.constants.len() as u32, divisors, scale, out });
        self.constants.extend_from_slice(frequencies);
        out
    }

    /// Rotates each head in place. `interleaved` pairs neighbours instead of halves.
    pub fn rope(&mut self, values: View, table: View, head_dim: u32, interleaved: bool) {
        self.push(Rope { values, table, head_dim, interleaved: interleaved.into() });
    }

    /// Rotates the last values of each head in place, as pairs of neighbours.
    pub fn rope_tail(&mut self, values: View, table: View, head_dim: u32) {
        self.push(RopeTail { rope: Rope { values, table, head_dim, interleaved: 1 } });
    }

    /// Multiplies each row in place by `1 + beta * ln(1 + floor(position / period))`.
    pub fn scale_by_position(&mut self, values: View, period: u32, beta: f32) {
        self.push(ScaleByPosition { values, period, beta });
    }

    /// Causal grouped-query attention (GQA) over a KV cache of its own.
    pub fn attention(&mut self, query: View, key: View, value: View, spec: AttentionSpec) -> View {
        let AttentionSpec { head_dim, scale, sliding_window, sinks } = spec;
        let heads = |view: View| view.width.checked_div(head_dim).unwrap_or(0);
        let page_bytes = heads(key).saturating_mul(kv_head_block_bytes(head_dim as usize) as u32);
        let cache = self.page_set("kv", page_bytes, PageSetKind::KvCache { sliding_window });
        let out = self.value("attention", Rows::STEP, query.width);
        let softmax = self.value("softmax", Rows::STEP, heads(query).saturating_mul(2));
        let sliding_window = sliding_window.unwrap_or(0);
        let sinks = sinks.unwrap_or(WeightId::NONE);
        self.push(Attention {
            query,
            key,
            value,
            out,
            softmax,
            cache,
            head_dim,
            window: sliding_window,
            scale,
            sinks,
        });
        out
    }

    /// A causal convolution of each column, in place. `taps` is declared as one row.
    pub fn convolve(&mut self, values: View, taps: WeightId) {
        let history = self.weights[taps.index()].columns.saturating_sub(values.width);
        let state = self.page_set("convolution", 4 * history, PageSetKind::Recurrent);
        self.push(Convolve { values, taps, state });
    }

    /// The rows that want a result. What follows from them is skipped when there are none.
    pub fn select_outputs(&mut self, input: View) -> View {
        let out = self.value("selected", Rows::OUTPUT, input.width);
        self.push(Select { input, out });
        out
    }

    /// `result` must follow from [`select_outputs`](Self::select_outputs).
    pub fn finish(self, result: View) -> Graph {
        let Self { ops, values, weights, page_sets, ngram_tables, constants, phases, .. } = self;
        Graph { ops, values, weights, page_sets, ngram_tables, constants, result, phases }
    }

    fn lookup(
        &mut self,
        table: WeightId,
        key: LookupKey,
        out: View,
        epilogue: Epilogue,
        scale: f32,
    ) {
        let weight = &self.weights[table.index()];
        let type_code = weight.ty as u32;
        let row_bytes = weight.row_bytes() as u32;
        let name = if key == LookupKey::Token { "tokens" } else { "positions" };
        let rows = self.page_set(name, row_bytes, PageSetKind::Lookup { table, key, first_row: 0 });
        let scale = scale * self.scale_of(table);
        self.push(Lookup { rows, type_code, out, merge: epilogue, scale });
    }

    fn pack(&mut self, input: &mut Input, weight: WeightId) -> View {
        let format = self.weights[weight.index()].ty.activation_format();
        if let Some(&(_, packed)) = input.packed.iter().find(|(had, _)| *had == format) {
            return packed;
        }
        let words = format.packed_row_bytes(input.values.width as usize) / 4;
        let out = self.value("packed", self.rows(input.values), words as u32);
        self.push(Pack { input: input.values, norm: input.norm, format_code: format as u32, out });
        input.packed.push((format, out));
        out
    }

    fn value(&mut self, name: &str, rows: Rows, width: u32) -> View {
        let name = self.unique(name);
        self.values.push(Value { name, rows, width });
        View { buffer: BufferId(self.values.len() as u32 - 1), column: 0, width }
    }

    fn page_set(&mut self, name: &str, page_bytes: u32, kind: PageSetKind) -> PageSetId {
        let name = self.unique(name);
        self.page_sets.push(PageSet { name, page_bytes, kind });
        PageSetId(self.page_sets.len() as u32 - 1)
    }

    /// The name in the present scope. One that is taken gets a number, as in `packed#2`.
    fn unique(&mut self, name: &str) -> String {
        let name = format!("{}{name}", self.scope);
        match self.name_counts.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1) {
            1 => name,
            count => format!("{name}#{count}"),
        }
    }

    fn rows(&self, view: View) -> Rows {
        self.values[view.buffer.index()].rows
    }

    fn push(&mut self, op: impl Into<Op>) {
        self.ops.push(op.into());
    }
}
