//! Rewrites a graph for cache-aware routing, which prefers the experts that are cached.

use std::collections::BTreeMap;

use forebay_shared::program::{
    BufferId, CacheAwareRoute, Choice, ModelledExpert, Op, PageSetId, Route, Rows, WeightId,
};

use super::ir::{Graph, PageSet, PageSetKind, Weight};

/// The settings of cache-aware routing. With a sequence's tokens, they decide its choices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preference {
    /// The bonus of a cached expert, in standard deviations of the row's scores.
    pub strength: f32,
    /// The experts of each layer that the model of the cache holds.
    pub capacity: u32,
}

impl Preference {
    /// That of a graph's or a program's operations, if they have one.
    pub fn of(ops: impl IntoIterator<Item = Op>) -> Option<Self> {
        ops.into_iter().find_map(|op| match op {
            Op::CacheAwareRoute(op) => Some(Self { strength: op.strength, capacity: op.capacity }),
            _ => None,
        })
    }
}

impl Graph {
    /// The experts of a layer whose choice a preference can change, if there is such a layer.
    pub fn preferable_experts(&self) -> Option<u32> {
        self.ops.iter().filter_map(|op| Some(self.preferable(op)?.logits.width)).max()
    }

    /// The experts of each layer that fit in `bytes` beside all other weights, to the nearest one.
    pub fn experts_within(&self, bytes: u64) -> u32 {
        let stacks = self.ops.iter().filter_map(|op| match op {
            Op::ExpertMatMul(op) => Some(&self.weights[op.stack.index()]),
            _ => None,
        });
        let routed: u64 = stacks.map(Weight::bytes).sum();
        let others = self.weights.iter().map(Weight::bytes).sum::<u64>().saturating_sub(routed);
        let share = bytes.saturating_sub(others) as f64 / routed.max(1) as f64;
        (share.min(1.0) * f64::from(self.preferable_experts().unwrap_or(0))).round() as u32
    }

    /// Gives each such layer a model of the cache, which its router and its prefetch share.
    pub fn prefer_cached_experts(&mut self, Preference { strength, capacity }: Preference) {
        let announced = self.ops.iter().filter_map(|op| match op {
            Op::Announce(op) => Some((op.segments.routes.buffer, op.stack)),
            _ => None,
        });
        let layer_of: BTreeMap<BufferId, WeightId> = announced.collect();
        let routes = self.ops.iter().filter_map(|op| self.preferable(op));
        let mut states = BTreeMap::new();
        for route in routes.collect::<Vec<_>>() {
            let Some(&layer) = layer_of.get(&route.out.buffer) else { continue };
            states.insert(layer, PageSetId(self.page_sets.len() as u32));
            self.page_sets.push(PageSet {
                name: format!("{}.cache_model", self.values[route.out.buffer.index()].name),
                page_bytes: route.logits.width * size_of::<ModelledExpert>() as u32,
                kind: PageSetKind::Recurrent,
            });
        }
        for op in &mut self.ops {
            if let Op::Route(route) = *op
                && let Some(&state) = layer_of.get(&route.out.buffer).and_then(|it| states.get(it))
            {
                *op = CacheAwareRoute { route, state, strength, capacity }.into();
            }
        }
    }

    /// A router after the last attention sees only the rows that want logits. Its model of the
    /// cache would depend on which those were, so it stays exact.
    fn preferable(&self, op: &Op) -> Option<Route> {
        let Op::Route(route) = *op else { return None };
        let top_k = (route.out.width / Choice::WORDS) as usize;
        let sees_every_token = self.values[route.logits.buffer.index()].rows == Rows::STEP;
        (sees_every_token && top_k > CacheAwareRoute::KEPT).then_some(route)
    }
}
