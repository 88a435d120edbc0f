//! Decides which guesses a pass carries: the likeliest first, for as long as each is worth its row.

use forebay_driver::engine::{Engine, EngineError};

use super::draft::Draft;
use super::lookup::{LONGEST_MATCH, Match};
use super::odds::Odds;
use super::prices::Prices;
use super::{Policy, Slot};

/// How often a match of 1, 2, ... tokens is thought to go on, until that is measured.
const MATCH_PRIORS: [f64; LONGEST_MATCH] = [0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85];
/// A match this likely to go on is a better guess than the draft's, and costs no step.
const SURE_MATCH: f64 = 0.8;
/// The share of a token's bytes that a second token is thought to add, if it picks its own experts.
const EXPERT_BYTES_SHARE: f64 = 0.6;

#[derive(Clone, Copy, Debug)]
pub(super) struct Guess {
    pub token: u32,
    /// That this guess and all before it are right.
    pub chance: f64,
    /// How sure the draft was, if the guess is the draft's.
    pub grade: Option<usize>,
}

/// A sequence that may take up to `most` guesses.
pub(super) struct Ask<'a> {
    pub slot: Slot,
    pub tokens: &'a [u32],
    pub most: usize,
}

pub(super) struct Guesser {
    pub prices: Prices,
    most_rows: usize,
    matches: Odds,
    draft: Option<Draft>,
}

impl Guesser {
    pub fn new(engine: &Engine, vocabulary: usize, policy: Policy) -> Self {
        let step = engine.planned().plan.chips[0].plan.step;
        let (sequences, outputs) = (step.runs.capacity(), step.outputs.capacity());
        Self {
            prices: Prices::new(if policy.has_experts { EXPERT_BYTES_SHARE } else { 0.0 }),
            most_rows: if policy.guesses && outputs > sequences { outputs as usize } else { 0 },
            matches: Odds::new(&MATCH_PRIORS),
            draft: policy.draft.map(|bounds| Draft::new(bounds, vocabulary)),
        }
    }

    /// The most rows of a pass with guesses.
    pub fn most_rows(&self) -> usize {
        self.most_rows
    }

    /// The guesses for each sequence, `room` at most in all.
    pub fn guess(
        &mut self,
        engine: &mut Engine,
        asks: &[Ask<'_>],
        room: usize,
    ) -> Result<Vec<Vec<Guess>>, EngineError> {
        // After a wrong guess, recurrent state takes the right ones a second time.
        let price = self.prices.row() * if engine.is_recurrent(0) { 2.0 } else { 1.0 };
        let mut guesses: Vec<_> = asks.iter().map(|ask| self.look_up(ask, price)).collect();
        if let Some(draft) = &mut self.draft {
            let is_unsure = |&index: &usize| {
                guesses[index].first().is_none_or(|guess: &Guess| guess.chance < SURE_MATCH)
            };
            let unsure: Vec<_> = (0..asks.len()).filter(is_unsure).collect();
            let asked: Vec<_> = unsure.iter().map(|&index| &asks[index]).collect();
            let drafted = draft.guess(engine, &asked, room, price, &mut self.prices)?;
            for (index, drafted) in unsure.into_iter().zip(drafted) {
                if expected(&drafted) > expected(&guesses[index]) {
                    guesses[index] = drafted;
                }
            }
        }
        for _ in room..guesses.iter().map(Vec::len).sum() {
            let last = |list: &[Guess]| list.last().map_or(f64::MAX, |guess| guess.chance);
            guesses.iter_mut().min_by(|a, b| last(a).total_cmp(&last(b))).and_then(Vec::pop);
        }
        Ok(guesses)
    }

    /// `token` followed `tokens`. A match is judged even if no row was spent on it.
    pub fn learn(&mut self, tokens: &[u32], guess: Option<Guess>, token: u32) {
        if self.most_rows == 0 {
            return;
        }
        let next = Match::find(tokens).and_then(|found| found.sequel(tokens).next());
        self.matches.note(next.map(|(next, length)| (length - 1, next == token)));
        if let Some(draft) = &mut self.draft {
            draft.learn(guess.and_then(|guess| Some((guess.grade?, guess.token == token))));
        }
    }

    fn look_up(&self, ask: &Ask<'_>, price: f64) -> Vec<Guess> {
        let sequel = Match::find(ask.tokens).into_iter().flat_map(|found| found.sequel(ask.tokens));
        let guesses = sequel.scan(1.0, |chance, (token, length)| {
            *chance *= self.matches.chance(length - 1);
            (*chance > price).then_some(Guess { token, chance: *chance, grade: None })
        });
        guesses.take(ask.most).collect()
    }
}

/// How many of the guesses will be right.
fn expected(guesses: &[Guess]) -> f64 {
    guesses.iter().map(|guess| guess.chance).sum()
}
