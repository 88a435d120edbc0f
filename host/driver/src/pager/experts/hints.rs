//! Learns which of a layer's prefetch hints are worth a read.
//!
//! A router that runs a layer early is nearly always right about its best experts, and often wrong
//! about its last. How often depends on the layer and the model. A wrong read delays a right one, so
//! a rank is prefetched only while its missing experts are mostly chosen.

use forebay_shared::program::PrefetchList;

const RANKS: usize = size_of::<PrefetchList>() / size_of::<u16>();
/// The weight of the newest outcome in a precision.
const LEARNING_RATE: f32 = 0.125;
const MIN_PRECISION: f32 = 0.5;

/// An expert that is not in the cache, and its place in a [`PrefetchList`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Hint {
    pub expert: usize,
    pub rank: usize,
}

/// One layer's hints.
#[derive(Debug)]
pub(super) struct Hints {
    /// For each rank, a moving average of whether its hint was chosen.
    precisions: [f32; RANKS],
    /// Those for the layer's next turn. Even one that is not read has an outcome to learn from.
    pending: Vec<Hint>,
}

impl Hints {
    pub fn new() -> Self {
        Self { precisions: [1.0; RANKS], pending: Vec::new() }
    }

    /// Takes the hints for the layer's next turn, and returns the experts that are worth a read.
    pub fn select(&mut self, hints: impl Iterator<Item = Hint>) -> impl Iterator<Item = usize> {
        self.pending.clear();
        self.pending.extend(hints);
        let is_trusted = |hint: &&Hint| self.precisions[hint.rank] >= MIN_PRECISION;
        self.pending.iter().filter(is_trusted).map(|hint| hint.expert)
    }

    /// The layer has chosen, and these of its experts were not in the cache.
    pub fn learn(&mut self, missing: &[usize]) {
        for Hint { expert, rank } in self.pending.drain(..) {
            let outcome = f32::from(missing.contains(&expert));
            self.precisions[rank] += LEARNING_RATE * (outcome - self.precisions[rank]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_dropped_while_it_is_wrong_and_returns_once_it_is_right() {
        let mut hints = Hints::new();
        let mut turn = |missing: &[usize]| {
            let offered = [(7, 0), (3, 5)].map(|(expert, rank)| Hint { expert, rank });
            let selected = Vec::from_iter(hints.select(offered.into_iter()));
            hints.learn(missing);
            selected
        };
        assert_eq!(turn(&[7]), [7, 3]);
        (0..20).for_each(|_| drop(turn(&[7])));
        assert_eq!(turn(&[3, 7]), [7]);
        (0..20).for_each(|_| drop(turn(&[3, 7])));
        assert_eq!(turn(&[3, 7]), [7, 3]);
    }
}
