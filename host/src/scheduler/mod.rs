//! Shares each pass over the weights among sequences, and among guesses at their next tokens.
//!
//! A caller admits jobs, then in turn makes a [`step`](Scheduler::step) and takes the tokens that it
//! yielded. Every token is drawn from the model's own logits, by its job's own sampler, one draw
//! for each. A right guess only means that the next row of logits is already there. So neither
//! guesses nor company can change a job's tokens, whether greedy or seeded.
//!
//! The engine is only a cache of the jobs' tokens: each pass first finds what it still holds of
//! them. That one rule undoes wrong guesses, reuses prefixes, and refills a restarted board.

mod acceptance;
mod cost_model;
mod draft_model;
mod ngram;
mod prefix_cache;
mod proposer;
mod request;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use forebay_driver::engine::{BatchEntry, Engine, SequenceId, Totals};

use self::cost_model::StepCost;
use self::prefix_cache::PrefixMatch;
use self::proposer::{DraftToken, Proposer};
pub use self::request::Finish;
pub(crate) use self::request::{ModelLimits, Request};
use crate::error::Error;
use crate::sampler::Sampler;

/// What the passes so far have taken. One with any rows of a prompt counts as prefill.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    /// The prompts' tokens that had to be computed.
    pub prefill_tokens: usize,
    pub prefill: Duration,
    /// The tokens that the other passes yielded.
    pub decode_tokens: usize,
    pub decode_steps: usize,
    pub decode: Duration,
    /// The engine's totals when the last prompt was done.
    pub after_prefill: Totals,
    pub tokens_after_prefill: usize,
    pub draft_tokens: usize,
    pub accepted_tokens: usize,
}

/// The place of an admitted job, until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SequenceSlot(u32);

impl SequenceSlot {
    pub const FIRST: Self = Self(0);

    pub fn sequence(self) -> SequenceId {
        SequenceId { model: 0, slot: self.0 }
    }
}

#[derive(Debug)]
struct Running {
    slot: SequenceSlot,
    request: Request,
    sampler: Sampler,
    /// The prompt, then the answer.
    tokens: Vec<u32>,
    /// The prompt's tokens that the engine held already.
    cached: usize,
    /// Another sequence, from which the next pass copies them.
    prefix_source: Option<SequenceSlot>,
    /// The last pass's results that are this job's and are not yet read.
    results: Range<usize>,
    /// The tokens that those results, after the first, take for granted.
    draft_tokens: VecDeque<DraftToken>,
    finish: Option<Finish>,
}

impl Running {
    fn answered(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// How many more tokens it may have. A prompt that fills the context still yields one.
    fn room(&self, context: usize) -> usize {
        let max = (context - self.request.prompt.len()).max(1).min(self.request.max_tokens);
        max - self.answered()
    }
}

/// One job's rows in a pass.
struct ScheduledRequest {
    /// Its place among the running jobs.
    request: usize,
    rows: Vec<u32>,
    outputs: usize,
}

pub(crate) struct Scheduler {
    limits: ModelLimits,
    /// In the order of their admission.
    running: Vec<Running>,
    /// The one that has been idle for longest comes first.
    idle: Vec<SequenceSlot>,
    proposer: Proposer,
    logits: Vec<f32>,
    was_decoding: bool,
    pub timing: Timing,
}

/// How a scheduler saves passes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub speculates: bool,
    /// Whether rows choose the weights that they need.
    pub has_experts: bool,
    /// What the engine's second model takes.
    pub draft: Option<ModelLimits>,
}

impl Scheduler {
    pub fn new(engine: &Engine, vocabulary: usize, policy: Policy) -> Self {
        let planned = engine.planned();
        Self {
            limits: ModelLimits { context: planned.context as usize, vocabulary },
            running: Vec::new(),
            idle: (0..planned.plan.max_sequences()).map(SequenceSlot).collect(),
            proposer: Proposer::new(engine, vocabulary, policy),
            logits: Vec::new(),
            was_decoding: false,
            timing: Timing::default(),
        }
    }

    pub fn limits(&self) -> ModelLimits {
        self.limits
    }

    pub fn has_room(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Gives a job the slot in which most of its prompt is already computed. There must be room.
    pub fn admit(&mut self, engine: &Engine, request: Request) -> Result<SequenceSlot, Error> {
        request.check(self.limits)?;
        let PrefixMatch { slot, prefix_source, cached } =
            prefix_cache::choose(engine, &self.idle, &self.running, &request.prompt);
        self.idle.retain(|&idle| idle != slot);
        self.running.push(Running {
            slot,
            sampler: Sampler::new(request.sampling),
            tokens: request.prompt.clone(),
            cached,
            prefix_source,
            results: 0..0,
            draft_tokens: VecDeque::new(),
            finish: (request.max_tokens == 0).then_some(Finish::MaxTokens),
            request,
        });
        Ok(slot)
    }

    /// Ends a job, finished or not. What was computed for it stays for later prompts.
    pub fn release(&mut self, slot: SequenceSlot) {
        self.running.retain(|running| running.slot != slot);
        self.idle.push(slot);
    }

    /// Ends every job, and starts the timing anew.
    pub fn reset(&mut self) {
        self.idle.extend(self.running.drain(..).map(|running| running.slot));
        self.timing = Timing::default();
    }

    pub fn stop_at(&mut self, slot: SequenceSlot, stop_tokens: &[u32]) {
        let index = self.index(slot);
        self.running[index].request.stop_tokens = stop_tokens.to_vec();
    }

    pub fn finish(&self, slot: SequenceSlot) -> Option<Finish> {
        self.running[self.index(slot)].finish
    }

    /// The tokens of the job's prompt that were not computed again.
    pub fn cached_tokens(&self, slot: SequenceSlot) -> usize {
        self.running[self.index(slot)].cached
    }

    /// The tokens of the job's prompt that are still to be computed.
    pub fn prompt_left(&self, engine: &Engine, slot: SequenceSlot) -> usize {
        let Running { request, results, finish, .. } = &self.running[self.index(slot)];
        let is_done = finish.is_some() || !results.is_empty();
        if is_done {
            0
        } else {
            request.prompt.len() - reusable(engine, slot.sequence(), &request.prompt)
        }
    }

    /// The logits from which the last token was drawn.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// One pass over the weights. Tokens of the last pass that were not taken are computed again.
    pub fn step(&mut self, engine: &mut Engine) -> Result<(), Error> {
        let started = Instant::now();
        prefix_cache::restore(engine, &mut self.running)?;
        let mut batch = self.schedule(engine);
        if batch.is_empty() {
            return Ok(());
        }
        let of_prompts =
            batch.iter().filter(|scheduled| self.running[scheduled.request].answered() == 0);
        let prompt_rows: usize = of_prompts.map(|scheduled| scheduled.rows.len()).sum();
        if prompt_rows == 0 {
            self.add_draft_tokens(engine, &mut batch)?;
        }

        let before = engine.totals();
        let entries = batch.iter().map(|ScheduledRequest { request, rows, outputs }| BatchEntry {
            sequence: self.running[*request].slot.sequence(),
            tokens: rows,
            outputs: *outputs,
        });
        engine.step(&entries.collect::<Vec<_>>())?;
        let mut first = 0;
        for scheduled in &batch {
            self.running[scheduled.request].results = first..first + scheduled.outputs;
            first += scheduled.outputs;
        }

        let (timing, after) = (&mut self.timing, engine.totals());
        self.was_decoding = prompt_rows == 0;
        if self.was_decoding {
            let rows = batch.iter().map(|scheduled| scheduled.rows.len()).sum();
            let cost = StepCost::between(&before, &after, rows, started.elapsed());
            // A longer pass refills a restarted board.
            if rows <= self.proposer.max_rows() {
                self.proposer.cost_model.record_step(&cost);
            }
            timing.decode_steps += 1;
            timing.decode += started.elapsed();
        } else {
            timing.prefill_tokens += prompt_rows;
            timing.prefill += started.elapsed();
            (timing.after_prefill, timing.tokens_after_prefill) = (after, 0);
        }
        Ok(())
    }

    /// The job's next token, unless that takes another pass or the job has finished.
    pub fn next_token(
        &mut self,
        engine: &Engine,
        slot: SequenceSlot,
    ) -> Result<Option<u32>, Error> {
        let (index, started) = (self.index(slot), Instant::now());
        let running = &mut self.running[index];
        let Some(result) = running.results.next().filter(|_| running.finish.is_none()) else {
            return Ok(None);
        };
        self.logits.resize(self.limits.vocabulary, 0.0);
        engine.read_result(result, &mut self.logits);
        let drawn = running.sampler.sample(&self.logits);
        let token = drawn.inspect_err(|_| running.finish = Some(Finish::Failed))?;

        let draft_token = running.draft_tokens.pop_front();
        self.proposer.learn(&running.tokens, draft_token, token);
        if draft_token.is_some_and(|draft_token| draft_token.token == token) {
            self.timing.accepted_tokens += 1;
        } else {
            running.results = 0..0;
        }
        running.tokens.push(token);
        if self.was_decoding {
            self.proposer.cost_model.record_token();
            self.timing.decode_tokens += 1;
            self.timing.tokens_after_prefill += 1;
            self.timing.decode += started.elapsed();
        }

        running.finish = match running.room(self.limits.context) {
            _ if running.request.stop_tokens.contains(&token) => Some(Finish::StopToken),
            0 if running.answered() == running.request.max_tokens => Some(Finish::MaxTokens),
            0 => Some(Finish::ContextFull),
            _ => None,
        };
        Ok((running.finish != Some(Finish::StopToken)).then_some(token))
    }

    /// Every answer under way gets a row. Prompts get the rest, first come, first served.
    fn schedule(&self, engine: &Engine) -> Vec<ScheduledRequest> {
        let unseen = |it: &Running| engine.tokens(it.slot.sequence()).len()..it.tokens.len();
        let unfinished = self.running.iter().enumerate().filter(|(_, it)| it.finish.is_none());
        let mut wanted: Vec<_> =
            unfinished.map(|(request, running)| (request, unseen(running))).collect();
        wanted.sort_by_key(|(_, unseen)| unseen.len() > 1);

        // Passes of equal length, since a short last one would cost a whole pass for little.
        let total: usize = wanted.iter().map(|(_, unseen)| unseen.len()).sum();
        let steps = total.div_ceil(engine.planned().chunk as usize).max(1);
        let mut left = total.div_ceil(steps).max(wanted.len());
        let scheduled = |(request, unseen): (usize, Range<usize>)| {
            let (tokens, rows) = (&self.running[request].tokens, unseen.len().min(left));
            left -= rows;
            let end = unseen.start + rows;
            let outputs = usize::from(end == tokens.len());
            (rows > 0).then(|| ScheduledRequest {
                request,
                rows: tokens[unseen.start..end].to_vec(),
                outputs,
            })
        };
        wanted.into_iter().filter_map(scheduled).collect()
    }

    fn add_draft_tokens(
        &mut self,
        engine: &mut Engine,
        batch: &mut [ScheduledRequest],
    ) -> Result<(), Error> {
        let rows: usize = batch.iter().map(|scheduled| scheduled.rows.len()).sum();
        let room = self.proposer.max_rows().saturating_sub(rows);
        if room == 0 || batch.iter().any(|scheduled| scheduled.outputs == 0) {
            return Ok(());
        }
        let queries = batch.iter().map(|scheduled| {
            let running = &self.running[scheduled.request];
            let max = room.min(running.room(self.limits.context) - 1);
            proposer::DraftQuery { slot: running.slot, tokens: &running.tokens, max }
        });
        let proposed = self.proposer.propose(engine, &queries.collect::<Vec<_>>(), room)?;
        for (scheduled, draft_tokens) in batch.iter_mut().zip(proposed) {
            scheduled.rows.extend(draft_tokens.iter().map(|draft_token| draft_token.token));
            scheduled.outputs += draft_tokens.len();
            self.timing.draft_tokens += draft_tokens.len();
            self.running[scheduled.request].draft_tokens = draft_tokens.into();
        }
        Ok(())
    }

    fn index(&self, slot: SequenceSlot) -> usize {
        let found = self.running.iter().position(|running| running.slot == slot);
        found.expect("a slot is not used after its release")
    }
}

/// How many of `tokens` a sequence shares with them. The last is always computed, for its logits.
fn common_prefix(engine: &Engine, sequence: SequenceId, tokens: &[u32]) -> usize {
    let held = engine.tokens(sequence).iter().zip(&tokens[..tokens.len() - 1]);
    held.take_while(|(held, wanted)| held == wanted).count()
}

/// How many of `tokens` a sequence can go on from.
fn reusable(engine: &Engine, sequence: SequenceId, tokens: &[u32]) -> usize {
    engine.rollback_length(sequence, common_prefix(engine, sequence, tokens))
}
