//! The sharding rule of each operation. One without a rule belongs to the spine, and is replicated
//! on every chip.

use std::collections::{HashMap, HashSet};

use forebay_shared::program::{
    Activate, AddBias, Announce, Attention, Clamp, Combine, Concatenate, Demands, Dispatch,
    Epilogue, ExpertBias, ExpertGate, ExpertMatMul, ExpertMatMulKn, ExpertScale, LatentAttention,
    Lookup, MatMul, MatMulHeads, MatMulTransposed, Normalize, Op, Rope, RopeTail, Rows,
    ScaleByPosition, Segments, SoftCap, SparseAttention, UnweightedNorm,
};

use super::partition::Partition;
use super::sharding::{Sharding, Shardings};
use super::slices::{Axis, Slices};
use crate::graph::{Graph, PageSetKind, View, WeightId};

pub(super) struct Sharder<'a> {
    whole: &'a Graph,
    pub graphs: Vec<Graph>,
    pub slices: Slices,
    pub shardings: Shardings,
    /// How the operation that reads a GEMM's output wants it sharded; `None` for not at all.
    preferred_partitions: HashMap<View, Option<Partition>>,
    /// For each chip, the weights that it alone holds whole.
    owned_bytes: Vec<u64>,
}

fn part(view: View, parts: &Partition, chip: usize) -> View {
    view.columns(parts.of(chip).start, parts.of(chip).len() as u32)
}

impl<'a> Sharder<'a> {
    pub fn new(whole: &'a Graph, chips: u32) -> Self {
        let mut preferred_partitions = HashMap::new();
        // Each chip decides for itself whether it prefetches, so a prefetch can have no exchange.
        let prefetching: HashSet<_> = whole
            .ops
            .iter()
            .filter_map(|op| if let Op::MatMul(op) = op { Some(op) } else { None })
            .filter(|op| whole.values[op.out.buffer.index()].rows == Rows::PREFETCH)
            .map(|op| op.weight)
            .collect();
        for op in &whole.ops {
            match op {
                Op::MatMul(op) if prefetching.contains(&op.weight) => {
                    preferred_partitions.extend([(op.out, None)])
                }
                Op::Attention(op) => {
                    let [queries, keys] = heads(op, chips).map(|it| Some(it.times(op.head_dim)));
                    preferred_partitions.extend([
                        (op.query, queries),
                        (op.key, keys.clone()),
                        (op.value, keys),
                    ]);
                }
                // So few values are not worth an exchange.
                Op::HyperGates(op) => preferred_partitions.extend([(op.values, None)]),
                Op::MixStreams(op) => preferred_partitions.extend([(op.weights, None)]),
                // Every chip routes, so that none waits to hear which of its experts to read.
                _ => preferred_partitions.extend(op.route().map(|route| (route.logits, None))),
            }
        }
        Self {
            whole,
            graphs: vec![Graph { ops: Vec::new(), ..whole.clone() }; chips as usize],
            slices: Slices::default(),
            shardings: Shardings::new(whole.values.len()),
            preferred_partitions,
            owned_bytes: vec![0; chips as usize],
        }
    }

    pub fn add(&mut self, op: &Op, demands: &Demands) {
        let divided = match *op {
            Op::Lookup(op) => self.lookup(op),
            Op::MatMul(op) => self.gemm(op),
            Op::MatMulTransposed(op) => self.round_robin(op, demands),
            Op::Attention(op) => self.attention(op),
            Op::MatMulHeads(op) => self.head_gemms(op),
            Op::LatentAttention(op) => self.latent_attention(op),
            Op::SparseAttention(op) => self.sparse_attention(op),
            Op::Concatenate(op) => self.concatenate(op),
            _ => self.experts(op).or_else(|| self.columnwise(op)),
        };
        if divided.is_none() {
            self.need_operands(demands);
            self.each(|_| *op);
        }
    }

    /// Each chip looks up the rows that it holds, and zeros for the others.
    fn lookup(&mut self, op: Lookup) -> Option<()> {
        let PageSetKind::Lookup { table, key, .. } = self.whole.page_sets[op.rows.index()].kind
        else {
            return None;
        };
        // A sum of two terms is the same in either order. One of three is not.
        let terms = match (op.merge, self.shardings.of(op.out)) {
            (Epilogue::STORE, None) => Some(1),
            (Epilogue::ADD, Some(Sharding::PartialSum { terms: 1, .. })) => Some(2),
            _ => None,
        };
        let parts = self.rows(table);
        let terms = terms.filter(|_| parts == parts.without_repeats())?;
        let table = self.cut(table, Axis::Rows, &parts);
        for (chip, graph) in self.graphs.iter_mut().enumerate() {
            let first_row = parts.of(chip).start;
            graph.page_sets[op.rows.index()].kind = PageSetKind::Lookup { table, key, first_row };
        }
        self.each(|_| op);
        self.sum(op.out, &parts, terms)
    }

    /// By output rows, so that no sum is divided.
    fn gemm(&mut self, op: MatMul) -> Option<()> {
        let least = self.whole.weights[op.weight.index()].ty.rows_per_scale() as u32;
        let preferred = self.preferred_partitions.get(&op.out).cloned().unwrap_or_else(|| {
            self.shardings.split_of(op.out).or_else(|| Some(self.rows(op.weight)))
        })?;
        let parts = if preferred.is_in_units_of(least) { preferred } else { self.rows(op.weight) };
        self.shardings.need_whole(&mut self.graphs, op.packed);
        self.need(op.out, &parts);
        let weight = self.cut(op.weight, Axis::Rows, &parts);
        self.each(|chip| MatMul { weight, out: part(op.out, &parts, chip), ..op });
        self.split(op.out, parts)
    }

    /// A weight stored `[K, N]` has no run of bytes for a run of outputs, so chips take turns with
    /// whole ones.
    fn round_robin(&mut self, op: MatMulTransposed, demands: &Demands) -> Option<()> {
        let weight = &self.whole.weights[op.weight.index()];
        let owner = (0..self.chips()).min_by_key(|&chip| self.owned_bytes[chip as usize])?;
        self.owned_bytes[owner as usize] += u64::from(weight.rows) * weight.row_bytes();
        let weight =
            self.cut(op.weight, Axis::Rows, &Partition::only(owner, weight.rows, self.chips()));
        self.need_operands(demands);
        self.graphs[owner as usize].ops.push(MatMulTransposed { weight, ..op }.into());
        self.shardings
            .set(op.out, Sharding::Split(Partition::only(owner, op.out.width, self.chips())));
        self.shardings.need_whole(&mut self.graphs, op.out);
        Some(())
    }

    fn attention(&mut self, op: Attention) -> Option<()> {
        let [query_heads, key_heads] = heads(&op, self.chips());
        let [queries, keys] = [&query_heads, &key_heads].map(|heads| heads.times(op.head_dim));
        for (view, parts) in [(op.query, &queries), (op.key, &keys), (op.value, &keys)] {
            self.need(view, parts);
        }
        let sinks = op.sinks.get().map(|sinks| self.cut(sinks, Axis::Columns, &query_heads));
        let cached = op.key.width / op.head_dim;
        self.slices.cache(&mut self.graphs, op.cache.index(), cached, &key_heads);
        self.each(|chip| Attention {
            query: part(op.query, &queries, chip),
            key: part(op.key, &keys, chip),
            value: part(op.value, &keys, chip),
            out: part(op.out, &queries, chip),
            softmax: part(op.softmax, &query_heads.times(2), chip),
            sinks: sinks.unwrap_or(WeightId::NONE),
            ..op
        });
        self.split(op.out, queries)
    }

    fn head_gemms(&mut self, op: MatMulHeads) -> Option<()> {
        let count = self.whole.weights[op.weight.index()].matrices.len() as u32;
        let heads = Partition::covering(count, self.chips());
        let [inputs, outputs] = [op.input, op.out].map(|view| heads.times(view.width / count));
        self.need(op.input, &inputs);
        self.need(op.out, &outputs);
        let weight = self.cut(op.weight, Axis::Matrices, &heads);
        self.each(|chip| MatMulHeads {
            input: part(op.input, &inputs, chip),
            out: part(op.out, &outputs, chip),
            weight,
            ..op
        });
        self.split(op.out, outputs)
    }

    /// By query heads. They all read one latent, so each chip caches all of it.
    fn latent_attention(&mut self, op: LatentAttention) -> Option<()> {
        let count = op.softmax.width / 2;
        let heads = Partition::covering(count, self.chips());
        let parts = |view: View| heads.times(view.width / count);
        self.shardings.need_whole(&mut self.graphs, op.latent);
        [op.query, op.rotary_query].into_iter().for_each(|view| self.need(view, &parts(view)));
        self.each(|chip| {
            let [query, rotary_query, out, softmax] =
                [op.query, op.rotary_query, op.out, op.softmax]
                    .map(|view| part(view, &parts(view), chip));
            LatentAttention { query, rotary_query, out, softmax, ..op }
        });
        self.split(op.out, parts(op.out))
    }

    /// By heads. The indexer is part of the spine, so every chip makes the same choice.
    fn sparse_attention(&mut self, op: SparseAttention) -> Option<()> {
        let [heads, kv_heads] = Partition::heads(op.heads(), op.kv_heads, self.chips());
        let parts = |view: View| heads.times(view.width / op.heads());
        let entries = kv_heads.times(op.entry.width / op.kv_heads);
        self.need(op.query, &parts(op.query));
        self.need(op.entry, &entries);
        let sinks = op.sinks.get().map(|sinks| self.cut(sinks, Axis::Columns, &heads));
        if op.kv_heads > 1 {
            self.slices.cache(&mut self.graphs, op.cache.index(), op.kv_heads, &kv_heads);
        }
        self.each(|chip| {
            let [query, out, softmax] =
                [op.query, op.out, op.softmax].map(|view| part(view, &parts(view), chip));
            SparseAttention {
                query,
                entry: part(op.entry, &entries, chip),
                out,
                softmax,
                kv_heads: kv_heads.of(chip).len() as u32,
                sinks: sinks.unwrap_or(WeightId::NONE),
                ..op
            }
        });
        self.split(op.out, parts(op.out))
    }

    /// By groups.
    fn concatenate(&mut self, op: Concatenate) -> Option<()> {
        let groups = Partition::covering(op.groups, self.chips());
        let parts = |view: View| groups.times(view.width / op.groups);
        [op.first, op.second].into_iter().for_each(|view| self.need(view, &parts(view)));
        self.each(|chip| {
            let [first, second, out] =
                [op.first, op.second, op.out].map(|view| part(view, &parts(view), chip));
            Concatenate { first, second, out, groups: groups.of(chip).len() as u32 }
        });
        self.split(op.out, parts(op.out))
    }

    /// Each chip fills the choice slots of its own experts, and leaves the others zero.
    fn experts(&mut self, op: &Op) -> Option<()> {
        let (segments, stack) = match *op {
            Op::Announce(Announce { segments, stack })
            | Op::ExpertMatMul(ExpertMatMul { segments, stack, .. })
            | Op::ExpertMatMulKn(ExpertMatMulKn { segments, stack, .. })
            | Op::ExpertBias(ExpertBias { segments, stack, .. }) => (segments, Some(stack)),
            Op::Dispatch(Dispatch { segments, .. })
            | Op::ExpertScale(ExpertScale { segments, .. })
            | Op::ExpertGate(ExpertGate { segments, .. }) => (segments, None),
            _ => return None,
        };
        let parts = Partition::disjoint(segments.experts, self.chips());
        let stack = stack.map_or(WeightId::NONE, |stack| self.cut(stack, Axis::Matrices, &parts));
        if let Op::Dispatch(op) = op {
            self.shardings.need_whole(&mut self.graphs, op.input);
        }
        for (chip, graph) in self.graphs.iter_mut().enumerate() {
            let first = segments.first + parts.of(chip).start;
            let experts = parts.of(chip).len() as u32;
            let segments = Segments { first, experts, ..segments };
            graph.ops.extend((experts > 0).then(|| match *op {
                Op::ExpertMatMul(op) => ExpertMatMul { segments, stack, ..op }.into(),
                Op::ExpertMatMulKn(op) => ExpertMatMulKn { segments, stack, ..op }.into(),
                Op::ExpertBias(op) => ExpertBias { segments, stack, ..op }.into(),
                Op::ExpertScale(op) => ExpertScale { segments, ..op }.into(),
                Op::Dispatch(op) => Dispatch { segments, ..op }.into(),
                Op::ExpertGate(op) => ExpertGate { segments, ..op }.into(),
                _ => Op::from(Announce { segments, stack }),
            }));
        }
        match op {
            Op::ExpertMatMul(op) => self.sum(op.out, &parts, 1),
            Op::ExpertMatMulKn(op) => self.sum(op.out, &parts, 1),
            _ => Some(()),
        }
    }

    /// An operation on single columns or heads runs on the shards as they are.
    fn columnwise(&mut self, op: &Op) -> Option<()> {
        let (values, input, unit) = match *op {
            Op::Normalize(op) => {
                (op.values, None, self.whole.weights[op.norm.weight.index()].columns)
            }
            Op::Rope(op) => (op.values, None, op.head_dim),
            Op::RopeTail(op) => (op.rope.values, None, op.rope.head_dim),
            Op::Clamp(op) => (op.values, None, 1),
            Op::ScaleByPosition(op) => (op.values, None, 1),
            Op::Activate(op) => (op.values, None, 1),
            Op::UnweightedNorm(op) => (op.values, None, op.group),
            Op::SoftCap(op) => (op.values, None, 1),
            Op::Combine(op) => (op.out, Some(op.input), 1),
            Op::AddBias(op) if self.whole.weights[op.bias.index()].ty.is_float() => {
                (op.values, None, 1)
            }
            _ => return None,
        };
        let parts = self.shardings.split_of(values).or_else(|| self.shardings.split_of(input?))?;
        parts.is_in_units_of(unit).then_some(())?;
        input.into_iter().chain([values]).for_each(|view| self.need(view, &parts));
        let bias = match op {
            Op::AddBias(op) => self.cut(op.bias, Axis::Columns, &parts),
            _ => WeightId::NONE,
        };
        self.each(|chip| {
            let values = part(values, &parts, chip);
            match *op {
                Op::Normalize(op) => Normalize { values, ..op }.into(),
                Op::Rope(op) => Rope { values, ..op }.into(),
                Op::RopeTail(op) => RopeTail { rope: Rope { values, ..op.rope } }.into(),
                Op::Clamp(op) => Clamp { values, ..op }.into(),
                Op::ScaleByPosition(op) => ScaleByPosition { values, ..op }.into(),
                Op::Activate(op) => Activate { values, ..op }.into(),
                Op::UnweightedNorm(op) => UnweightedNorm { values, ..op }.into(),
                Op::SoftCap(op) => SoftCap { values, ..op }.into(),
                Op::Combine(op) => {
                    Combine { input: part(op.input, &parts, chip), out: values, ..op }.into()
                }
                _ => Op::from(AddBias { values, bias }),
            }
        });
        self.split(values, parts)
    }

    fn chips(&self) -> u32 {
        self.graphs.len() as u32
    }

    fn rows(&self, id: WeightId) -> Partition {
        let weight = &self.whole.weights[id.index()];
        Partition::rows(weight.rows, weight.ty.rows_per_scale() as u32, self.chips())
    }

    fn cut(&mut self, id: WeightId, axis: Axis, parts: &Partition) -> WeightId {
        self.slices.weight(&mut self.graphs, id, &self.whole.weights[id.index()], axis, parts)
    }

    fn need(&mut self, view: View, parts: &Partition) {
        self.shardings.need_parts(&mut self.graphs, view, parts);
    }

    fn need_operands(&mut self, demands: &Demands) {
        for operand in &demands.operands {
            self.shardings.need_whole(&mut self.graphs, operand.view);
        }
    }

    fn each<O: Into<Op>>(&mut self, op: impl Fn(usize) -> O) {
        self.graphs
            .iter_mut()
            .enumerate()
            .for_each(|(chip, graph)| graph.ops.push(op(chip).into()));
    }

    fn split(&mut self, view: View, parts: Partition) -> Option<()> {
        self.shardings.set(view, Sharding::Split(parts));
        Some(())
    }

    /// The chips with some of `parts` each have a term.
    fn sum(&mut self, view: View, parts: &Partition, terms: u32) -> Option<()> {
        let shard_widths = parts.shard_widths().map(|part| if part > 0 { view.width } else { 0 });
        self.shardings.set(view, Sharding::PartialSum { shard_widths, terms });
        Some(())
    }
}

fn heads(op: &Attention, chips: u32) -> [Partition; 2] {
    Partition::heads(op.query.width / op.head_dim, op.key.width / op.head_dim, chips)
}
