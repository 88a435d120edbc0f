//! A segment tree over a skyline's sections, which finds the most constrained section of any valley.
//!
//! A *valley* is a run of level floor that has higher ground on both sides. An item that can lie on
//! its floor lies wholly inside it. A decision changes few sections, so only those are looked at again.

use std::ops::Range;

use super::effort;
use super::skyline::FINISHED;

/// More would make an update slower, and fewer the tree larger.
const SECTIONS_PER_LEAF: usize = 8;

/// Neighbouring sections with one floor.
#[derive(Clone, Copy)]
struct Run {
    start: usize,
    end: usize,
    floor: u64,
    /// No neighbour seen so far is lower.
    is_valley: bool,
    /// Its first section with the least ease.
    tightest: usize,
    ease: f64,
}

impl Run {
    fn tighter(self, other: Self) -> Self {
        let order = self.ease.total_cmp(&other.ease).then(self.tightest.cmp(&other.tightest));
        if order.is_le() { self } else { other }
    }
}

/// A range of sections. The runs at its ends may go on beyond it, and may be one run.
#[derive(Clone, Copy)]
struct Summary {
    first: Run,
    last: Run,
    /// The tightest valley between them.
    inner: Option<Run>,
}

impl Summary {
    fn of_section(section: usize, floor: u64, ease: f64) -> Self {
        let is_valley = floor != FINISHED;
        let run =
            Run { start: section, end: section + 1, floor, is_valley, tightest: section, ease };
        Self { first: run, last: run, inner: None }
    }

    fn join(self, next: Self) -> Self {
        let mut left = self.last;
        let mut right = next.first;
        if left.floor == right.floor {
            let is_valley = left.is_valley && right.is_valley;
            left = Run { start: left.start, end: right.end, is_valley, ..left.tighter(right) };
            right = left;
        } else {
            left.is_valley &= left.floor < right.floor;
            right.is_valley &= right.floor < left.floor;
        }
        let first = if left.start == self.first.start { left } else { self.first };
        let last = if right.end == next.last.end { right } else { next.last };
        let mut inner = self.inner;
        for run in [next.inner, Some(left), Some(right)] {
            if let Some(run) = run
                && run.is_valley
                && first.start < run.start
                && run.end < last.end
            {
                inner = Some(inner.map_or(run, |best| best.tighter(run)));
            }
        }
        Self { first, last, inner }
    }
}

pub(super) struct Valleys {
    sections: usize,
    /// Node `n` has the children `2n` and `2n + 1`, and the second half are the leaves.
    nodes: Vec<Option<Summary>>,
}

impl Valleys {
    /// Knows no section until it is updated.
    pub fn new(sections: usize) -> Self {
        let leaves = sections.div_ceil(SECTIONS_PER_LEAF).next_power_of_two();
        Self { sections, nodes: vec![None; 2 * leaves] }
    }

    /// Reads the `changed` sections again. `floor_and_ease` describes any section.
    pub fn update(
        &mut self,
        mut changed: Vec<usize>,
        floor_and_ease: impl Fn(usize) -> (u64, f64),
    ) {
        let leaves = self.nodes.len() / 2;
        changed.iter_mut().for_each(|it| *it = leaves + *it / SECTIONS_PER_LEAF);
        changed.sort_unstable();
        changed.dedup();
        for &leaf in &changed {
            let start = (leaf - leaves) * SECTIONS_PER_LEAF;
            let summaries = (start..self.sections.min(start + SECTIONS_PER_LEAF)).map(|section| {
                let (floor, ease) = floor_and_ease(section);
                Summary::of_section(section, floor, ease)
            });
            self.nodes[leaf] = summaries.reduce(Summary::join);
            effort::count(SECTIONS_PER_LEAF);
        }
        for _ in 0..leaves.ilog2() {
            changed.iter_mut().for_each(|node| *node /= 2);
            changed.dedup();
            for &node in &changed {
                self.nodes[node] = match (self.nodes[2 * node], self.nodes[2 * node + 1]) {
                    (Some(left), Some(right)) => Some(left.join(right)),
                    (left, _) => left,
                };
            }
            effort::count(changed.len());
        }
    }

    /// The first section of a valley that has the least ease, and that valley.
    pub fn tightest(&self) -> Option<(usize, Range<usize>)> {
        let Summary { first, last, inner } = self.nodes[1]?;
        let valleys = [first, last].into_iter().chain(inner).filter(|run| run.is_valley);
        valleys.reduce(Run::tighter).map(|run| (run.tightest, run.start..run.end))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// By the definition, one section at a time.
    fn tightest(sections: &[(u64, f64)]) -> Option<(usize, Range<usize>)> {
        let floor = |at: usize| sections.get(at).map_or(FINISHED, |it| it.0);
        let in_valleys = (0..sections.len()).filter_map(|at| {
            let start = (0..=at).rev().take_while(|&it| floor(it) == floor(at)).last()?;
            let end = (at..sections.len()).take_while(|&it| floor(it) == floor(at)).last()? + 1;
            (floor(start.wrapping_sub(1)).min(floor(end)) > floor(at)).then_some((at, start..end))
        });
        in_valleys.min_by(|a, b| sections[a.0].1.total_cmp(&sections[b.0].1))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_tree_agrees_with_a_scan_after_every_change(
            count in 1..70usize,
            changes in prop::collection::vec((0..70usize, 1..20usize, 0..4usize, 0..4u8), 1..40),
        ) {
            let mut sections = vec![(0, 9.0); count];
            let mut valleys = Valleys::new(count);
            valleys.update((0..count).collect(), |at| sections[at]);
            for (start, length, floor, ease) in changes {
                let changed = start % count..count.min(start % count + length);
                sections[changed.clone()].fill(([0, 1, 2, FINISHED][floor], 4.0));
                sections[changed.start.midpoint(changed.end)].1 = ease.into();
                valleys.update(changed.collect(), |at| sections[at]);
                prop_assert_eq!(valleys.tightest(), tightest(&sections));
            }
        }
    }
}
