//! Speculative decoding with the model's own multi-token-prediction (MTP) head.
//!
//! From the model's hidden state at a position and the token that follows, the head predicts the
//! token after that. From its own hidden state and that draft token it goes on, in a chain, for as
//! long as the cost model expects a step of the head to pay.

mod feed;

use std::sync::Arc;
use std::time::Instant;

use forebay_driver::engine::{BatchEntry, Engine, EngineError};

use self::feed::Feed;
pub(super) use self::feed::Followed;
use super::candidates::CandidateRates;
use super::cost_model::CostModel;
use super::draft::{DraftQuery, DraftTree, Node, ROOT, RowBudget};
use super::slot::DRAFT_MODEL;

/// The longest chain. A head is trained for one token, and each further one is less often right.
pub(crate) const MAX_MTP_TOKENS: usize = 3;
/// The prior acceptance rates of a chain's first token, and of each further one.
const PRIORS: [f64; 2] = [0.85, 0.6];

pub(super) struct MtpHead {
    pub feed: Feed,
    /// As [`PRIORS`].
    rates: [CandidateRates; 2],
    max_depth: usize,
    logits: Vec<f32>,
    /// Each row of logits, with the request's tokens and the draft tokens that it follows.
    #[cfg(test)]
    pub history: Vec<(usize, usize, Vec<f32>)>,
}

/// The end of a chain that may grow.
struct Leaf {
    query: usize,
    node: usize,
    /// The row of the head's last step that has its hidden state.
    result: usize,
}

impl MtpHead {
    pub fn new(engine: &Engine, vocabulary: usize) -> Self {
        Self {
            feed: Feed::new(engine),
            rates: PRIORS.map(CandidateRates::new),
            // Recurrent state would have to roll back over the head's own draft tokens.
            max_depth: if engine.is_recurrent(DRAFT_MODEL) { 1 } else { MAX_MTP_TOKENS },
            logits: vec![0.0; vocabulary],
            #[cfg(test)]
            history: Vec::new(),
        }
    }

    /// Adds a chain to the trees of the queries whose indices are in `drafting`. They share each step.
    pub fn propose(
        &mut self,
        engine: &mut Engine,
        queries: &[DraftQuery<'_>],
        drafting: Vec<usize>,
        trees: &mut [DraftTree],
        budget: &RowBudget,
        cost_model: &mut CostModel,
    ) -> Result<(), EngineError> {
        let root = |query: usize| {
            let DraftQuery { slot, tokens, .. } = queries[query];
            Some(Leaf { query, node: ROOT, result: self.feed.place_of(slot, tokens.len())? })
        };
        let mut leaves: Vec<_> = drafting.into_iter().filter_map(root).collect();
        // Results come in the order of the batch.
        leaves.sort_by_key(|leaf| leaf.result);
        let mut rows_taken = 0;
        for depth in 0..self.max_depth {
            let Some(row_cost) = budget.costs.get(rows_taken) else { break };
            let cutoff = budget.cutoff(trees).max(*row_cost);
            let rate = self.rates[depth.min(1)].overall();
            let gain = |leaf: &Leaf| trees[leaf.query].nodes[leaf.node].acceptance * rate - cutoff;
            leaves.retain(|leaf| depth < queries[leaf.query].max_depth && gain(leaf) > 0.0);
            leaves.truncate(budget.costs.len() - rows_taken);
            if leaves.iter().map(gain).sum::<f64>() <= cost_model.draft_step_cost() {
                break;
            }

            let started = Instant::now();
            let rows = if depth == 0 {
                self.feed.step(engine, |place| leaves.iter().any(|leaf| leaf.result == place))?
            } else {
                step_on_own_states(engine, queries, trees, &leaves)?
            };
            cost_model.record_draft_step(rows, started.elapsed());
            rows_taken += leaves.len();

            let mut children = Vec::new();
            for (result, &Leaf { query, node, .. }) in leaves.iter().enumerate() {
                engine.read_result(result, &mut self.logits);
                #[cfg(test)]
                self.history.push((queries[query].tokens.len(), depth, self.logits.clone()));
                let tree = &mut trees[query];
                self.rates[depth.min(1)].add_children(tree, node, &self.logits, 1);
                // Logits that are not finite give no candidate.
                let candidate = tree.nodes[node].candidates.first();
                let child = candidate.and_then(|candidate| tree.child(node, candidate.token));
                children.extend(child.map(|node| Leaf { query, node, result }));
            }
            leaves = children;
        }
        Ok(())
    }

    /// Called for each sampled token, with the node that it follows.
    pub fn learn(&mut self, node: &Node, token: u32) {
        for (depth, rates) in self.rates.iter_mut().enumerate() {
            let is_tried = depth == node.depth.min(1);
            rates.learn(if is_tried { &node.candidates } else { &[] }, token);
        }
    }
}

/// A step with each leaf's draft token, and the state from which the last step drafted it. Returns
/// its rows.
fn step_on_own_states(
    engine: &mut Engine,
    queries: &[DraftQuery<'_>],
    trees: &[DraftTree],
    leaves: &[Leaf],
) -> Result<usize, EngineError> {
    let width = engine.export_width(DRAFT_MODEL);
    let mut states = vec![0.0; leaves.len() * width];
    let mut entries = Vec::new();
    for (leaf, state) in leaves.iter().zip(states.chunks_mut(width)) {
        engine.read_export(leaf.result, state);
        let token = std::slice::from_ref(&trees[leaf.query].nodes[leaf.node].token);
        entries.push(BatchEntry::new(queries[leaf.query].slot.draft_sequence(), token, 1));
    }
    engine.step_with_inputs(&entries, Arc::from(states))?;
    Ok(entries.len())
}
