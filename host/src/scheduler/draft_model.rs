//! Speculative decoding with a draft model: a small resident model decodes greedily ahead of the
//! target model, for as long as the cost model expects one more of its steps to pay.

use std::time::Instant;

use forebay_driver::engine::{BatchEntry, Engine, EngineError};

use super::acceptance::{AcceptanceRates, Verification};
use super::cost_model::CostModel;
use super::draft::{DraftQuery, DraftToken};
use super::prefix_cache::common_prefix;
use super::request::ModelLimits;
use super::slot::DRAFT_MODEL;

/// The prior acceptance rate of each confidence bucket: a fifth of the range of the probability
/// that the draft model gives its token.
const PRIORS: [f64; 5] = [0.3, 0.5, 0.7, 0.85, 0.97];
/// The same for a token that is not drafted yet, and so has no bucket.
const OVERALL_PRIOR: f64 = 0.7;

pub(super) struct DraftModel {
    limits: ModelLimits,
    /// The ids that both models have. Vocabularies are padded to different sizes.
    common_tokens: usize,
    by_confidence: AcceptanceRates,
    overall: AcceptanceRates,
    logits: Vec<f32>,
}

impl DraftModel {
    pub fn new(limits: ModelLimits, target_vocabulary: usize) -> Self {
        Self {
            limits,
            common_tokens: limits.vocabulary.min(target_vocabulary),
            by_confidence: AcceptanceRates::new(&PRIORS),
            overall: AcceptanceRates::new(&[OVERALL_PRIOR]),
            logits: vec![0.0; limits.vocabulary],
        }
    }

    /// All requests share each of its steps. A draft token is kept if its acceptance is above
    /// `row_cost`.
    pub fn propose(
        &mut self,
        engine: &mut Engine,
        queries: &[&DraftQuery<'_>],
        mut spare_rows: usize,
        row_cost: f64,
        cost_model: &mut CostModel,
    ) -> Result<Vec<Vec<DraftToken>>, EngineError> {
        let mut draft_tokens = vec![Vec::new(); queries.len()];
        let mut drafting: Vec<_> =
            (0..queries.len()).filter(|&it| self.can_draft(queries[it])).collect();
        let all_accepted = |draft_tokens: &[DraftToken]| {
            draft_tokens.last().map_or(1.0, |draft_token| draft_token.acceptance)
        };
        for depth in 0.. {
            let benefit =
                |index: usize| all_accepted(&draft_tokens[index]) * self.overall.rate(0) - row_cost;
            drafting
                .retain(|&index| depth < queries[index].max_draft_tokens && benefit(index) > 0.0);
            drafting.truncate(spare_rows);
            if drafting.iter().map(|&index| benefit(index)).sum::<f64>()
                <= cost_model.draft_step_cost()
            {
                break;
            }

            let max_rows = engine.planned().chunk as usize / drafting.len();
            let mut rows = Vec::new();
            for &index in &drafting {
                let query = queries[index];
                rows.push(match draft_tokens[index].last() {
                    Some(DraftToken { token, .. }) => vec![*token],
                    None => catch_up(engine, query, max_rows)?.to_vec(),
                });
            }
            // A second output makes the engine snapshot recurrent state before the draft tokens.
            let max_outputs = if engine.is_recurrent(DRAFT_MODEL) { 2 } else { 1 };
            let entries = drafting.iter().zip(&rows).map(|(&index, tokens)| {
                BatchEntry::new(
                    queries[index].slot.draft_sequence(),
                    tokens,
                    tokens.len().min(max_outputs),
                )
            });
            let entries: Vec<_> = entries.collect();
            let started = Instant::now();
            engine.step(&entries)?;

            let mut entries = entries.iter();
            let mut results = 0;
            drafting.retain(|&index| {
                results += entries.next().map_or(0, |entry| entry.outputs);
                engine.read_result(results - 1, &mut self.logits);
                let (token, probability) = top_token(&self.logits[..self.common_tokens]);
                let bucket = ((probability * PRIORS.len() as f32) as usize).min(PRIORS.len() - 1);
                let acceptance =
                    all_accepted(&draft_tokens[index]) * self.by_confidence.rate(bucket);
                let draft_token = DraftToken { token, acceptance, bucket: Some(bucket) };
                draft_tokens[index].extend((acceptance > row_cost).then_some(draft_token));
                acceptance > row_cost
            });
            spare_rows -= drafting.len();
            // A step that catches up says little about the next one.
            if rows.iter().all(|rows| rows.len() <= 2) {
                cost_model.record_draft_step(started.elapsed());
            }
        }
        Ok(draft_tokens)
    }

    /// Called for each sampled token, with `None` if this model had not drafted it.
    pub fn learn(&mut self, verification: Option<Verification>) {
        self.by_confidence.record(verification);
        self.overall.record(verification.map(|it| Verification { bucket: 0, ..it }));
    }

    fn can_draft(&self, query: &DraftQuery<'_>) -> bool {
        query.tokens.len() + query.max_draft_tokens <= self.limits.context
            && query.tokens.iter().all(|&token| (token as usize) < self.common_tokens)
    }
}

/// Prefills the draft model with the request's tokens that it lacks. Returns the last of them, at
/// most `max_rows`, for the shared step.
fn catch_up<'a>(
    engine: &mut Engine,
    query: &DraftQuery<'a>,
    max_rows: usize,
) -> Result<&'a [u32], EngineError> {
    let sequence = query.slot.draft_sequence();
    let kept = engine.roll_back(sequence, common_prefix(engine, sequence, query.tokens));
    let mut missing = &query.tokens[kept..];
    while missing.len() > max_rows {
        let chunk = (missing.len() - max_rows.min(2)).min(engine.planned().chunk as usize);
        let (tokens, rest) = missing.split_at(chunk);
        engine.step(&[BatchEntry::new(sequence, tokens, 0)])?;
        missing = rest;
    }
    Ok(missing)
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
