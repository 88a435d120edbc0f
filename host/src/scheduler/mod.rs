//! The scheduler: continuous batching, chunked prefill, a prefix cache and speculative decoding.
//!
//! A *step* is one forward pass. Where weights stream, a step costs about the same for one row as
//! for a dozen, so the scheduler fills each with as many useful rows as it can.
//!
//! | module | holds |
//! |---|---|
//! | this one | continuous batching: requests join and leave between steps |
//! | [`batch`] | chunked prefill: which tokens of which requests a step computes |
//! | [`prefix_cache`] | reuse of the KV cache and recurrent state of earlier requests |
//! | [`proposer`] | speculative decoding: which draft tokens a step verifies |
//! | [`draft`] | the tree of draft tokens, and its pruning to the rows that pay |
//! | [`ngram`], [`draft_model`] | the two sources of draft tokens: n-gram lookup and a draft model |
//! | [`acceptance`], [`cost_model`] | a draft token's acceptance rate, and the cost model |
//!
//! A caller admits requests, then in turn runs a [`step`](Scheduler::step) and takes the tokens
//! that it yielded. Every token is drawn from the target model's logits, by its request's own
//! sampler, one draw for each. An accepted draft token only means that the next row of logits is
//! already there. So neither speculation nor batching can change a request's tokens, whether
//! greedy or seeded.
//!
//! The engine is only a cache of the requests' tokens: each step first finds what it still holds
//! of them. That one rule rolls back rejected draft tokens, computes again those accepted off a
//! tree's trunk, reuses prefixes, and refills a restarted board.

mod acceptance;
mod batch;
mod cost_model;
mod draft;
mod draft_model;
mod ngram;
mod prefix_cache;
mod proposer;
mod request;
mod running;
mod slot;
#[cfg(test)]
mod tests;
mod timing;

use std::time::Instant;

use forebay_driver::engine::{BatchEntry, Engine};
use forebay_shared::kv::WINDOW_ROLLBACK;

use self::batch::ScheduledRequest;
use self::cost_model::StepCost;
use self::draft::{DraftQuery, DraftTree, ROOT};
pub(crate) use self::ngram::SCANNED_TOKENS;
use self::prefix_cache::{KnownPrefix, PrefixMatch};
use self::proposer::Proposer;
pub(crate) use self::proposer::SpeculationPolicy;
pub use self::request::Finish;
pub(crate) use self::request::{ModelLimits, Request};
pub(crate) use self::running::Preempted;
use self::running::Running;
pub(crate) use self::slot::SequenceSlot;
pub(crate) use self::timing::{Profiles, Timing};
use crate::error::Error;
use crate::sampler::{Candidates, Sampler, check_finite};

pub(crate) struct Scheduler {
    limits: ModelLimits,
    /// In the order of their admission.
    running: Vec<Running>,
    /// The least recently used comes first.
    idle: Vec<SequenceSlot>,
    proposer: Proposer,
    logits: Vec<f32>,
    candidates: Candidates,
    was_decoding: bool,
    pub timing: Timing,
    /// Empty unless the engine profiles.
    pub profiles: Profiles,
}

impl Scheduler {
    pub fn new(engine: &Engine, vocabulary: usize, policy: SpeculationPolicy) -> Self {
        let planned = engine.planned();
        Self {
            limits: ModelLimits { context: planned.context as usize, vocabulary },
            running: Vec::new(),
            idle: (0..planned.plan.max_sequences()).map(SequenceSlot).collect(),
            proposer: Proposer::new(engine, vocabulary, policy),
            logits: Vec::with_capacity(vocabulary),
            candidates: Candidates::with_capacity(vocabulary),
            was_decoding: false,
            timing: Timing::default(),
            profiles: Profiles::default(),
        }
    }

    pub fn limits(&self) -> ModelLimits {
        self.limits
    }

    /// Whether a sequence slot is free for another request.
    pub fn has_room(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Gives a request the sequence slot that holds the most of its prompt. There must be room.
    pub fn admit(&mut self, engine: &Engine, request: Request) -> Result<SequenceSlot, Error> {
        request.check(self.limits)?;
        assert!(self.has_room(), "a request is admitted only to a free sequence slot");
        let PrefixMatch { slot, prefix_source, cached_tokens, shared_tokens } =
            prefix_cache::choose(engine, &self.idle, &self.running, &request.prompt);
        self.idle.retain(|&idle| idle != slot);
        self.running.push(Running {
            slot,
            sampler: Sampler::new(request.sampling),
            tokens: request.prompt.clone(),
            highest_token: request.prompt.iter().copied().max().unwrap_or(0),
            in_target: KnownPrefix::default(),
            in_draft: KnownPrefix::default(),
            ngrams: self.proposer.ngram_index(),
            cached_tokens,
            prefix_source,
            shared_tokens,
            tree: DraftTree::default(),
            first_result: 0,
            node: None,
            finish: (request.max_tokens == 0).then_some(Finish::MaxTokens),
            request,
        });
        Ok(slot)
    }

    /// Ends a request, finished or not. What was computed for it stays in the prefix cache.
    pub fn release(&mut self, slot: SequenceSlot) {
        self.running.retain(|running| running.slot != slot);
        self.idle.push(slot);
    }

    /// Takes a request out of the batch and frees its sequence slot. Its tokens and its sampler's
    /// state are kept, so it goes on as if it had never stopped.
    pub fn preempt(&mut self, slot: SequenceSlot) -> Preempted {
        self.idle.push(slot);
        let running = self.running.remove(self.index(slot));
        // Another request may overwrite the sequences, and the budget has an index for each slot.
        Preempted(Running {
            in_target: KnownPrefix::default(),
            in_draft: KnownPrefix::default(),
            ngrams: self.proposer.ngram_index(),
            node: None,
            ..running
        })
    }

    /// Computes again only what the prefix cache has lost meanwhile. There must be room.
    pub fn resume(&mut self, engine: &Engine, Preempted(running): Preempted) -> SequenceSlot {
        let PrefixMatch { slot, prefix_source, .. } =
            prefix_cache::choose(engine, &self.idle, &self.running, &running.tokens);
        self.idle.retain(|&idle| idle != slot);
        self.running.push(Running { slot, prefix_source, ..running });
        slot
    }

    /// Empties the least recently used idle sequence that holds `min_tokens` or more. Returns
    /// whether there was one.
    pub fn evict_idle(&mut self, engine: &mut Engine, min_tokens: usize) -> bool {
        let is_long = |slot: &&SequenceSlot| engine.tokens(slot.sequence()).len() >= min_tokens;
        let Some(slot) = self.idle.iter().find(is_long) else { return false };
        engine.roll_back(slot.sequence(), 0);
        if self.proposer.has_draft_model() {
            engine.roll_back(slot.draft_sequence(), 0);
        }
        true
    }

    /// The heap of the requests' n-gram indexes, which the plan pays for.
    pub fn ngram_index_bytes(&self) -> usize {
        self.running.iter().map(|running| running.ngrams.heap_bytes()).sum()
    }

    /// Releases every request, and zeroes the timing.
    pub fn reset(&mut self) {
        while let Some(running) = self.running.first() {
            self.release(running.slot);
        }
        self.timing = Timing::default();
    }

    pub fn stop_at(&mut self, slot: SequenceSlot, stop_tokens: &[u32]) {
        let index = self.index(slot);
        self.running[index].request.stop_tokens = stop_tokens.to_vec();
    }

    pub fn finish(&self, slot: SequenceSlot) -> Option<Finish> {
        self.running[self.index(slot)].finish
    }

    /// The request's prompt.
    pub fn prompt(&self, slot: SequenceSlot) -> &[u32] {
        &self.running[self.index(slot)].request.prompt
    }

    /// The tokens that the request has yielded so far.
    pub fn answer(&self, slot: SequenceSlot) -> &[u32] {
        let Running { tokens, request, finish, .. } = &self.running[self.index(slot)];
        let stop_tokens = usize::from(*finish == Some(Finish::StopToken));
        &tokens[request.prompt.len()..tokens.len() - stop_tokens]
    }

    /// The request's prompt tokens that came from the prefix cache.
    pub fn cached_tokens(&self, slot: SequenceSlot) -> usize {
        self.running[self.index(slot)].cached_tokens
    }

    /// The request's prompt tokens that are still to be prefilled.
    pub fn prefill_tokens_left(&self, engine: &Engine, slot: SequenceSlot) -> usize {
        let running = &self.running[self.index(slot)];
        let is_prefilled = running.generated_tokens() > 0 || running.node.is_some();
        if is_prefilled || running.finish.is_some() {
            return 0;
        }
        let prompt = &running.request.prompt;
        let shared = running.in_target.shared(engine.tokens(slot.sequence()), prompt, &[]);
        prompt.len() - engine.rollback_length(slot.sequence(), shared)
    }

    /// The logits from which the last token was drawn.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// One forward pass. Tokens of the last step that were not taken are computed again.
    pub fn step(&mut self, engine: &mut Engine) -> Result<(), Error> {
        let started = Instant::now();
        prefix_cache::restore(engine, &mut self.running)?;
        let mut batch = batch::schedule(engine, &self.running);
        if batch.is_empty() {
            return Ok(());
        }
        let prefilling = batch
            .iter()
            .filter(|scheduled| self.running[scheduled.request].generated_tokens() == 0);
        let prompt_rows: usize = prefilling.map(|scheduled| scheduled.rows.len()).sum();
        if prompt_rows == 0 {
            self.add_draft_tokens(engine, &mut batch)?;
        }

        let before = engine.totals();
        let entries = batch.iter().map(|ScheduledRequest { request, rows, outputs, parents }| {
            BatchEntry::new(self.running[*request].slot.sequence(), rows, *outputs)
                .with_branches(parents)
        });
        engine.step(&entries.collect::<Vec<_>>())?;
        let mut first = 0;
        for scheduled in &batch {
            let running = &mut self.running[scheduled.request];
            running.first_result = first;
            running.node = (scheduled.outputs > 0).then_some(ROOT);
            first += scheduled.outputs;
        }

        let after = engine.totals();
        let timing = &mut self.timing;
        self.was_decoding = prompt_rows == 0;
        if let Some(profile) = engine.take_profile() {
            let Profiles { prefill, decode } = &mut self.profiles;
            if self.was_decoding { decode } else { prefill }.append(profile);
        }
        if self.was_decoding {
            let rows = batch.iter().map(|scheduled| scheduled.rows.len()).sum();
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
            timing.after_prefill = after;
            timing.tokens_after_prefill = 0;
        }
        Ok(())
    }

    /// Samples the request's next token, and follows it in the tree of draft tokens. `None` if
    /// that takes another step, or the request has finished.
    pub fn next_token(
        &mut self,
        engine: &Engine,
        slot: SequenceSlot,
    ) -> Result<Option<u32>, Error> {
        let started = Instant::now();
        let index = self.index(slot);
        let running = &mut self.running[index];
        let Some(node) = running.node.take().filter(|_| running.finish.is_none()) else {
            return Ok(None);
        };
        self.logits.resize(self.limits.vocabulary, 0.0);
        engine.read_result(running.first_result + node, &mut self.logits);
        let drawn = check_finite(&self.logits)
            .and_then(|()| running.sampler.sample(&self.logits, &mut self.candidates));
        let token = drawn.inspect_err(|_| running.finish = Some(Finish::Failed))?;

        self.proposer.learn(running, node, token);
        running.node = running.tree.child(node, token);
        self.timing.accepted_tokens += usize::from(running.node.is_some());
        running.tokens.push(token);
        running.highest_token = running.highest_token.max(token);
        if self.was_decoding {
            self.proposer.cost_model.record_token();
            self.timing.decode_tokens += 1;
            self.timing.tokens_after_prefill += 1;
            self.timing.decode += started.elapsed();
        }

        running.finish = match running.tokens_left(self.limits.context) {
            _ if running.request.stop_tokens.contains(&token) => Some(Finish::StopToken),
            0 if running.generated_tokens() == running.request.max_tokens => {
                Some(Finish::MaxTokens)
            }
            0 => Some(Finish::ContextFull),
            _ => None,
        };
        Ok((running.finish != Some(Finish::StopToken)).then_some(token))
    }

    fn add_draft_tokens(
        &mut self,
        engine: &mut Engine,
        batch: &mut [ScheduledRequest],
    ) -> Result<(), Error> {
        let rows: usize = batch.iter().map(|scheduled| scheduled.rows.len()).sum();
        let spare_rows = self.proposer.max_rows().saturating_sub(rows);
        if spare_rows == 0 || batch.iter().any(|scheduled| scheduled.outputs == 0) {
            return Ok(());
        }
        let find = |scheduled: &ScheduledRequest| {
            let running = &mut self.running[scheduled.request];
            running.ngrams.find(&running.tokens)
        };
        let ngrams: Vec<_> = batch.iter().map(find).collect();
        let queries = batch.iter().zip(ngrams).map(|(scheduled, ngram)| {
            let running = &self.running[scheduled.request];
            let max_depth = spare_rows.min(running.tokens_left(self.limits.context) - 1);
            let max_depth = max_depth.min(WINDOW_ROLLBACK as usize);
            let &Running { slot, ref tokens, highest_token, ref in_draft, .. } = running;
            DraftQuery { slot, tokens, highest_token, in_draft, ngram, max_depth }
        });
        let trees = self.proposer.propose(engine, &queries.collect::<Vec<_>>(), rows)?;
        for (scheduled, tree) in batch.iter_mut().zip(trees) {
            let root_row = scheduled.rows.len() - 1;
            scheduled.parents = tree.branch_parents().map(|parent| root_row + parent).collect();
            scheduled.rows.extend(tree.draft_tokens().iter().map(|node| node.token));
            scheduled.outputs = tree.nodes.len();
            self.timing.drafted_tokens += tree.draft_tokens().len();
            self.running[scheduled.request].tree = tree;
        }
        Ok(())
    }

    fn index(&self, slot: SequenceSlot) -> usize {
        let found = self.running.iter().position(|running| running.slot == slot);
        found.expect("a sequence slot is not used after its release")
    }
}
