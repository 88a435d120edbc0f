//! One step: schedules a batch, fills its spare rows with forced tokens and draft tokens, runs the
//! forward pass, and tells each request where its results are.

use std::time::Instant;

use forebay_driver::engine::{BatchEntry, Engine};
use forebay_shared::kv::WINDOW_ROLLBACK;

use super::batch::{self, ScheduledRequest};
use super::cost_model::StepCost;
use super::draft::{DraftQuery, DraftTree, ROOT};
use super::running::Running;
use super::{Profiles, Scheduler, prefix_cache};
use crate::error::Error;

impl Scheduler {
    /// One forward pass. Tokens of the last step that were not taken are computed again.
    pub fn step(&mut self, engine: &mut Engine) -> Result<(), Error> {
        self.discard_results();
        self.follow_with_mtp_head(engine)?;
        let started = Instant::now();
        prefix_cache::restore(engine, &mut self.running, &self.scores)?;
        if let Some(tier) = &mut self.disk_tier {
            tier.before_step(engine, &mut self.running, &mut self.timing)?;
        }
        let mut batch = batch::schedule(engine, &self.running);
        if batch.is_empty() {
            return Ok(());
        }
        let prefilling = batch.iter().filter(|it| self.running[it.request].is_in_prompt());
        let prompt_rows: usize = prefilling.map(|scheduled| scheduled.prompt_rows).sum();
        if prompt_rows == 0 && batch.iter().all(|scheduled| scheduled.outputs > 0) {
            self.add_forced_tokens(engine, &mut batch);
            self.add_draft_tokens(engine, &mut batch)?;
        }

        if let Some(head) = &mut self.proposer.mtp_head {
            head.feed.catch_up(engine)?;
        }

        let before = engine.totals();
        let entries =
            batch.iter().map(|ScheduledRequest { request, rows, outputs, parents, .. }| {
                BatchEntry::new(self.running[*request].slot.sequence(), rows, *outputs)
                    .with_branches(parents)
            });
        engine.step(&entries.collect::<Vec<_>>())?;
        if let Some(head) = &mut self.proposer.mtp_head {
            head.feed.keep_states(engine, &batch, &mut self.running);
        }
        if let Some(tier) = &mut self.disk_tier {
            batch
                .iter()
                .try_for_each(|it| tier.after_step(engine, &mut self.running[it.request]))?;
        }
        self.assign_results(&batch);

        let after = engine.totals();
        let timing = &mut self.timing;
        timing.streamed_bytes +=
            after.disk.streamed_bytes.saturating_sub(before.disk.streamed_bytes);
        self.was_decoding = prompt_rows == 0;
        if let Some(profile) = engine.take_profile() {
            let Profiles { prefill, decode } = &mut self.profiles;
            if self.was_decoding { decode } else { prefill }.append(profile);
        }
        if self.was_decoding {
            let rows = row_count(&batch);
            let cost = StepCost::between(&before, &after, rows, started.elapsed());
            // A longer step refills a restarted board, and would mislead the cost model.
            if rows <= self.proposer.max_rows() {
                self.proposer.cost_model.record_step(&cost);
            }
            timing.decode_steps += 1;
            timing.decode += started.elapsed();
        } else {
            timing.prefill_tokens += prompt_rows;
            timing.prefill += started.elapsed();
            #[cfg(feature = "cli")]
            {
                timing.after_prefill = after;
            }
            timing.tokens_after_prefill = 0;
        }
        Ok(())
    }

    /// For when the engine no longer has the last step's results.
    pub fn discard_results(&mut self) {
        self.running.iter_mut().for_each(Running::discard_results);
    }

    /// Hands the MTP head the last step's rows, now that the tokens after them are known. It takes a
    /// prompt's at once, so that their time counts as prefill.
    fn follow_with_mtp_head(&mut self, engine: &mut Engine) -> Result<(), Error> {
        let Some(head) = &mut self.proposer.mtp_head else { return Ok(()) };
        let started = Instant::now();
        head.feed.follow(engine, &mut self.running)?;
        if self.was_decoding {
            self.timing.decode += started.elapsed();
        } else {
            head.feed.catch_up(engine)?;
            self.timing.prefill += started.elapsed();
        }
        Ok(())
    }

    /// A request's results are the scores of its prompt, then the nodes of its tree.
    fn assign_results(&mut self, batch: &[ScheduledRequest]) {
        let mut first = 0;
        for &ScheduledRequest { request, outputs, .. } in batch {
            let running = &mut self.running[request];
            let scores = outputs.min(running.unscored.len());
            running.score_results = first..first + scores;
            running.first_result = first + scores;
            running.node = (outputs > scores).then_some(ROOT);
            if outputs > scores && !std::mem::replace(&mut running.is_prefilled, true) {
                self.timing.cached_tokens += running.cached_tokens;
            }
            first += outputs;
        }
    }

    /// Forced tokens that need logits go in as draft tokens that are sure to be accepted. The others
    /// were handed out without, and are rows of the batch already.
    fn add_forced_tokens(&mut self, engine: &Engine, batch: &mut [ScheduledRequest]) {
        let planned = engine.planned();
        let spare_rows = (planned.chunk as usize).saturating_sub(row_count(batch));
        let mut spare_rows = spare_rows.min(planned.plan.max_outputs() as usize - batch.len());
        for scheduled in batch {
            let running = &mut self.running[scheduled.request];
            let max = spare_rows.min(running.tokens_left(self.limits.context) - 1);
            let forced = running.chain.forced_tokens().iter().copied().take(max);
            let known = forced.take_while(|&token| (token as usize) < self.limits.vocabulary);
            let tree = DraftTree::chain(known);
            spare_rows -= tree.draft_tokens().len();
            attach(tree, scheduled, running);
        }
    }

    fn add_draft_tokens(
        &mut self,
        engine: &mut Engine,
        batch: &mut [ScheduledRequest],
    ) -> Result<(), Error> {
        let rows = row_count(batch);
        let spare_rows = self.proposer.max_rows().saturating_sub(rows);
        if spare_rows == 0 {
            return Ok(());
        }
        let is_free = |scheduled: &&mut ScheduledRequest| {
            self.running[scheduled.request].chain.forced_tokens().is_empty()
        };
        let drafting: Vec<_> = batch.iter_mut().filter(is_free).collect();
        let find = |scheduled: &&mut ScheduledRequest| {
            let running = &mut self.running[scheduled.request];
            running.ngrams.find(&running.tokens)
        };
        let ngrams: Vec<_> = drafting.iter().map(find).collect();
        let queries = drafting.iter().zip(ngrams).map(|(scheduled, ngram)| {
            let running = &self.running[scheduled.request];
            let max_depth = spare_rows.min(running.tokens_left(self.limits.context) - 1);
            let max_depth = max_depth.min(WINDOW_ROLLBACK as usize);
            let &Running { slot, ref tokens, highest_token, ref in_draft, .. } = running;
            DraftQuery { slot, tokens, highest_token, in_draft, ngram, max_depth }
        });
        let trees = self.proposer.propose(engine, &queries.collect::<Vec<_>>(), rows)?;
        for (scheduled, mut tree) in drafting.into_iter().zip(trees) {
            let running = &mut self.running[scheduled.request];
            if running.chain.has_processors() {
                tree.keep_allowed(|draft| running.chain.allowed_tokens(draft));
            }
            self.timing.drafted_tokens += tree.draft_tokens().len();
            let candidates = tree.draft_tokens().iter().filter(|node| tree.is_candidate(node));
            self.timing.drafted_candidates += candidates.count();
            attach(tree, scheduled, running);
        }
        Ok(())
    }
}

/// Gives each node of `tree` a row and a result, after the request's last token.
fn attach(tree: DraftTree, scheduled: &mut ScheduledRequest, running: &mut Running) {
    let root_row = scheduled.rows.len() - 1;
    scheduled.parents = tree.branch_parents().map(|parent| root_row + parent).collect();
    scheduled.rows.extend(tree.draft_tokens().iter().map(|node| node.token));
    scheduled.outputs = tree.nodes.len();
    running.tree = tree;
}

fn row_count(batch: &[ScheduledRequest]) -> usize {
    batch.iter().map(|scheduled| scheduled.rows.len()).sum()
}
