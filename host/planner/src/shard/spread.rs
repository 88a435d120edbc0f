//! Tracks which values no chip has whole, and puts an exchange before whatever needs more of one.

use forebay_shared::device::MAX_CHIPS;
use forebay_shared::program::{Exchange, Fold};

use super::parts::Parts;
use crate::graph::{Graph, View};

#[derive(Clone, Debug)]
pub(super) enum Spread {
    /// Each chip has these columns.
    Split(Parts),
    /// The value is the sum over the chips that have a width. At most `terms` of them give any one
    /// element something other than zero.
    Summed { widths: [u32; MAX_CHIPS], terms: u32 },
}

/// For each buffer, its views that are spread. They never overlap.
#[derive(Debug)]
pub(super) struct Spreads(Vec<Vec<(View, Spread)>>);

impl Spreads {
    pub fn new(buffers: usize) -> Self {
        Self(vec![Vec::new(); buffers])
    }

    pub fn of(&self, view: View) -> Option<&Spread> {
        let found = self.0[view.buffer.index()].iter().find(|(spread, _)| *spread == view);
        found.map(|(_, spread)| spread)
    }

    pub fn split_of(&self, view: View) -> Option<Parts> {
        match self.of(view)? {
            Spread::Split(parts) => Some(parts.clone()),
            Spread::Summed { .. } => None,
        }
    }

    /// Notes what an operation has left in a view that is whole, or was spread as one.
    pub fn set(&mut self, view: View, spread: Spread) {
        let spreads = &mut self.0[view.buffer.index()];
        spreads.retain(|(other, _)| *other != view);
        spreads.push((view, spread));
    }

    /// Sees to it that each chip has its part of `view`.
    pub fn need_parts(&mut self, graphs: &mut [Graph], view: View, parts: &Parts) {
        if !self.split_of(view).is_some_and(|held| held.covers(parts)) {
            self.need_whole(graphs, view);
        }
    }

    /// Sees to it that every chip has all of `view`.
    pub fn need_whole(&mut self, graphs: &mut [Graph], view: View) {
        let overlaps = |(other, _): &mut (View, Spread)| {
            view.column < other.column + other.width && other.column < view.column + view.width
        };
        for (values, spread) in self.0[view.buffer.index()].extract_if(.., overlaps) {
            let (fold, widths) = match spread {
                Spread::Split(parts) => (Fold::JOIN, parts.without_repeats().widths()),
                Spread::Summed { widths, .. } => (Fold::SUM, widths),
            };
            let exchange = Exchange { values, fold, widths };
            graphs.iter_mut().for_each(|graph| graph.ops.push(exchange.into()));
        }
    }
}
