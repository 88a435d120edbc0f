//! Speculative decoding with a draft model: a small resident model grows each request's tree of draft
//! tokens, one level in each of its steps, for as long as the cost model expects that to pay.

use std::time::Instant;

use forebay_driver::engine::{BatchEntry, Engine, EngineError};

use super::candidates::CandidateRates;
use super::cost_model::CostModel;
use super::draft::{Candidate, DraftQuery, DraftTree, ROOT, RowBudget};
use super::request::ModelLimits;
use super::slot::DRAFT_MODEL;

/// The prior for a likeliest token that is not drafted yet, and so has no bucket.
const OVERALL_PRIOR: f64 = 0.7;
/// The most children that the draft model gives a node of a tree.
const MAX_CANDIDATES: usize = 10;
/// The most nodes of a tree that one step expands. Each brings rows for its ancestors too.
const MAX_WIDTH: usize = 5;
/// A step with more rows than this on a trunk catches up, and says little about the next one.
const MAX_TIMED_TRUNK_ROWS: usize = 8;

pub(super) struct DraftModel {
    limits: ModelLimits,
    /// The ids that both models have. Vocabularies are padded to different sizes.
    common_tokens: usize,
    /// 1 where the target model verifies only chains.
    max_candidates: usize,
    /// The same.
    max_width: usize,
    /// The acceptance that a draft token needed for a row of the last step.
    last_cutoff: f64,
    rates: CandidateRates,
    logits: Vec<f32>,
}

/// The nodes of one tree that a step of the draft model expands, and the rows that this takes.
struct Expansion {
    query: usize,
    leaves: Vec<usize>,
    /// The path to the leaves' last common ancestor, which stays in the draft model's KV cache.
    trunk: Vec<usize>,
    /// The leaves' other ancestors, then the leaves. Empty for a single leaf.
    branches: Vec<usize>,
}

impl Expansion {
    fn new(query: usize, tree: &DraftTree, leaves: Vec<usize>) -> Self {
        let paths: Vec<_> = leaves.iter().map(|&leaf| tree.path(leaf)).collect();
        let is_common = |node: &usize| paths.iter().all(|path| path.contains(node));
        let trunk: Vec<_> = paths[0].iter().copied().take_while(is_common).collect();
        let mut branches = Vec::new();
        for depth in trunk.len()..paths[0].len() {
            for path in &paths {
                if !branches.contains(&path[depth]) {
                    branches.push(path[depth]);
                }
            }
        }
        Self { query, leaves, trunk, branches }
    }

    /// The parent of each branch row, after `trunk_rows` rows that end with the trunk.
    fn parents(&self, tree: &DraftTree, trunk_rows: usize) -> Vec<usize> {
        let row = |node| self.branches.iter().position(|&it| it == node);
        let parent = |&node: &usize| {
            row(tree.nodes[node].parent).map_or(trunk_rows - 1, |row| trunk_rows + row)
        };
        self.branches.iter().map(parent).collect()
    }
}

impl DraftModel {
    pub fn new(limits: ModelLimits, target_vocabulary: usize, grows_trees: bool) -> Self {
        Self {
            limits,
            common_tokens: limits.vocabulary.min(target_vocabulary),
            max_candidates: if grows_trees { MAX_CANDIDATES } else { 1 },
            max_width: if grows_trees { MAX_WIDTH } else { 1 },
            last_cutoff: 0.0,
            rates: CandidateRates::new(OVERALL_PRIOR),
            logits: vec![0.0; limits.vocabulary],
        }
    }

    /// Grows the trees of the queries whose indices are in `drafting`. They share each step.
    pub fn propose(
        &mut self,
        engine: &mut Engine,
        queries: &[DraftQuery<'_>],
        mut drafting: Vec<usize>,
        trees: &mut [DraftTree],
        budget: &RowBudget,
        cost_model: &mut CostModel,
    ) -> Result<(), EngineError> {
        drafting.retain(|&query| (queries[query].highest_token as usize) < self.common_tokens);
        drafting.truncate(budget.costs.len());
        for depth in 0.. {
            drafting.retain(|&query| {
                let DraftQuery { tokens, max_depth, .. } = queries[query];
                depth < max_depth && tokens.len() + depth <= self.limits.context
            });
            // Deeper levels will raise the cutoff, to about where the last trees left it.
            let cutoff = budget.cutoff(trees).max(self.last_cutoff);
            // Each request needs a row beside its branch rows.
            let rows_each = engine.planned().plan.max_outputs() as usize / drafting.len().max(1);
            let branch_rows = engine.max_branch_rows(DRAFT_MODEL) / drafting.len().max(1);
            let branch_rows = branch_rows.min(rows_each - 1);

            let mut expansions = Vec::new();
            let mut total_benefit = 0.0;
            for &query in &drafting {
                let tree = &trees[query];
                let leaves = frontier(tree, depth);
                let choices = (1..=leaves.len().min(self.max_width))
                    .map(|width| Expansion::new(query, tree, leaves[..width].to_vec()))
                    .filter(|expansion| expansion.branches.len() <= branch_rows);
                let with_benefit = |expansion: Expansion| {
                    let gain = |&leaf: &usize| self.gain(tree.nodes[leaf].acceptance, cutoff);
                    let more_rows = expansion.branches.len().saturating_sub(1) as f64;
                    let gain: f64 = expansion.leaves.iter().map(gain).sum();
                    (gain - more_rows * cost_model.draft_row_cost(), expansion)
                };
                let best = choices.map(with_benefit).max_by(|a, b| a.0.total_cmp(&b.0));
                if let Some((benefit, expansion)) = best.filter(|(benefit, _)| *benefit > 0.0) {
                    total_benefit += benefit;
                    expansions.push(expansion);
                }
            }
            if total_benefit <= cost_model.draft_step_cost() {
                break;
            }
            drafting = expansions.iter().map(|expansion| expansion.query).collect();
            self.expand(engine, queries, trees, &expansions, cost_model)?;
        }
        self.last_cutoff = budget.cutoff(trees);
        Ok(())
    }

    /// The tokens that a node's likeliest child is expected to yield, less the cost of its row.
    fn gain(&self, acceptance: f64, cutoff: f64) -> f64 {
        acceptance * self.rates.overall() - cutoff
    }

    /// Called for each sampled token, with the candidates that this model had for its position.
    pub fn learn(&mut self, candidates: &[Candidate], token: u32) {
        self.rates.learn(candidates, token);
    }

    /// One step of the draft model, which gives children to the leaves of each expansion.
    fn expand(
        &mut self,
        engine: &mut Engine,
        queries: &[DraftQuery<'_>],
        trees: &mut [DraftTree],
        expansions: &[Expansion],
        cost_model: &mut CostModel,
    ) -> Result<(), EngineError> {
        let max_rows = engine.planned().chunk as usize / expansions.len();
        let mut rows = Vec::new();
        for expansion @ Expansion { query, trunk, branches, .. } in expansions {
            let tree = &trees[*query];
            let token = |&node: &usize| tree.nodes[node].token;
            let trunk: Vec<_> = trunk[1..].iter().map(token).collect();
            let mut tokens = catch_up(engine, &queries[*query], &trunk, max_rows - branches.len())?;
            let parents = expansion.parents(tree, tokens.len());
            tokens.extend(branches.iter().map(token));
            rows.push((tokens, parents));
        }
        // A second output makes the engine snapshot recurrent state before the draft tokens.
        let min_outputs = if engine.is_recurrent(DRAFT_MODEL) { 2 } else { 1 };
        let entries = expansions.iter().zip(&rows).map(|(expansion, (tokens, parents))| {
            let sequence = queries[expansion.query].slot.draft_sequence();
            let outputs = expansion.leaves.len().max(min_outputs).min(tokens.len());
            BatchEntry::new(sequence, tokens, outputs).with_branches(parents)
        });
        let entries: Vec<_> = entries.collect();
        let started = Instant::now();
        engine.step(&entries)?;

        let mut results = 0;
        for (Expansion { query, leaves, .. }, entry) in expansions.iter().zip(&entries) {
            results += entry.outputs;
            for (result, &leaf) in (results - leaves.len()..).zip(leaves) {
                engine.read_result(result, &mut self.logits);
                let logits = &self.logits[..self.common_tokens];
                self.rates.add_children(&mut trees[*query], leaf, logits, self.max_candidates);
            }
        }
        if entries.iter().all(|it| it.tokens.len() - it.parents.len() <= MAX_TIMED_TRUNK_ROWS) {
            let rows = entries.iter().map(|entry| entry.tokens.len()).sum();
            cost_model.record_draft_step(rows, started.elapsed());
        }
        Ok(())
    }
}

/// The nodes at `depth` whose parents are expanded, the likeliest first.
fn frontier(tree: &DraftTree, depth: usize) -> Vec<usize> {
    let nodes = &tree.nodes;
    let is_reached = |at: usize| at == ROOT || !nodes[nodes[at].parent].candidates.is_empty();
    let mut frontier: Vec<_> =
        (0..nodes.len()).filter(|&at| nodes[at].depth == depth && is_reached(at)).collect();
    frontier.sort_by(|&a, &b| nodes[b].acceptance.total_cmp(&nodes[a].acceptance));
    frontier
}

/// Prefills the draft model with what it lacks of the query's tokens and of `trunk`, which follows
/// them. Returns the last of those, at least one and at most `max_rows`, for the shared step.
fn catch_up(
    engine: &mut Engine,
    query: &DraftQuery<'_>,
    trunk: &[u32],
    max_rows: usize,
) -> Result<Vec<u32>, EngineError> {
    let sequence = query.slot.draft_sequence();
    let kept = query.in_draft.roll_back(engine, sequence, query.tokens, trunk);
    let mut missing = query.tokens.iter().chain(trunk).skip(kept).copied();
    let mut left = query.tokens.len() + trunk.len() - kept;
    while left > max_rows {
        let chunk = (left - max_rows.min(2)).min(engine.planned().chunk as usize);
        let tokens: Vec<_> = missing.by_ref().take(chunk).collect();
        engine.step(&[BatchEntry::new(sequence, &tokens, 0)])?;
        left -= chunk;
    }
    Ok(missing.collect())
}
