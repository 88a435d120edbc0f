//! The compressor, which pools each group of positions into one entry of a KV cache.

use std::cell::OnceCell;
use std::rc::Rc;

use forebay_planner::graph::{Input, PoolGates, View, Weight};

use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::projection::Linear;
use crate::rope::Rope;

/// What the compressors of all layers of one kind share.
pub(super) struct Compressor {
    /// Positions in a group.
    pub ratio: u32,
    /// Whether an entry also pools the group before its own.
    overlaps: bool,
    norm: NormSpec,
    rope: Rc<Rope>,
    /// For the first position of each token's group.
    rope_table: OnceCell<View>,
}

impl Compressor {
    pub fn new(ratio: u32, overlaps: bool, norm: NormSpec, rope: &Rc<Rope>) -> Self {
        Self { ratio, overlaps, norm, rope: rope.clone(), rope_table: OnceCell::new() }
    }

    /// Entries of `width` values, each in the row that ends its group. `stem` starts the names of the
    /// tensors.
    pub fn entries(
        &self,
        cx: &mut Context,
        input: &mut Input,
        stem: &str,
        width: u32,
    ) -> Result<View, ModelError> {
        let parts =
            cx.by_format(["wkv", "wgate", "ape", "norm"], ["kv", "gate", "ape.weight", "norm"]);
        let [values, gates, bias, norm] = parts.map(|part| format!("{stem}{part}"));
        let projected = width << u32::from(self.overlaps);
        let mut project = |label, name: &str| {
            Linear::new(label, cx.hidden_size, projected).project(cx, name, input)
        };
        let values = project("pooled_values", &values)?;
        let gates = project("pool_gates", &gates)?;
        // llama.cpp may quantize it, and the firmware decodes any part of it.
        let bias = cx.tensors.matrix(&cx.full_name(&bias), self.ratio, projected)?;
        let bias = Weight { rows: 1, columns: self.ratio * projected, ..bias };
        let gates = PoolGates { gates, position_bias: cx.graph.weight(bias) };
        let entries = cx.graph.compress(values, Some(gates), self.ratio, self.overlaps);

        let norm = cx.norm(self.norm, &norm, width)?;
        cx.graph.normalize(entries, norm);
        let table = *self.rope_table.get_or_init(|| cx.group_rope_table(&self.rope, self.ratio));
        cx.graph.rope_tail(entries, table, width);
        Ok(entries)
    }
}
