//! Rewrites a graph for cache-aware routing, which prefers the experts that are cached.

use std::collections::BTreeMap;

use forebay_shared::program::{
    BufferId, CacheAwareRoute, Choice, ModelledExpert, Op, PageSetId, Route, Rows, WeightId,
};

use super::ir::{Graph, PageSet, PageSetKind, Weight};

/// The strength rises over the first layers, one in this many, where a replacement costs most.
const RAMP_SHARE: usize = 5;

/// The settings of cache-aware routing. With a sequence's tokens, they decide its choices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preference {
    /// The routing weight that replacing a missing expert may lose, as a share of the mean weight.
    pub strength: f32,
    /// The experts of each layer that the model of the cache holds.
    pub capacity: u32,
}

impl Preference {
    /// That of a graph's or a program's operations, if they have one.
    pub fn of(ops: impl IntoIterator<Item = Op>) -> Option<Self> {
        let layers = ops.into_iter().filter_map(|op| match op {
            Op::CacheAwareRoute(op) => Some(Self { strength: op.strength, capacity: op.capacity }),
            _ => None,
        });
        layers.max_by(|a, b| a.strength.total_cmp(&b.strength))
    }
}

/// The share of the strength that a layer gets. The last always gets all of it.
fn ramp(layer: usize, layers: usize) -> f32 {
    ((layer + 1) as f32 / layers.div_ceil(RAMP_SHARE) as f32).min(1.0)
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
            Op::ExpertMatMulKn(op) => Some(&self.weights[op.stack.index()]),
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
        let layers: Vec<_> =
            routes.filter_map(|route| Some((*layer_of.get(&route.out.buffer)?, route))).collect();
        let mut settings = BTreeMap::new();
        for (depth, &(layer, route)) in layers.iter().enumerate() {
            let state = PageSetId(self.page_sets.len() as u32);
            settings.insert(layer, (state, strength * ramp(depth, layers.len())));
            self.page_sets.push(PageSet {
                name: format!("{}.cache_model", self.values[route.out.buffer.index()].name),
                page_bytes: route.logits.width * size_of::<ModelledExpert>() as u32,
                kind: PageSetKind::Recurrent,
            });
        }
        for op in &mut self.ops {
            if let Op::Route(route) = *op
                && let Some(layer) = layer_of.get(&route.out.buffer)
                && let Some(&(state, strength)) = settings.get(layer)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_strength_rises_over_the_first_fifth_of_the_layers_and_the_last_has_all() {
        assert_eq!([0, 1, 3, 4, 5].map(|layer| ramp(layer, 23)), [0.2, 0.4, 0.8, 1.0, 1.0]);
        assert!((1..100).all(|layers| ramp(layers - 1, layers) == 1.0));
    }
}
