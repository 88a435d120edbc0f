//! Shards weights and KV caches, and keeps the record of the slices from which the manifest is
//! written.

use std::collections::{BTreeMap, HashMap};

use forebay_shared::plan::{Collective, CollectiveKind, NameId, Slice, TpManifest};
use forebay_shared::program::{CollectiveOp, Op};

use super::partition::Partition;
use crate::graph::{Graph, Location, Stored, Weight, WeightId};

/// The outermost axis of a weight as the checkpoint stores it, which is the only one ever cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Axis {
    /// Of a stack.
    Matrices,
    Rows,
    /// Of a vector of floats.
    Columns,
}

/// The cuts of one whole tensor, by where each of the weights that it is made of starts.
type Cuts = BTreeMap<u64, (u32, Partition)>;

#[derive(Debug, Default)]
pub(super) struct Slices {
    made: HashMap<(WeightId, Partition), WeightId>,
    tensors: BTreeMap<String, Cuts>,
}

/// The name of one chip's part of a tensor.
fn on_chip(name: &str, chip: usize) -> String {
    format!("{name}@{chip}")
}

impl Slices {
    /// Adds each chip's part of a weight to its graph, under one id.
    pub fn weight(
        &mut self,
        graphs: &mut [Graph],
        id: WeightId,
        whole: &Weight,
        axis: Axis,
        parts: &Partition,
    ) -> WeightId {
        *self.made.entry((id, parts.clone())).or_insert_with(|| {
            // A part of a fused tensor is named `tensor[part]`.
            let source = whole.name.split_once('[').map_or(&*whole.name, |(tensor, _)| tensor);
            let (start, length) = match axis {
                Axis::Matrices => (0, whole.matrices.len() as u32),
                Axis::Rows => (whole.matrices[0].data.offset, whole.rows),
                Axis::Columns => (whole.matrices[0].data.offset, whole.columns),
            };
            let cuts = self.tensors.entry(source.to_owned()).or_default();
            cuts.insert(start, (length, parts.clone()));
            for (chip, graph) in graphs.iter_mut().enumerate() {
                graph.weights.push(cut(whole, on_chip(source, chip), axis, parts.of(chip)));
            }
            WeightId(graphs[0].weights.len() as u32 - 1)
        })
    }

    /// Gives each chip the pages of its own heads in a KV cache of `heads`.
    pub fn cache(&mut self, graphs: &mut [Graph], set: usize, heads: u32, parts: &Partition) {
        let source = graphs[0].page_sets[set].name.clone();
        for (chip, graph) in graphs.iter_mut().enumerate() {
            let set = &mut graph.page_sets[set];
            set.name = on_chip(&source, chip);
            set.page_bytes = set.page_bytes / heads * parts.of(chip).len() as u32;
        }
        self.tensors.insert(source, Cuts::from([(0, (heads, parts.clone()))]));
    }

    /// `first_statements` are the numbers of each graph's first operation.
    pub fn write(
        &self,
        graphs: &[Graph],
        first_statements: &[u32],
        name: &mut impl FnMut(&str) -> NameId,
        manifest: &mut TpManifest,
    ) {
        for (whole, cuts) in &self.tensors {
            let source = name(whole);
            for chip in 0..graphs.len() {
                let mut length = 0;
                let mut ranges = Vec::new();
                for (count, parts) in cuts.values() {
                    let run = parts.of(chip);
                    ranges.push(length + u64::from(run.start)..length + u64::from(run.end));
                    length += u64::from(*count);
                }
                ranges.retain(|range| !range.is_empty());
                if !ranges.is_empty() {
                    let tensor = name(&on_chip(whole, chip));
                    manifest.place(tensor, chip as u32);
                    manifest.slices.push(Slice { tensor, source, axis: 0, length, ranges });
                }
            }
        }

        let exchanges = |graph: &'_ Graph, first: u32| {
            let numbered = (first..).zip(&graph.ops);
            let found = numbered.filter(|(_, op)| matches!(op, Op::Exchange(_)));
            found.map(|(statement, _)| statement).collect::<Vec<_>>()
        };
        let statements: Vec<_> = graphs
            .iter()
            .zip(first_statements)
            .map(|(graph, &first)| exchanges(graph, first))
            .collect();
        let ops = graphs[0].ops.iter().filter_map(|op| match op {
            Op::Exchange(op) => Some(op),
            _ => None,
        });
        for (index, op) in ops.enumerate() {
            let whole = &graphs[0].values[op.values.buffer.index()].name;
            let givers = (0..graphs.len()).filter(|&chip| op.widths[chip] > 0);
            let mut partial = |chip| {
                let partial = name(&on_chip(whole, chip));
                manifest.place(partial, chip as u32);
                partial
            };
            let partials: Vec<_> = givers.map(&mut partial).collect();
            let kind = match op.fold {
                _ if partials.len() == 1 => CollectiveKind::Broadcast,
                CollectiveOp::ALL_GATHER => CollectiveKind::AllGather,
                _ => CollectiveKind::AllReduce,
            };
            let statements = statements.iter().map(|of_chip| of_chip[index]).collect();
            manifest.collectives.push(Collective {
                kind,
                result: name(whole),
                partials,
                statements,
            });
        }
    }
}

fn cut(whole: &Weight, name: String, axis: Axis, run: std::ops::Range<u32>) -> Weight {
    let first = run.start as usize;
    let count = run.len() as u32;
    let Weight { ty, rows, columns, .. } = *whole;
    let skip = |at: Location, bytes: u64| Location { offset: at.offset + bytes, ..at };
    let from = |data_bytes: u64, scale_bytes: u64| {
        let Stored { data, scales, scale_phase } = whole.matrices[0];
        vec![Stored {
            data: skip(data, data_bytes),
            scales: scales.map(|at| skip(at, scale_bytes)),
            scale_phase,
        }]
    };
    let (rows, columns, matrices) = match axis {
        Axis::Matrices => (rows, columns, whole.matrices[first..run.end as usize].to_vec()),
        Axis::Rows => {
            let scales = ty.scale_span(first..first, columns as usize).start;
            (count, columns, from(first as u64 * whole.row_bytes(), scales))
        }
        Axis::Columns => (rows, count, from(ty.row_bytes(first) as u64, 0)),
    };
    Weight { name, ty, rows, columns, matrices }
}
