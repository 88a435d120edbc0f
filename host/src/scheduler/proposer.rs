//! Decides which guesses a pass carries: the likeliest first, for as long as each is worth its row.

use forebay_driver::engine::{Engine, EngineError};

use super::acceptance::AcceptanceRates;
use super::cost_model::CostModel;
use super::draft_model::DraftModel;
use super::ngram::{MAX_NGRAM, NgramMatch};
use super::{Policy, SequenceSlot};

/// How often a match of 1, 2, ... tokens is thought to go on, until that is measured.
const NGRAM_PRIORS: [f64; MAX_NGRAM] = [0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85];
/// A match this likely to go on is a better guess than the draft's, and costs no step.
const CONFIDENT_NGRAM: f64 = 0.8;
/// The share of a token's bytes that a second token is thought to add, if it picks its own experts.
const EXPERT_BYTES_SHARE: f64 = 0.6;

#[derive(Clone, Copy, Debug)]
pub(super) struct DraftToken {
    pub token: u32,
    /// That this guess and all before it are right.
    pub acceptance: f64,
    /// How sure the draft was, if the guess is the draft's.
    pub bucket: Option<usize>,
}

/// A sequence that may take up to `most` guesses.
pub(super) struct DraftQuery<'a> {
    pub slot: SequenceSlot,
    pub tokens: &'a [u32],
    pub max: usize,
}

pub(super) struct Proposer {
    pub cost_model: CostModel,
    max_rows: usize,
    ngram_rates: AcceptanceRates,
    draft: Option<DraftModel>,
}

impl Proposer {
    pub fn new(engine: &Engine, vocabulary: usize, policy: Policy) -> Self {
        let sequences = engine.planned().plan.max_sequences();
        let outputs = engine.planned().plan.max_outputs();
        Self {
            cost_model: CostModel::new(if policy.has_experts { EXPERT_BYTES_SHARE } else { 0.0 }),
            max_rows: if policy.speculates && outputs > sequences { outputs as usize } else { 0 },
            ngram_rates: AcceptanceRates::new(&NGRAM_PRIORS),
            draft: policy.draft.map(|limits| DraftModel::new(limits, vocabulary)),
        }
    }

    /// The most rows of a pass with guesses.
    pub fn max_rows(&self) -> usize {
        self.max_rows
    }

    /// The guesses for each sequence, `room` at most in all.
    pub fn propose(
        &mut self,
        engine: &mut Engine,
        queries: &[DraftQuery<'_>],
        room: usize,
    ) -> Result<Vec<Vec<DraftToken>>, EngineError> {
        // After a wrong guess, recurrent state takes the right ones a second time.
        let marginal_cost = self.cost_model.row() * if engine.is_recurrent(0) { 2.0 } else { 1.0 };
        let mut draft_tokens: Vec<_> =
            queries.iter().map(|query| self.propose_ngram(query, marginal_cost)).collect();
        if let Some(draft) = &mut self.draft {
            let is_unsure = |&index: &usize| {
                draft_tokens[index]
                    .first()
                    .is_none_or(|draft_token: &DraftToken| draft_token.acceptance < CONFIDENT_NGRAM)
            };
            let unsure: Vec<_> = (0..queries.len()).filter(is_unsure).collect();
            let unsure_queries: Vec<_> = unsure.iter().map(|&index| &queries[index]).collect();
            let drafted = draft.propose(
                engine,
                &unsure_queries,
                room,
                marginal_cost,
                &mut self.cost_model,
            )?;
            for (index, drafted) in unsure.into_iter().zip(drafted) {
                if expected(&drafted) > expected(&draft_tokens[index]) {
                    draft_tokens[index] = drafted;
                }
            }
        }
        for _ in room..draft_tokens.iter().map(Vec::len).sum() {
            let last = |list: &[DraftToken]| {
                list.last().map_or(f64::MAX, |draft_token| draft_token.acceptance)
            };
            draft_tokens.iter_mut().min_by(|a, b| last(a).total_cmp(&last(b))).and_then(Vec::pop);
        }
        Ok(draft_tokens)
    }

    /// `token` followed `tokens`. A match is judged even if no row was spent on it.
    pub fn learn(&mut self, tokens: &[u32], draft_token: Option<DraftToken>, token: u32) {
        if self.max_rows == 0 {
            return;
        }
        let next = NgramMatch::find(tokens).and_then(|found| found.continuation(tokens).next());
        self.ngram_rates.record(next.map(|(next, length)| (length - 1, next == token)));
        if let Some(draft) = &mut self.draft {
            draft.learn(
                draft_token.and_then(|draft_token| {
                    Some((draft_token.bucket?, draft_token.token == token))
                }),
            );
        }
    }

    fn propose_ngram(&self, query: &DraftQuery<'_>, marginal_cost: f64) -> Vec<DraftToken> {
        let continuation = NgramMatch::find(query.tokens)
            .into_iter()
            .flat_map(|found| found.continuation(query.tokens));
        let draft_tokens = continuation.scan(1.0, |acceptance, (token, length)| {
            *acceptance *= self.ngram_rates.rate(length - 1);
            (*acceptance > marginal_cost).then_some(DraftToken {
                token,
                acceptance: *acceptance,
                bucket: None,
            })
        });
        draft_tokens.take(query.max).collect()
    }
}

/// How many of the guesses will be right.
fn expected(draft_tokens: &[DraftToken]) -> f64 {
    draft_tokens.iter().map(|draft_token| draft_token.acceptance).sum()
}
