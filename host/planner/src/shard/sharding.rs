//! Tracks which values are sharded, and inserts an all-gather or an all-reduce before an operation
//! that needs more of one.

use forebay_shared::device::MAX_CHIPS;
use forebay_shared::program::{CollectiveOp, Exchange};

use super::partition::Partition;
use crate::graph::{Graph, View};

#[derive(Clone, Debug)]
pub(super) enum Sharding {
    /// Each chip has these columns.
    Split(Partition),
    /// The value is the sum over the chips that have a width. At most `terms` of them give any one
    /// element something other than zero.
    PartialSum { shard_widths: [u32; MAX_CHIPS], terms: u32 },
}

/// For each buffer, its views that are sharded. They never overlap.
#[derive(Debug)]
pub(super) struct Shardings(Vec<Vec<(View, Sharding)>>);

impl Shardings {
    pub fn new(buffers: usize) -> Self {
        Self(vec![Vec::new(); buffers])
    }

    pub fn of(&self, view: View) -> Option<&Sharding> {
        let found = self.0[view.buffer.index()].iter().find(|(sharding, _)| *sharding == view);
        found.map(|(_, sharding)| sharding)
    }

    pub fn split_of(&self, view: View) -> Option<Partition> {
        match self.of(view)? {
            Sharding::Split(parts) => Some(parts.clone()),
            Sharding::PartialSum { .. } => None,
        }
    }

    /// Notes what an operation has left in a view that is whole, or was sharded as one.
    pub fn set(&mut self, view: View, sharding: Sharding) {
        let shardings = &mut self.0[view.buffer.index()];
        shardings.retain(|(other, _)| *other != view);
        shardings.push((view, sharding));
    }

    /// Ensures that each chip has its part of `view`.
    pub fn need_parts(&mut self, graphs: &mut [Graph], view: View, parts: &Partition) {
        if !self.split_of(view).is_some_and(|held| held.covers(parts)) {
            self.need_whole(graphs, view);
        }
    }

    /// Ensures that every chip has all of `view`.
    pub fn need_whole(&mut self, graphs: &mut [Graph], view: View) {
        let overlaps = |(other, _): &mut (View, Sharding)| {
            view.column < other.column + other.width && other.column < view.column + view.width
        };
        for (values, sharding) in self.0[view.buffer.index()].extract_if(.., overlaps) {
            let (collective, shard_widths) = match sharding {
                Sharding::Split(parts) => {
                    (CollectiveOp::ALL_GATHER, parts.without_repeats().shard_widths())
                }
                Sharding::PartialSum { shard_widths, .. } => {
                    (CollectiveOp::ALL_REDUCE, shard_widths)
                }
            };
            let exchange = Exchange { values, fold: collective, widths: shard_widths };
            graphs.iter_mut().for_each(|graph| graph.ops.push(exchange.into()));
        }
    }
}
