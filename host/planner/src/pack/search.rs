//! Depth-first search with random restarts for a packing under a given capacity.
//!
//! Each decision takes one section of a valley and says which item lies on its floor, or that none
//! does, so no packing is reached twice. The section is the one likeliest to fail: it has little
//! slack and few candidates, and has overflowed before. An early mistake can take for ever to undo,
//! so an attempt soon gives up, and the next one ranks the items differently.

use std::ops::Range;

use super::block::Block;
use super::skyline::Skyline;
use super::valleys::Valleys;

/// The decisions of the shortest attempt, for each item.
const DECISIONS_PER_ITEM: usize = 3;
/// The share of a section's failures that the next attempt remembers.
const FAILURE_DECAY: f64 = 0.7;

/// What makes an item worth trying first. No one heuristic suits every problem.
#[derive(Clone, Copy)]
struct Heuristic {
    /// The weights of the logarithms of its live range and its size.
    live_range: f64,
    size: f64,
    /// The weight of the fullest section that it crosses.
    crowding: f64,
}

const HEURISTICS: [Heuristic; 3] = [
    Heuristic { live_range: 1.0, size: 1.0, crowding: 0.0 },
    Heuristic { live_range: 2.0, size: 0.1, crowding: 0.0 },
    Heuristic { live_range: 1.0, size: 0.5, crowding: 30.0 },
];
/// What an item gains for each edge that it lines up with the valley's.
const TIDINESS: [f64; 3] = [0.0, 1.0, 4.0];
/// The most that noise adds to a rank.
const NOISE: f64 = 0.5;

enum Choice {
    Place(usize),
    LeaveGap(usize),
}

struct Decision {
    /// The state in which it was met.
    savepoint: usize,
    /// The best is last.
    untried: Vec<Choice>,
}

pub(super) struct Search<'a> {
    blocks: &'a [Block],
    skyline: Skyline,
    valleys: Valleys,
    /// For each section.
    failures: Vec<f64>,
    /// For each item, in this attempt.
    ranks: Vec<f64>,
    tidiness: f64,
    attempts: u32,
    /// The state of a xorshift generator.
    random_state: u64,
}

impl<'a> Search<'a> {
    pub fn new(blocks: &'a [Block]) -> Self {
        let skyline = Skyline::new(blocks);
        let failures = vec![0.0; skyline.sections.len()];
        let random_state = 0x9e37_79b9_7f4a_7c15;
        Self {
            blocks,
            valleys: Valleys::new(skyline.sections.len()),
            skyline,
            failures,
            ranks: Vec::new(),
            tidiness: 0.0,
            attempts: 0,
            random_state,
        }
    }

    /// Offsets under `capacity`, which is at least the lower bound, if this attempt finds any.
    pub fn attempt(&mut self, capacity: u64) -> Option<Vec<u64>> {
        self.restart(capacity);
        // One attempt in 4 is twice as long, one in 16 four times, and so on.
        let mut decisions_left =
            (DECISIONS_PER_ITEM * self.blocks.len()) << (self.attempts.trailing_zeros() / 2);
        let mut decisions = Vec::new();
        while let Some(decision) = self.next_decision(capacity) {
            decisions_left = decisions_left.checked_sub(1)?;
            decisions.push(decision);
            while !self.choose(decisions.last_mut()?, capacity) {
                decisions.pop();
            }
        }
        Some(self.skyline.items.iter().map(|item| item.lowest).collect())
    }

    fn restart(&mut self, capacity: u64) {
        self.skyline.rewind(0);
        self.attempts += 1;
        self.failures.iter_mut().for_each(|failures| *failures *= FAILURE_DECAY);
        // Each one's ease depends on its failures and on the capacity.
        self.skyline.changed = (0..self.failures.len()).collect();
        let heuristic = self.pick(&HEURISTICS);
        let tidiness = self.pick(&TIDINESS);
        let blocks = self.blocks.iter().enumerate();
        let rank = |(index, Block { live_range, bytes }): (usize, &Block)| {
            let crossed = &self.skyline.sections[self.skyline.items[index].sections.clone()];
            let fullest = crossed.iter().map(|section| section.waiting_bytes).max().unwrap_or(0);
            heuristic.live_range * libm::log(live_range.len() as f64)
                + heuristic.size * libm::log(*bytes as f64)
                + heuristic.crowding * fullest as f64 / capacity as f64
                + NOISE * self.random()
        };
        self.ranks = blocks.map(rank).collect();
        self.tidiness = tidiness;
    }

    /// `None` once every item is placed.
    fn next_decision(&mut self, capacity: u64) -> Option<Decision> {
        let changed = std::mem::take(&mut self.skyline.changed);
        let sections = &self.skyline.sections;
        let slack = |section: usize| sections[section].slack(capacity).unwrap_or(0);
        let ease = |section: usize| {
            let choices = sections[section].candidates + u32::from(slack(section) > 0);
            let room = slack(section) as f64 / capacity as f64 + 0.01;
            room * f64::from(choices) / (1.0 + self.failures[section])
        };
        self.valleys.update(changed, |section| (sections[section].floor, ease(section)));
        let (section, valley) = self.valleys.tightest()?;

        let mut items: Vec<_> = self.skyline.candidates(section).collect();
        items.sort_by(|&a, &b| self.score(a, &valley).total_cmp(&self.score(b, &valley)));
        // Of two items with the same shape, either can stand for the other.
        items.dedup_by_key(|&mut index| {
            let item = &self.skyline.items[index];
            (item.sections.clone(), item.bytes)
        });
        let gap = (slack(section) > 0).then_some(Choice::LeaveGap(section));
        let untried = gap.into_iter().chain(items.into_iter().map(Choice::Place)).collect();
        Some(Decision { savepoint: self.skyline.savepoint(), untried })
    }

    /// An item that meets a wall leaves no sliver there, and one that is level with it no ledge.
    fn score(&self, index: usize, valley: &Range<usize>) -> f64 {
        let item = &self.skyline.items[index];
        let overlaps = [item.sections.start == valley.start, item.sections.end == valley.end];
        let walls =
            self.skyline.walls(valley).into_iter().zip(overlaps).filter(|(_, overlaps)| *overlaps);
        let edges = walls.map(|(wall, _)| if wall == item.lowest + item.bytes { 2.0 } else { 1.0 });
        self.ranks[index] + self.tidiness * edges.sum::<f64>()
    }

    /// Makes the best untried choice after which every section still fits, if there is one.
    fn choose(&mut self, decision: &mut Decision, capacity: u64) -> bool {
        while let Some(choice) = decision.untried.pop() {
            self.skyline.rewind(decision.savepoint);
            let changed = match choice {
                Choice::Place(item) => Some(self.skyline.place(item)),
                Choice::LeaveGap(section) => self.skyline.leave_gap(section),
            };
            match changed.map(|changed| self.skyline.settle(changed, capacity)) {
                Some(Ok(())) => return true,
                Some(Err(section)) => {
                    self.failures[section] += 1.0;
                    self.skyline.changed.push(section);
                }
                None => {}
            }
        }
        false
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[(self.random() * options.len() as f64) as usize]
    }

    /// From 0 up to 1.
    fn random(&mut self) -> f64 {
        self.random_state ^= self.random_state << 13;
        self.random_state ^= self.random_state >> 7;
        self.random_state ^= self.random_state << 17;
        (self.random_state >> 11) as f64 / (1u64 << 53) as f64
    }
}
