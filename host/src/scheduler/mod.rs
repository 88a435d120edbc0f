//! Shares each pass over the weights among sequences, and among guesses at their next tokens.
//!
//! A caller admits jobs, then in turn makes a [`pass`](Scheduler::pass) and takes the tokens that it
//! yielded. Every token is drawn from the model's own logits, by its job's own sampler, one draw
//! for each. A right guess only means that the next row of logits is already there. So neither
//! guesses nor company can change a job's tokens, whether greedy or seeded.
//!
//! The engine is only a cache of the jobs' tokens: each pass first finds what it still holds of
//! them. That one rule undoes wrong guesses, reuses prefixes, and refills a restarted board.

mod draft;
mod guesser;
mod job;
mod lookup;
mod odds;
mod placement;
mod prices;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use forebay_driver::engine::{Engine, Feed, SequenceId, Totals};

use self::guesser::{Guess, Guesser};
pub use self::job::Finish;
pub(crate) use self::job::{Bounds, Job};
use self::placement::Place;
use self::prices::PassCost;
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
    pub decode_passes: usize,
    pub decode: Duration,
    /// The engine's totals when the last prompt was done.
    pub after_prefill: Totals,
    pub tokens_after_prefill: usize,
    pub guesses: usize,
    pub right_guesses: usize,
}

/// The place of an admitted job, until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(u32);

impl Slot {
    pub const FIRST: Self = Self(0);

    pub fn sequence(self) -> SequenceId {
        SequenceId { model: 0, slot: self.0 }
    }
}

#[derive(Debug)]
struct Running {
    slot: Slot,
    job: Job,
    sampler: Sampler,
    /// The prompt, then the answer.
    tokens: Vec<u32>,
    /// The prompt's tokens that the engine held already.
    cached: usize,
    /// Another sequence, from which the next pass copies them.
    donor: Option<Slot>,
    /// The last pass's results that are this job's and are not yet read.
    results: Range<usize>,
    /// The tokens that those results, after the first, take for granted.
    guesses: VecDeque<Guess>,
    finish: Option<Finish>,
}

impl Running {
    fn answered(&self) -> usize {
        self.tokens.len() - self.job.prompt.len()
    }

    /// How many more tokens it may have. A prompt that fills the context still yields one.
    fn room(&self, context: usize) -> usize {
        let most = (context - self.job.prompt.len()).max(1).min(self.job.max_tokens);
        most - self.answered()
    }
}

/// One job's rows in a pass.
struct Share {
    /// Its place among the running jobs.
    job: usize,
    rows: Vec<u32>,
    outputs: usize,
}

pub(crate) struct Scheduler {
    bounds: Bounds,
    /// In the order of their admission.
    running: Vec<Running>,
    /// The one that has been idle for longest comes first.
    idle: Vec<Slot>,
    guesser: Guesser,
    logits: Vec<f32>,
    was_decoding: bool,
    pub timing: Timing,
}

/// How a scheduler saves passes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub guesses: bool,
    /// Whether rows choose the weights that they need.
    pub has_experts: bool,
    /// What the engine's second model takes.
    pub draft: Option<Bounds>,
}

impl Scheduler {
    pub fn new(engine: &Engine, vocabulary: usize, policy: Policy) -> Self {
        let planned = engine.planned();
        let step = planned.plan.chips[0].plan.step;
        Self {
            bounds: Bounds { context: planned.context as usize, vocabulary },
            running: Vec::new(),
            idle: (0..step.runs.capacity()).map(Slot).collect(),
            guesser: Guesser::new(engine, vocabulary, policy),
            logits: Vec::new(),
            was_decoding: false,
            timing: Timing::default(),
        }
    }

    pub fn bounds(&self) -> Bounds {
        self.bounds
    }

    pub fn has_room(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Gives a job the slot in which most of its prompt is already computed. There must be room.
    pub fn admit(&mut self, engine: &Engine, job: Job) -> Result<Slot, Error> {
        job.check(self.bounds)?;
        let Place { slot, donor, cached } =
            placement::choose(engine, &self.idle, &self.running, &job.prompt);
        self.idle.retain(|&idle| idle != slot);
        self.running.push(Running {
            slot,
            sampler: Sampler::new(job.sampling),
            tokens: job.prompt.clone(),
            cached,
            donor,
            results: 0..0,
            guesses: VecDeque::new(),
            finish: (job.max_tokens == 0).then_some(Finish::MaxTokens),
            job,
        });
        Ok(slot)
    }

    /// Ends a job, finished or not. What was computed for it stays for later prompts.
    pub fn release(&mut self, slot: Slot) {
        self.running.retain(|running| running.slot != slot);
        self.idle.push(slot);
    }

    /// Ends every job, and starts the timing anew.
    pub fn reset(&mut self) {
        self.idle.extend(self.running.drain(..).map(|running| running.slot));
        self.timing = Timing::default();
    }

    pub fn stop_at(&mut self, slot: Slot, stop_tokens: &[u32]) {
        let index = self.index(slot);
        self.running[index].job.stop_tokens = stop_tokens.to_vec();
    }

    pub fn finish(&self, slot: Slot) -> Option<Finish> {
        self.running[self.index(slot)].finish
    }

    /// The tokens of the job's prompt that were not computed again.
    pub fn cached_tokens(&self, slot: Slot) -> usize {
        self.running[self.index(slot)].cached
    }

    /// The tokens of the job's prompt that are still to be computed.
    pub fn prompt_left(&self, engine: &Engine, slot: Slot) -> usize {
        let Running { job, results, finish, .. } = &self.running[self.index(slot)];
        let is_done = finish.is_some() || !results.is_empty();
        if is_done { 0 } else { job.prompt.len() - reusable(engine, slot.sequence(), &job.prompt) }
    }

    /// The logits from which the last token was drawn.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// One pass over the weights. Tokens of the last pass that were not taken are computed again.
    pub fn pass(&mut self, engine: &mut Engine) -> Result<(), Error> {
        let started = Instant::now();
        placement::restore(engine, &mut self.running)?;
        let mut shares = self.share_out(engine);
        if shares.is_empty() {
            return Ok(());
        }
        let of_prompts = shares.iter().filter(|share| self.running[share.job].answered() == 0);
        let prompt_rows: usize = of_prompts.map(|share| share.rows.len()).sum();
        if prompt_rows == 0 {
            self.add_guesses(engine, &mut shares)?;
        }

        let before = engine.totals();
        let feeds = shares.iter().map(|Share { job, rows, outputs }| Feed {
            sequence: self.running[*job].slot.sequence(),
            tokens: rows,
            outputs: *outputs,
        });
        engine.step(&feeds.collect::<Vec<_>>())?;
        let mut first = 0;
        for share in &shares {
            self.running[share.job].results = first..first + share.outputs;
            first += share.outputs;
        }

        let (timing, after) = (&mut self.timing, engine.totals());
        self.was_decoding = prompt_rows == 0;
        if self.was_decoding {
            let rows = shares.iter().map(|share| share.rows.len()).sum();
            let cost = PassCost::between(&before, &after, rows, started.elapsed());
            // A longer pass refills a restarted board.
            if rows <= self.guesser.most_rows() {
                self.guesser.prices.note_pass(&cost);
            }
            timing.decode_passes += 1;
            timing.decode += started.elapsed();
        } else {
            timing.prefill_tokens += prompt_rows;
            timing.prefill += started.elapsed();
            (timing.after_prefill, timing.tokens_after_prefill) = (after, 0);
        }
        Ok(())
    }

    /// The job's next token, unless that takes another pass or the job has finished.
    pub fn take(&mut self, engine: &Engine, slot: Slot) -> Result<Option<u32>, Error> {
        let (index, started) = (self.index(slot), Instant::now());
        let running = &mut self.running[index];
        let Some(result) = running.results.next().filter(|_| running.finish.is_none()) else {
            return Ok(None);
        };
        self.logits.resize(self.bounds.vocabulary, 0.0);
        engine.read_result(result, &mut self.logits);
        let drawn = running.sampler.sample(&self.logits);
        let token = drawn.inspect_err(|_| running.finish = Some(Finish::Failed))?;

        let guess = running.guesses.pop_front();
        self.guesser.learn(&running.tokens, guess, token);
        if guess.is_some_and(|guess| guess.token == token) {
            self.timing.right_guesses += 1;
        } else {
            running.results = 0..0;
        }
        running.tokens.push(token);
        if self.was_decoding {
            self.guesser.prices.note_token();
            self.timing.decode_tokens += 1;
            self.timing.tokens_after_prefill += 1;
            self.timing.decode += started.elapsed();
        }

        running.finish = match running.room(self.bounds.context) {
            _ if running.job.stop_tokens.contains(&token) => Some(Finish::StopToken),
            0 if running.answered() == running.job.max_tokens => Some(Finish::MaxTokens),
            0 => Some(Finish::ContextFull),
            _ => None,
        };
        Ok((running.finish != Some(Finish::StopToken)).then_some(token))
    }

    /// Every answer under way gets a row. Prompts get the rest, first come, first served.
    fn share_out(&self, engine: &Engine) -> Vec<Share> {
        let unseen = |it: &Running| engine.tokens(it.slot.sequence()).len()..it.tokens.len();
        let unfinished = self.running.iter().enumerate().filter(|(_, it)| it.finish.is_none());
        let mut wanted: Vec<_> = unfinished.map(|(job, running)| (job, unseen(running))).collect();
        wanted.sort_by_key(|(_, unseen)| unseen.len() > 1);

        // Passes of equal length, since a short last one would cost a whole pass for little.
        let total: usize = wanted.iter().map(|(_, unseen)| unseen.len()).sum();
        let passes = total.div_ceil(engine.planned().chunk as usize).max(1);
        let mut left = total.div_ceil(passes).max(wanted.len());
        let share = |(job, unseen): (usize, Range<usize>)| {
            let (tokens, rows) = (&self.running[job].tokens, unseen.len().min(left));
            left -= rows;
            let end = unseen.start + rows;
            let outputs = usize::from(end == tokens.len());
            (rows > 0).then(|| Share { job, rows: tokens[unseen.start..end].to_vec(), outputs })
        };
        wanted.into_iter().filter_map(share).collect()
    }

    fn add_guesses(&mut self, engine: &mut Engine, shares: &mut [Share]) -> Result<(), Error> {
        let rows: usize = shares.iter().map(|share| share.rows.len()).sum();
        let room = self.guesser.most_rows().saturating_sub(rows);
        if room == 0 || shares.iter().any(|share| share.outputs == 0) {
            return Ok(());
        }
        let asks = shares.iter().map(|share| {
            let running = &self.running[share.job];
            let most = room.min(running.room(self.bounds.context) - 1);
            guesser::Ask { slot: running.slot, tokens: &running.tokens, most }
        });
        let guessed = self.guesser.guess(engine, &asks.collect::<Vec<_>>(), room)?;
        for (share, guesses) in shares.iter_mut().zip(guessed) {
            share.rows.extend(guesses.iter().map(|guess| guess.token));
            share.outputs += guesses.len();
            self.timing.guesses += guesses.len();
            self.running[share.job].guesses = guesses.into();
        }
        Ok(())
    }

    fn index(&self, slot: Slot) -> usize {
        let found = self.running.iter().position(|running| running.slot == slot);
        found.expect("a slot is not used after its release")
    }
}

/// How many of `tokens` a sequence shares with them. The last is always computed, for its logits.
fn shared(engine: &Engine, sequence: SequenceId, tokens: &[u32]) -> usize {
    let held = engine.tokens(sequence).iter().zip(&tokens[..tokens.len() - 1]);
    held.take_while(|(held, wanted)| held == wanted).count()
}

/// How many of `tokens` a sequence can go on from.
fn reusable(engine: &Engine, sequence: SequenceId, tokens: &[u32]) -> usize {
    engine.reach(sequence, shared(engine, sequence, tokens))
}
