//! Tensor and expert parallelism: shards a graph into one for each chip, joined by all-gather and
//! all-reduce, with the manifest that describes them.
//!
//! No sum is split between two chips. Matrices are cut by output rows, attention by heads and
//! experts by chip, so the logits have the same bits on any number of chips. Every chip keeps every
//! buffer, and fills its own columns of those that are sharded.

mod partition;
mod rules;
mod sharding;
mod slices;

use forebay_shared::plan::{NameId, TpManifest};
use forebay_shared::program::PageUse;

use self::partition::Partition;
use self::rules::Sharder;
use self::slices::Slices;
use super::error::PlanError;
use super::liveness::demands;
use crate::graph::{Graph, PageSetKind};

#[derive(Debug)]
pub(super) struct Sharded {
    /// Each has the whole graph's weights under their ids, and then its own slices. Their results
    /// are runs of the whole one's columns, which the host reads side by side.
    pub graphs: Vec<Graph>,
    slices: Slices,
}

impl Sharded {
    pub fn new(whole: &Graph, chips: u32) -> Result<Self, PlanError> {
        // The rules look ahead, and divide by sizes that only a checked operation is sure to have.
        let checked = whole.ops.iter().map(|op| demands(whole, op));
        let checked: Vec<_> = checked.collect::<Result<_, _>>()?;
        let mut sharder = Sharder::new(whole, chips);
        for (op, demands) in whole.ops.iter().zip(&checked) {
            sharder.add(op, demands);
        }
        let Sharder { mut graphs, slices, mut shardings, .. } = sharder;
        let results = shardings.split_of(whole.result).unwrap_or_else(|| {
            shardings.need_whole(&mut graphs, whole.result);
            Partition::only(0, whole.result.width, chips)
        });
        for (chip, graph) in graphs.iter_mut().enumerate() {
            let columns = results.without_repeats().of(chip);
            graph.result = whole.result.columns(columns.start, columns.len() as u32);
            forget_unused_weights(graph)?;
        }
        Ok(Self { graphs, slices })
    }

    /// `first_statements` are the numbers of each graph's first operation.
    pub fn describe(
        &self,
        first_statements: &[u32],
        name: &mut impl FnMut(&str) -> NameId,
        manifest: &mut TpManifest,
    ) {
        self.slices.write(&self.graphs, first_statements, name, manifest);
    }
}

fn forget_unused_weights(graph: &mut Graph) -> Result<(), PlanError> {
    let mut is_used = vec![false; graph.weights.len()];
    for op in &graph.ops {
        for used in demands(graph, op)?.pages {
            match used {
                PageUse::Weight(id, _) | PageUse::Experts(id, _) => is_used[id.index()] = true,
                PageUse::Set(id, _) => {
                    if let PageSetKind::Lookup { table, .. } = graph.page_sets[id.index()].kind {
                        is_used[table.index()] = true;
                    }
                }
            }
        }
    }
    let unused = graph.weights.iter_mut().zip(is_used).filter(|(_, is_used)| !is_used);
    unused.for_each(|(weight, _)| weight.matrices = Vec::new());
    Ok(())
}
