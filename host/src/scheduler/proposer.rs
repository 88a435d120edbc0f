//! The proposer of speculative decoding: chooses the draft tokens that a step verifies, from
//! n-grams and from the draft model or the MTP head, which add to one tree for each request. The
//! likeliest come first, for as long as each one's acceptance rate is above the marginal cost of its row.

use forebay_driver::engine::{Engine, EngineError};

use super::acceptance::{AcceptanceRates, Verification};
use super::cost_model::CostModel;
use super::draft::{DraftQuery, DraftTree, ROOT, RowBudget};
use super::draft_model::DraftModel;
use super::mtp::MtpHead;
use super::ngram::{MAX_NGRAM, NgramIndex};
use super::request::ModelLimits;
use super::running::Running;
use super::slot::TARGET_MODEL;

/// The prior acceptance rate of the token after a match of 1, 2, ... tokens.
const NGRAM_PRIORS: [f64; MAX_NGRAM] = [0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85];
/// Texts differ much in how they repeat, so the evidence soon outweighs those.
const NGRAM_PRIOR_WEIGHT: f64 = 4.0;
/// An n-gram with this acceptance rate beats the draft model, and costs none of its steps.
const CONFIDENT_NGRAM: f64 = 0.8;
/// In an MoE, the prior share of a token's disk bytes that a second token adds.
const EXPERT_BYTES_SHARE: f64 = 0.6;

/// Whether and how a session speculates.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpeculationPolicy {
    pub is_enabled: bool,
    /// The most draft tokens of a step. The plan may have more results, for scoring.
    pub max_draft_tokens: u32,
    /// Whether a step may verify trees, if the model takes them, and not only chains.
    pub has_trees: bool,
    /// In an MoE, more rows need more weights.
    pub has_experts: bool,
    /// A cost in tokens for every row, so that what is drafted does not depend on the clock.
    pub fixed_row_cost: Option<f64>,
    /// Whether the budget has room for an index of the n-grams that are too old to be scanned.
    pub has_ngram_index: bool,
    /// Those of the draft model, if the engine holds one.
    pub draft: Option<ModelLimits>,
    /// Whether to draft with an MTP head, which the engine holds in the place of a draft model.
    pub uses_mtp_head: bool,
}

pub(super) struct Proposer {
    pub cost_model: CostModel,
    max_rows: usize,
    /// 0 where only chains are verified.
    max_branch_rows: usize,
    /// The longest sequence that an n-gram index holds.
    indexed_context: usize,
    ngram_rates: AcceptanceRates,
    draft: Option<DraftModel>,
    pub mtp_head: Option<MtpHead>,
}

impl Proposer {
    pub fn new(engine: &Engine, vocabulary: usize, policy: SpeculationPolicy) -> Self {
        let sequences = engine.planned().plan.max_sequences();
        let outputs = engine.planned().plan.max_outputs().min(sequences + policy.max_draft_tokens);
        let max_branch_rows =
            if policy.has_trees { engine.max_branch_rows(TARGET_MODEL) } else { 0 };
        let mut cost_model =
            CostModel::new(if policy.has_experts { EXPERT_BYTES_SHARE } else { 0.0 });
        if let Some(cost) = policy.fixed_row_cost {
            cost_model.fix(cost);
        }
        let context = engine.planned().context as usize;
        Self {
            max_branch_rows,
            indexed_context: if policy.has_ngram_index { context } else { 0 },
            cost_model,
            max_rows: if policy.is_enabled && outputs > sequences { outputs as usize } else { 0 },
            ngram_rates: AcceptanceRates::new(&NGRAM_PRIORS, NGRAM_PRIOR_WEIGHT),
            draft: policy
                .draft
                .map(|limits| DraftModel::new(limits, vocabulary, max_branch_rows > 0)),
            mtp_head: policy.uses_mtp_head.then(|| MtpHead::new(engine, vocabulary)),
        }
    }

    pub fn has_draft_sequences(&self) -> bool {
        self.draft.is_some() || self.mtp_head.is_some()
    }

    /// The most rows of a step with draft tokens. 0 without speculation.
    pub fn max_rows(&self) -> usize {
        self.max_rows
    }

    /// For a new request.
    pub fn ngram_index(&self) -> NgramIndex {
        NgramIndex::new(self.indexed_context)
    }

    /// A tree of draft tokens for each query, in a step that has `rows` rows already, and room for
    /// more. Each tree starts with its trunk.
    pub fn propose(
        &mut self,
        engine: &mut Engine,
        queries: &[DraftQuery<'_>],
        rows: usize,
    ) -> Result<Vec<DraftTree>, EngineError> {
        let is_chain = self.max_branch_rows == 0;
        let end =
            if is_chain { self.max_rows } else { self.max_rows.min(rows + self.max_branch_rows) };
        // After a rejection, recurrent state rolls back and computes the accepted tokens again.
        let passes = if engine.is_recurrent(TARGET_MODEL) { 2.0 } else { 1.0 };
        // A lone draft token, as an MTP head mostly gives, has no rejected one after it.
        let lone_rows = if self.mtp_head.is_some() { rows + queries.len() } else { 0 };
        let passes = |row| if row < lone_rows { 1.0 } else { passes };
        let costs = (rows..end).map(|rows| passes(rows) * self.cost_model.row_cost(rows));
        let budget = RowBudget { costs: costs.collect() };

        let mut trees: Vec<_> =
            queries.iter().map(|query| self.propose_ngram(query, budget.costs[0])).collect();
        let is_unsure = |&query: &usize| {
            let first = trees[query].draft_tokens().first();
            first.is_none_or(|node| node.acceptance < CONFIDENT_NGRAM)
        };
        let unsure = (0..queries.len()).filter(is_unsure).collect();
        if let Some(draft) = &mut self.draft {
            draft.propose(engine, queries, unsure, &mut trees, &budget, &mut self.cost_model)?;
        } else if let Some(head) = &mut self.mtp_head {
            head.propose(engine, queries, unsure, &mut trees, &budget, &mut self.cost_model)?;
        }
        if is_chain {
            trees.iter_mut().for_each(|tree| tree.prune_to_chain(budget.costs[0]));
        }
        let cutoff = budget.cutoff(&trees);
        trees.iter_mut().for_each(|tree| tree.prune(cutoff));
        Ok(trees)
    }

    /// Updates the acceptance rates, now that `token` follows the request's tokens, which end at
    /// `node` of its tree. An n-gram and the draft model's candidates are scored even if no row was
    /// spent on them.
    pub fn learn(&mut self, running: &mut Running, node: usize, token: u32) {
        if self.max_rows == 0 {
            return;
        }
        let found = running.ngrams.find(&running.tokens);
        let next = found.and_then(|found| found.continuation(&running.tokens).next());
        let verify =
            |(next, length)| Verification { bucket: length - 1, is_accepted: next == token };
        self.ngram_rates.record(next.map(verify));
        if let Some(draft) = &mut self.draft {
            draft.learn(&running.tree.nodes[node].candidates, token);
        }
        if let Some(head) = &mut self.mtp_head {
            head.learn(&running.tree.nodes[node], token);
        }
    }

    /// A chain of the n-gram's continuation, for as long as its acceptance is above `min_cost`.
    fn propose_ngram(&self, query: &DraftQuery<'_>, min_cost: f64) -> DraftTree {
        let continuation =
            query.ngram.into_iter().flat_map(|found| found.continuation(query.tokens));
        let mut tree = DraftTree::default();
        let mut last = ROOT;
        for (token, length) in continuation.take(query.max_depth) {
            let rate = self.ngram_rates.rate(length - 1);
            if tree.nodes[last].acceptance * rate <= min_cost {
                break;
            }
            last = tree.add(last, token, rate);
        }
        tree
    }
}
