//! The proposer of speculative decoding: chooses the draft tokens that a step verifies, from
//! n-grams or from the draft model. The likeliest come first, for as long as each one's acceptance
//! rate is above the marginal cost of its row.

use forebay_driver::engine::{Engine, EngineError};

use super::acceptance::{AcceptanceRates, Verification};
use super::cost_model::CostModel;
use super::draft::{DraftQuery, DraftToken};
use super::draft_model::DraftModel;
use super::ngram::{MAX_NGRAM, NgramMatch};
use super::request::ModelLimits;
use super::slot::TARGET_MODEL;

/// The prior acceptance rate of the token after a match of 1, 2, ... tokens.
const NGRAM_PRIORS: [f64; MAX_NGRAM] = [0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85];
/// An n-gram with this acceptance rate beats the draft model, and costs none of its steps.
const CONFIDENT_NGRAM: f64 = 0.8;
/// In an MoE, the prior share of a token's disk bytes that a second token adds.
const EXPERT_BYTES_SHARE: f64 = 0.6;

/// Whether and how a session speculates.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpeculationPolicy {
    pub is_enabled: bool,
    /// In an MoE, more rows need more weights.
    pub has_experts: bool,
    /// Those of the draft model, if the engine holds one.
    pub draft: Option<ModelLimits>,
}

pub(super) struct Proposer {
    pub cost_model: CostModel,
    max_rows: usize,
    ngram_rates: AcceptanceRates,
    draft: Option<DraftModel>,
}

impl Proposer {
    pub fn new(engine: &Engine, vocabulary: usize, policy: SpeculationPolicy) -> Self {
        let sequences = engine.planned().plan.max_sequences();
        let outputs = engine.planned().plan.max_outputs();
        Self {
            cost_model: CostModel::new(if policy.has_experts { EXPERT_BYTES_SHARE } else { 0.0 }),
            max_rows: if policy.is_enabled && outputs > sequences { outputs as usize } else { 0 },
            ngram_rates: AcceptanceRates::new(&NGRAM_PRIORS),
            draft: policy.draft.map(|limits| DraftModel::new(limits, vocabulary)),
        }
    }

    /// The most rows of a step with draft tokens. 0 without speculation.
    pub fn max_rows(&self) -> usize {
        self.max_rows
    }

    /// The draft tokens for each query, `spare_rows` at most in all.
    pub fn propose(
        &mut self,
        engine: &mut Engine,
        queries: &[DraftQuery<'_>],
        spare_rows: usize,
    ) -> Result<Vec<Vec<DraftToken>>, EngineError> {
        // After a rejection, recurrent state rolls back and computes the accepted tokens again.
        let marginal_cost =
            self.cost_model.row_cost() * if engine.is_recurrent(TARGET_MODEL) { 2.0 } else { 1.0 };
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
                spare_rows,
                marginal_cost,
                &mut self.cost_model,
            )?;
            for (index, drafted) in unsure.into_iter().zip(drafted) {
                if expected_accepted(&drafted) > expected_accepted(&draft_tokens[index]) {
                    draft_tokens[index] = drafted;
                }
            }
        }
        for _ in spare_rows..draft_tokens.iter().map(Vec::len).sum() {
            let last = |list: &[DraftToken]| {
                list.last().map_or(f64::MAX, |draft_token| draft_token.acceptance)
            };
            draft_tokens.iter_mut().min_by(|a, b| last(a).total_cmp(&last(b))).and_then(Vec::pop);
        }
        Ok(draft_tokens)
    }

    /// Updates the acceptance rates, now that `token` has followed `tokens`. An n-gram is scored
    /// even if no row was spent on it.
    pub fn learn(&mut self, tokens: &[u32], draft_token: Option<DraftToken>, token: u32) {
        if self.max_rows == 0 {
            return;
        }
        let next = NgramMatch::find(tokens).and_then(|found| found.continuation(tokens).next());
        let verify = |bucket, drafted| Verification { bucket, is_accepted: drafted == token };
        self.ngram_rates.record(next.map(|(next, length)| verify(length - 1, next)));
        if let Some(draft) = &mut self.draft {
            draft.learn(
                draft_token
                    .and_then(|draft_token| Some(verify(draft_token.bucket?, draft_token.token))),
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
        draft_tokens.take(query.max_draft_tokens).collect()
    }
}

/// The expected number of accepted tokens.
fn expected_accepted(draft_tokens: &[DraftToken]) -> f64 {
    draft_tokens.iter().map(|draft_token| draft_token.acceptance).sum()
}
