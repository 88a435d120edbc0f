//! Looks for a packing under a given capacity, depth first, in many short attempts.
//!
//! Each decision takes one section of a valley and says which piece lies on its floor, or that none
//! does, so no packing is reached twice. The section is the one likeliest to fail: it has little
//! slack and few candidates, and has overflowed before. An early mistake can take for ever to undo,
//! so an attempt soon gives up, and the next one ranks the pieces differently.

use std::ops::Range;

use super::Block;
use super::skyline::Skyline;

/// The steps of the shortest attempt, for each piece.
const STEPS_PER_PIECE: usize = 3;
/// The share of a section's failures that the next attempt remembers.
const MEMORY: f64 = 0.7;

/// What makes a piece worth trying first. No one taste suits every problem.
#[derive(Clone, Copy)]
struct Taste {
    /// The weights of the logarithms of its life and its size.
    life: f64,
    size: f64,
    /// The weight of the fullest section that it crosses.
    crowding: f64,
}

const TASTES: [Taste; 3] = [
    Taste { life: 1.0, size: 1.0, crowding: 0.0 },
    Taste { life: 2.0, size: 0.1, crowding: 0.0 },
    Taste { life: 1.0, size: 0.5, crowding: 30.0 },
];
/// What a piece gains for each edge that it lines up with the valley's.
const TIDINESS: [f64; 3] = [0.0, 1.0, 4.0];
/// The most that chance adds to a rank.
const NOISE: f64 = 0.5;

enum Choice {
    Place(usize),
    LeaveGap(usize),
}

struct Decision {
    /// The state in which it was met.
    mark: usize,
    /// The best is last.
    untried: Vec<Choice>,
}

pub(super) struct Search<'a> {
    blocks: &'a [Block],
    skyline: Skyline,
    /// For each section.
    failures: Vec<f64>,
    /// For each piece, in this attempt.
    ranks: Vec<f64>,
    tidiness: f64,
    attempts: u32,
    /// The state of a xorshift generator.
    chance: u64,
}

impl<'a> Search<'a> {
    pub fn new(blocks: &'a [Block]) -> Self {
        let skyline = Skyline::new(blocks);
        let (failures, chance) = (vec![0.0; skyline.sections.len()], 0x9e37_79b9_7f4a_7c15);
        Self { blocks, skyline, failures, ranks: Vec::new(), tidiness: 0.0, attempts: 0, chance }
    }

    /// Offsets under `capacity`, which is at least the lower bound, if this attempt finds any.
    pub fn attempt(&mut self, capacity: u64) -> Option<Vec<u64>> {
        self.restart(capacity);
        // One attempt in 4 is twice as long, one in 16 four times, and so on.
        let mut steps =
            (STEPS_PER_PIECE * self.blocks.len()) << (self.attempts.trailing_zeros() / 2);
        let mut decisions = Vec::new();
        while let Some(decision) = self.next_decision(capacity) {
            steps = steps.checked_sub(1)?;
            decisions.push(decision);
            while !self.choose(decisions.last_mut()?, capacity) {
                decisions.pop();
            }
        }
        Some(self.skyline.pieces.iter().map(|piece| piece.lowest).collect())
    }

    fn restart(&mut self, capacity: u64) {
        self.skyline.rewind(0);
        self.attempts += 1;
        self.failures.iter_mut().for_each(|failures| *failures *= MEMORY);
        let (taste, tidiness) = (self.pick(&TASTES), self.pick(&TIDINESS));
        let blocks = self.blocks.iter().enumerate();
        let rank = |(index, Block { life, bytes }): (usize, &Block)| {
            let crossed = &self.skyline.sections[self.skyline.pieces[index].sections.clone()];
            let fullest = crossed.iter().map(|section| section.waiting_bytes).max().unwrap_or(0);
            taste.life * libm::log(life.len() as f64)
                + taste.size * libm::log(*bytes as f64)
                + taste.crowding * fullest as f64 / capacity as f64
                + NOISE * self.random()
        };
        (self.ranks, self.tidiness) = (blocks.map(rank).collect(), tidiness);
    }

    /// `None` once every piece is placed.
    fn next_decision(&self, capacity: u64) -> Option<Decision> {
        let slack = |section: usize| self.skyline.sections[section].slack(capacity).unwrap_or(0);
        let ease = |section: usize| {
            let choices = self.skyline.sections[section].candidates + u32::from(slack(section) > 0);
            let room = slack(section) as f64 / capacity as f64 + 0.01;
            room * f64::from(choices) / (1.0 + self.failures[section])
        };
        let (_, section, valley) = (self.skyline.valleys())
            .flat_map(|valley| valley.clone().map(move |section| (section, valley.clone())))
            .map(|(section, valley)| (ease(section), section, valley))
            .min_by(|a, b| a.0.total_cmp(&b.0))?;

        let mut pieces: Vec<_> = self.skyline.candidates(section).collect();
        pieces.sort_by(|&a, &b| self.appeal(a, &valley).total_cmp(&self.appeal(b, &valley)));
        // Of two pieces with the same shape, either can stand for the other.
        pieces.dedup_by_key(|&mut index| {
            let piece = &self.skyline.pieces[index];
            (piece.sections.clone(), piece.bytes)
        });
        let gap = (slack(section) > 0).then_some(Choice::LeaveGap(section));
        let untried = gap.into_iter().chain(pieces.into_iter().map(Choice::Place)).collect();
        Some(Decision { mark: self.skyline.mark(), untried })
    }

    /// A piece that meets a wall leaves no sliver there, and one that is level with it no step.
    fn appeal(&self, index: usize, valley: &Range<usize>) -> f64 {
        let piece = &self.skyline.pieces[index];
        let meets = [piece.sections.start == valley.start, piece.sections.end == valley.end];
        let walls = self.skyline.walls(valley).into_iter().zip(meets).filter(|(_, meets)| *meets);
        let edges =
            walls.map(|(wall, _)| if wall == piece.lowest + piece.bytes { 2.0 } else { 1.0 });
        self.ranks[index] + self.tidiness * edges.sum::<f64>()
    }

    /// Makes the best untried choice after which every section still fits, if there is one.
    fn choose(&mut self, decision: &mut Decision, capacity: u64) -> bool {
        while let Some(choice) = decision.untried.pop() {
            self.skyline.rewind(decision.mark);
            let changed = match choice {
                Choice::Place(piece) => Some(self.skyline.place(piece)),
                Choice::LeaveGap(section) => self.skyline.leave_gap(section),
            };
            match changed.map(|changed| self.skyline.settle(changed, capacity)) {
                Some(Ok(())) => return true,
                Some(Err(section)) => self.failures[section] += 1.0,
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
        self.chance ^= self.chance << 13;
        self.chance ^= self.chance >> 7;
        self.chance ^= self.chance << 17;
        (self.chance >> 11) as f64 / (1u64 << 53) as f64
    }
}
