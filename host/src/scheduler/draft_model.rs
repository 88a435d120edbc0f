//! Guesses by a small resident model, which goes on for as long as one more step is likely to pay.

use std::time::Instant;

use forebay_driver::engine::{BatchEntry, Engine, EngineError, SequenceId};

use super::acceptance::AcceptanceRates;
use super::cost_model::CostModel;
use super::proposer::{DraftQuery, DraftToken};
use super::{ModelLimits, common_prefix};

/// How often a guess is thought to be right, for each fifth of the probability that the draft gave.
const PRIORS: [f64; 5] = [0.3, 0.5, 0.7, 0.85, 0.97];
/// The same for a guess that is not made yet.
const UNSEEN_PRIOR: f64 = 0.7;

pub(super) struct DraftModel {
    limits: ModelLimits,
    /// The ids that both models have. Vocabularies are padded to different sizes.
    common_tokens: usize,
    by_confidence: AcceptanceRates,
    unseen: AcceptanceRates,
    logits: Vec<f32>,
}

fn sequence(query: &DraftQuery<'_>) -> SequenceId {
    SequenceId { model: 1, ..query.slot.sequence() }
}

impl DraftModel {
    pub fn new(limits: ModelLimits, model_vocabulary: usize) -> Self {
        Self {
            limits,
            common_tokens: limits.vocabulary.min(model_vocabulary),
            by_confidence: AcceptanceRates::new(&PRIORS),
            unseen: AcceptanceRates::new(&[UNSEEN_PRIOR]),
            logits: vec![0.0; limits.vocabulary],
        }
    }

    /// All sequences share each step. A guess is kept if its chance is above `row_cost`.
    pub fn propose(
        &mut self,
        engine: &mut Engine,
        queries: &[&DraftQuery<'_>],
        mut room: usize,
        row_cost: f64,
        cost_model: &mut CostModel,
    ) -> Result<Vec<Vec<DraftToken>>, EngineError> {
        let mut draft_tokens = vec![Vec::new(); queries.len()];
        let mut going: Vec<_> =
            (0..queries.len()).filter(|&it| self.can_follow(queries[it])).collect();
        let reach = |draft_tokens: &[DraftToken]| {
            draft_tokens.last().map_or(1.0, |draft_token| draft_token.acceptance)
        };
        for depth in 0.. {
            let gain = |index: usize| reach(&draft_tokens[index]) * self.unseen.rate(0) - row_cost;
            going.retain(|&index| depth < queries[index].max && gain(index) > 0.0);
            going.truncate(room);
            if going.iter().map(|&index| gain(index)).sum::<f64>() <= cost_model.draft_step() {
                break;
            }

            let (mut rows, max_rows) = (Vec::new(), engine.planned().chunk as usize / going.len());
            for &index in &going {
                let query = queries[index];
                rows.push(match draft_tokens[index].last() {
                    Some(DraftToken { token, .. }) => vec![*token],
                    None => catch_up(engine, query, max_rows)?.to_vec(),
                });
            }
            // A second result makes recurrent state leave a mark before the guesses.
            let max_outputs = if engine.is_recurrent(1) { 2 } else { 1 };
            let entries = going.iter().zip(&rows).map(|(&index, tokens)| BatchEntry {
                sequence: sequence(queries[index]),
                tokens,
                outputs: tokens.len().min(max_outputs),
            });
            let (entries, started) = (entries.collect::<Vec<_>>(), Instant::now());
            engine.step(&entries)?;

            let (mut entries, mut results) = (entries.iter(), 0);
            going.retain(|&index| {
                results += entries.next().map_or(0, |entry| entry.outputs);
                engine.read_result(results - 1, &mut self.logits);
                let (token, probability) = top_token(&self.logits[..self.common_tokens]);
                let bucket = ((probability * PRIORS.len() as f32) as usize).min(PRIORS.len() - 1);
                let acceptance = reach(&draft_tokens[index]) * self.by_confidence.rate(bucket);
                let draft_token = DraftToken { token, acceptance, bucket: Some(bucket) };
                draft_tokens[index].extend((acceptance > row_cost).then_some(draft_token));
                acceptance > row_cost
            });
            room -= going.len();
            // A step that catches up says little about the next one.
            if rows.iter().all(|rows| rows.len() <= 2) {
                cost_model.record_draft_step(started.elapsed());
            }
        }
        Ok(draft_tokens)
    }

    /// For each token: the grade of the draft's guess at it, and whether that was right.
    pub fn learn(&mut self, outcome: Option<(usize, bool)>) {
        self.by_confidence.record(outcome);
        self.unseen.record(outcome.map(|(_, is_accepted)| (0, is_accepted)));
    }

    fn can_follow(&self, query: &DraftQuery<'_>) -> bool {
        query.tokens.len() + query.max <= self.limits.context
            && query.tokens.iter().all(|&token| (token as usize) < self.common_tokens)
    }
}

/// Gives the draft what it has not seen of a sequence, but for the last `left` tokens at most.
fn catch_up<'a>(
    engine: &mut Engine,
    query: &DraftQuery<'a>,
    left: usize,
) -> Result<&'a [u32], EngineError> {
    let sequence = sequence(query);
    let mut unseen =
        &query.tokens[engine.roll_back(sequence, common_prefix(engine, sequence, query.tokens))..];
    while unseen.len() > left {
        let (tokens, rest) =
            unseen.split_at((unseen.len() - left.min(2)).min(engine.planned().chunk as usize));
        engine.step(&[BatchEntry { sequence, tokens, outputs: 0 }])?;
        unseen = rest;
    }
    Ok(unseen)
}

/// The likeliest token, and its probability.
fn top_token(logits: &[f32]) -> (u32, f32) {
    /// Tokens this far behind add next to nothing, and are nearly all.
    const NEGLIGIBLE: f32 = -12.0;
    let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let token = logits.iter().position(|&logit| logit == best).unwrap_or(0);
    let gaps = logits.iter().map(|logit| logit - best).filter(|&gap| gap > NEGLIGIBLE);
    (token as u32, gaps.map(f32::exp).sum::<f32>().recip())
}
