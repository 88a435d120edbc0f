//! The profile: where a board's time went, for each kind of operation in each layer.
//!
//! The firmware measures the time. The bytes and multiply-adds are counted here, from the plan and
//! the step's shape.

mod labels;
mod timeline;
mod work;

use std::collections::BTreeMap;
use std::ops::AddAssign;

pub(super) use self::labels::Labels;
pub use self::labels::Layer;
pub(super) use self::timeline::{TimedOp, Timeline};

/// What some operations took. Each wait is a part of `ticks`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct OpCost {
    /// How many operations ran.
    pub calls: u64,
    /// Their time, on the board's clock.
    #[serde(rename = "cycles")]
    pub ticks: u64,
    /// The wait for pages.
    #[serde(rename = "page_wait_cycles")]
    pub page_wait_ticks: u64,
    /// The wait for DMA, of the core that waited longest in each operation.
    #[serde(rename = "dma_wait_cycles")]
    pub dma_wait_ticks: u64,
    /// The same for the matrix engine.
    #[serde(rename = "engine_wait_cycles")]
    pub engine_wait_ticks: u64,
    /// The weights, state and activations that they touch, each counted once in an operation.
    pub bytes: u64,
    /// The weights among `bytes`.
    pub weight_bytes: u64,
    /// Those of GEMMs, attention, convolutions and recurrences.
    pub multiply_adds: u64,
}

impl OpCost {
    /// Of a sum over chips that ran side by side: their work adds up, and their time does not.
    fn per_chip(self, chips: u64) -> Self {
        Self {
            calls: self.calls.div_ceil(chips),
            ticks: self.ticks / chips,
            page_wait_ticks: self.page_wait_ticks / chips,
            dma_wait_ticks: self.dma_wait_ticks / chips,
            engine_wait_ticks: self.engine_wait_ticks / chips,
            ..self
        }
    }
}

impl AddAssign for OpCost {
    /// Saturates, since a board may report anything.
    fn add_assign(&mut self, other: Self) {
        for (sum, more) in [
            (&mut self.calls, other.calls),
            (&mut self.ticks, other.ticks),
            (&mut self.page_wait_ticks, other.page_wait_ticks),
            (&mut self.dma_wait_ticks, other.dma_wait_ticks),
            (&mut self.engine_wait_ticks, other.engine_wait_ticks),
            (&mut self.bytes, other.bytes),
            (&mut self.weight_bytes, other.weight_bytes),
            (&mut self.multiply_adds, other.multiply_adds),
        ] {
            *sum = sum.saturating_add(more);
        }
    }
}

/// The costs of some steps. Over several chips, work is their sum and time their mean.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    steps: u64,
    costs: BTreeMap<(Layer, &'static str), OpCost>,
}

impl Profile {
    /// The steps that it covers.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Of all operations.
    pub fn total(&self) -> OpCost {
        self.sum_by(|_, _| ()).remove(&()).unwrap_or_default()
    }

    /// For each kind of operation, by its name.
    pub fn by_operation(&self) -> BTreeMap<&'static str, OpCost> {
        self.sum_by(|_, kind| kind)
    }

    /// For each layer, in their order.
    pub fn by_layer(&self) -> BTreeMap<Layer, OpCost> {
        self.sum_by(|layer, _| layer)
    }

    /// Adds steps that ran before or after these.
    pub fn append(&mut self, other: Self) {
        self.steps += other.steps;
        for (key, cost) in other.costs {
            *self.costs.entry(key).or_default() += cost;
        }
    }

    /// Joins the profiles of the chips that ran the same steps.
    pub(super) fn of_chips(chips: impl ExactSizeIterator<Item = Self>) -> Self {
        let count = chips.len().max(1) as u64;
        let mut all = Self::default();
        chips.for_each(|chip| all.append(chip));
        all.steps /= count;
        all.costs.values_mut().for_each(|cost| *cost = cost.per_chip(count));
        all
    }

    pub(super) fn add_step(&mut self, ops: &[TimedOp<'_>]) {
        self.steps += 1;
        for op in ops {
            *self.costs.entry((op.label.layer, op.label.kind)).or_default() += op.cost;
        }
    }

    fn sum_by<K: Ord>(&self, key: impl Fn(Layer, &'static str) -> K) -> BTreeMap<K, OpCost> {
        let mut sums = BTreeMap::<K, OpCost>::new();
        for (&(layer, kind), &cost) in &self.costs {
            *sums.entry(key(layer, kind)).or_default() += cost;
        }
        sums
    }
}
