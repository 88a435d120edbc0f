//! Guesses by a small resident model, which goes on for as long as one more step is likely to pay.

use std::time::Instant;

use forebay_driver::engine::{Engine, EngineError, Feed, SequenceId};

use super::guesser::{Ask, Guess};
use super::odds::Odds;
use super::prices::Prices;
use super::{Bounds, shared};

/// How often a guess is thought to be right, for each fifth of the probability that the draft gave.
const PRIORS: [f64; 5] = [0.3, 0.5, 0.7, 0.85, 0.97];
/// The same for a guess that is not made yet.
const UNSEEN_PRIOR: f64 = 0.7;

pub(super) struct Draft {
    bounds: Bounds,
    /// The ids that both models have. Vocabularies are padded to different sizes.
    common_tokens: usize,
    graded: Odds,
    unseen: Odds,
    logits: Vec<f32>,
}

fn sequence(ask: &Ask<'_>) -> SequenceId {
    SequenceId { model: 1, ..ask.slot.sequence() }
}

impl Draft {
    pub fn new(bounds: Bounds, model_vocabulary: usize) -> Self {
        Self {
            bounds,
            common_tokens: bounds.vocabulary.min(model_vocabulary),
            graded: Odds::new(&PRIORS),
            unseen: Odds::new(&[UNSEEN_PRIOR]),
            logits: vec![0.0; bounds.vocabulary],
        }
    }

    /// All sequences share each step. A guess is kept if its chance is above `row_price`.
    pub fn guess(
        &mut self,
        engine: &mut Engine,
        asks: &[&Ask<'_>],
        mut room: usize,
        row_price: f64,
        prices: &mut Prices,
    ) -> Result<Vec<Vec<Guess>>, EngineError> {
        let mut guesses = vec![Vec::new(); asks.len()];
        let mut going: Vec<_> = (0..asks.len()).filter(|&it| self.can_follow(asks[it])).collect();
        let reach = |guesses: &[Guess]| guesses.last().map_or(1.0, |guess| guess.chance);
        for depth in 0.. {
            let gain = |index: usize| reach(&guesses[index]) * self.unseen.chance(0) - row_price;
            going.retain(|&index| depth < asks[index].most && gain(index) > 0.0);
            going.truncate(room);
            if going.iter().map(|&index| gain(index)).sum::<f64>() <= prices.draft_step() {
                break;
            }

            let (mut rows, most_rows) = (Vec::new(), engine.planned().chunk as usize / going.len());
            for &index in &going {
                let ask = asks[index];
                rows.push(match guesses[index].last() {
                    Some(Guess { token, .. }) => vec![*token],
                    None => catch_up(engine, ask, most_rows)?.to_vec(),
                });
            }
            // A second result makes recurrent state leave a mark before the guesses.
            let most_outputs = if engine.is_recurrent(1) { 2 } else { 1 };
            let feeds = going.iter().zip(&rows).map(|(&index, tokens)| Feed {
                sequence: sequence(asks[index]),
                tokens,
                outputs: tokens.len().min(most_outputs),
            });
            let (feeds, started) = (feeds.collect::<Vec<_>>(), Instant::now());
            engine.step(&feeds)?;

            let (mut feeds, mut results) = (feeds.iter(), 0);
            going.retain(|&index| {
                results += feeds.next().map_or(0, |feed| feed.outputs);
                engine.read_result(results - 1, &mut self.logits);
                let (token, probability) = favourite(&self.logits[..self.common_tokens]);
                let grade = ((probability * PRIORS.len() as f32) as usize).min(PRIORS.len() - 1);
                let chance = reach(&guesses[index]) * self.graded.chance(grade);
                let guess = Guess { token, chance, grade: Some(grade) };
                guesses[index].extend((chance > row_price).then_some(guess));
                chance > row_price
            });
            room -= going.len();
            // A step that catches up says little about the next one.
            if rows.iter().all(|rows| rows.len() <= 2) {
                prices.note_draft_step(started.elapsed());
            }
        }
        Ok(guesses)
    }

    /// For each token: the grade of the draft's guess at it, and whether that was right.
    pub fn learn(&mut self, outcome: Option<(usize, bool)>) {
        self.graded.note(outcome);
        self.unseen.note(outcome.map(|(_, is_right)| (0, is_right)));
    }

    fn can_follow(&self, ask: &Ask<'_>) -> bool {
        ask.tokens.len() + ask.most <= self.bounds.context
            && ask.tokens.iter().all(|&token| (token as usize) < self.common_tokens)
    }
}

/// Gives the draft what it has not seen of a sequence, but for the last `left` tokens at most.
fn catch_up<'a>(engine: &mut Engine, ask: &Ask<'a>, left: usize) -> Result<&'a [u32], EngineError> {
    let sequence = sequence(ask);
    let mut unseen = &ask.tokens[engine.cut_back(sequence, shared(engine, sequence, ask.tokens))..];
    while unseen.len() > left {
        let (tokens, rest) =
            unseen.split_at((unseen.len() - left.min(2)).min(engine.planned().chunk as usize));
        engine.step(&[Feed { sequence, tokens, outputs: 0 }])?;
        unseen = rest;
    }
    Ok(unseen)
}

/// The likeliest token, and its probability.
fn favourite(logits: &[f32]) -> (u32, f32) {
    /// Tokens this far behind add next to nothing, and are nearly all.
    const NEGLIGIBLE: f32 = -12.0;
    let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let token = logits.iter().position(|&logit| logit == best).unwrap_or(0);
    let gaps = logits.iter().map(|logit| logit - best).filter(|&gap| gap > NEGLIGIBLE);
    (token as u32, gaps.map(f32::exp).sum::<f32>().recip())
}
