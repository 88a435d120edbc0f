//! The scheduler: continuous batching, chunked prefill, a prefix cache and speculative decoding.
//!
//! A *step* is one forward pass. Where weights stream, a step costs about the same for one row as
//! for a dozen, so the scheduler fills each with as many useful rows as it can.
//!
//! | module | holds |
//! |---|---|
//! | this one | continuous batching: requests join and leave between steps |
//! | [`step`], [`output`] | one forward pass, and the tokens and scores that it yields |
//! | [`batch`] | chunked prefill: which tokens of which requests a step computes |
//! | [`prefix_cache`] | reuse of the KV cache and recurrent state of earlier requests |
//! | [`disk_tier`] | the same across restarts, through the prefix cache on disk |
//! | [`scoring`] | reuse of the scores of an earlier prompt |
//! | [`proposer`] | speculative decoding: which draft tokens a step verifies |
//! | [`draft`] | the tree of draft tokens, and its pruning to the rows that pay |
//! | [`ngram`], [`draft_model`], [`mtp`] | the sources of draft tokens: n-gram lookup, a draft model, an MTP head |
//! | [`acceptance`], [`candidates`], [`cost_model`] | a draft token's acceptance rate, and the cost model |
//!
//! A caller admits requests, then in turn runs a [`step`](Scheduler::step) and takes the tokens
//! that it yielded. Every token is drawn from the target model's logits, by its request's own
//! chain of logit processors, one draw for each. An accepted draft token only means that the next
//! row of logits is already there. So neither speculation nor batching can change a request's
//! tokens, whether greedy or seeded. A token that a processor forces needs no logits: it is handed
//! out at once, and the next step computes it along with the others (jump-forward decoding).
//!
//! The engine is only a cache of the requests' tokens: each step first finds what it still holds
//! of them. That one rule rolls back rejected draft tokens, computes again those accepted off a
//! tree's trunk, reuses prefixes, and refills a restarted board.

mod acceptance;
mod batch;
mod candidates;
mod cost_model;
mod disk_tier;
mod draft;
mod draft_model;
mod mtp;
mod ngram;
mod output;
mod prefix_cache;
mod proposer;
mod request;
mod running;
mod scoring;
mod slot;
mod step;
#[cfg(test)]
mod tests;
mod timing;

use std::mem;

use forebay_driver::engine::Engine;

pub(crate) use self::disk_tier::DiskTier;
use self::disk_tier::OnDisk;
use self::draft::DraftTree;
use self::mtp::Followed;
pub(crate) use self::mtp::MAX_MTP_TOKENS;
pub(crate) use self::ngram::SCANNED_TOKENS;
use self::prefix_cache::{KnownPrefix, PrefixMatch};
use self::proposer::Proposer;
pub(crate) use self::proposer::SpeculationPolicy;
pub use self::request::{Finish, ModelLimits, Request};
pub(crate) use self::running::{Preempted, Running};
pub(crate) use self::scoring::SCORE_CACHE_BYTES;
use self::scoring::ScoreCache;
pub(crate) use self::slot::SequenceSlot;
pub use self::timing::Counters;
pub(crate) use self::timing::{Profiles, Timing};
use crate::error::Error;
use crate::sampler::{Candidates, Chain};

pub(crate) struct Scheduler {
    limits: ModelLimits,
    /// The model's own.
    stop_tokens: Vec<u32>,
    /// In the order of their admission.
    running: Vec<Running>,
    /// The least recently used comes first.
    idle: Vec<SequenceSlot>,
    proposer: Proposer,
    scores: ScoreCache,
    logits: Vec<f32>,
    candidates: Candidates,
    was_decoding: bool,
    /// The tokens that the model bans, in every request.
    pub suppressed_tokens: Vec<u32>,
    pub disk_tier: Option<DiskTier>,
    pub timing: Timing,
    /// Empty unless the engine profiles.
    pub profiles: Profiles,
}

impl Scheduler {
    pub fn new(
        engine: &Engine,
        vocabulary: usize,
        stop_tokens: &[u32],
        policy: SpeculationPolicy,
        score_cache_bytes: usize,
    ) -> Self {
        let planned = engine.planned();
        Self {
            limits: ModelLimits { context: planned.context as usize, vocabulary },
            stop_tokens: stop_tokens.to_vec(),
            running: Vec::new(),
            idle: (0..planned.plan.max_sequences()).map(SequenceSlot).collect(),
            proposer: Proposer::new(engine, vocabulary, policy),
            scores: ScoreCache::new(score_cache_bytes),
            logits: Vec::with_capacity(vocabulary),
            candidates: Candidates::with_capacity(vocabulary),
            was_decoding: false,
            suppressed_tokens: Vec::new(),
            disk_tier: None,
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
    pub fn admit(&mut self, engine: &Engine, mut request: Request) -> Result<SequenceSlot, Error> {
        request.check(self.limits)?;
        assert!(self.has_room(), "a request is admitted only to a free sequence slot");
        let length = request.prompt.len();
        request.scoring.iter_mut().for_each(|it| it.top_k = it.top_k.min(self.limits.vocabulary));
        // A token whose successor is still to be scored must be computed, even if it is cached.
        let reusable =
            request.scoring.map_or(length, |it| self.scores.first_missing(&request.prompt, it));
        let PrefixMatch { slot, prefix_source, cached_tokens, shared_tokens } =
            prefix_cache::choose(engine, &self.idle, &self.running, &request.prompt[..reusable]);
        self.idle.retain(|&idle| idle != slot);
        let mut bias = mem::take(&mut request.logit_bias);
        bias.extend(self.suppressed_tokens.iter().map(|&token| (token, f32::NEG_INFINITY)));
        let processors = mem::take(&mut request.processors);
        let mut running = Running {
            slot,
            chain: Chain::new(request.sampling, &request.prompt, bias, processors),
            tokens: request.prompt.clone(),
            highest_token: request.prompt.iter().copied().max().unwrap_or(0),
            in_target: KnownPrefix::default(),
            in_draft: KnownPrefix::default(),
            in_mtp_head: Followed::default(),
            ngrams: self.proposer.ngram_index(),
            cached_tokens,
            prefix_source,
            shared_tokens,
            on_disk: OnDisk::default(),
            is_prefilled: false,
            unscored: request.scoring.map_or(length, |scoring| scoring.first)..length,
            score_results: 0..0,
            is_waiting: false,
            rowless_tokens: 0,
            tree: DraftTree::default(),
            first_result: 0,
            node: None,
            finish: None,
            request,
        };
        running.update_finish(self.limits.context);
        self.running.push(running);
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
        let mut running = self.running.remove(self.index(slot));
        running.discard_results();
        // Another request may overwrite the sequences, and the budget has an index for each slot.
        Preempted(Box::new(Running {
            in_target: KnownPrefix::default(),
            in_draft: KnownPrefix::default(),
            in_mtp_head: Followed::default(),
            ngrams: self.proposer.ngram_index(),
            ..running
        }))
    }

    /// Computes again only what the prefix cache has lost meanwhile. There must be room.
    pub fn resume(&mut self, engine: &Engine, Preempted(running): Preempted) -> SequenceSlot {
        let PrefixMatch { slot, prefix_source, .. } =
            prefix_cache::choose(engine, &self.idle, &self.running, running.context());
        self.idle.retain(|&idle| idle != slot);
        self.running.push(Running { slot, prefix_source, ..*running });
        slot
    }

    /// Empties the least recently used idle sequence that holds `min_tokens` or more. Returns
    /// whether there was one.
    pub fn evict_idle(&mut self, engine: &mut Engine, min_tokens: usize) -> bool {
        let is_long = |slot: &&SequenceSlot| engine.tokens(slot.sequence()).len() >= min_tokens;
        let Some(slot) = self.idle.iter().find(is_long) else { return false };
        engine.roll_back(slot.sequence(), 0);
        if self.proposer.has_draft_sequences() {
            engine.roll_back(slot.draft_sequence(), 0);
        }
        true
    }

    /// The heap of the requests' n-gram indexes, which the plan pays for.
    pub fn ngram_index_bytes(&self) -> usize {
        self.running.iter().map(|running| running.ngrams.heap_bytes()).sum()
    }

    pub fn release_all(&mut self) {
        while let Some(running) = self.running.first() {
            self.release(running.slot);
        }
    }

    /// Releases every request, and zeroes the timing.
    pub fn reset(&mut self) {
        self.release_all();
        self.timing = Timing::default();
    }

    pub fn state(&self, slot: SequenceSlot) -> &Running {
        &self.running[self.index(slot)]
    }

    pub fn stop_at(&mut self, slot: SequenceSlot, stop_tokens: &[u32]) {
        let index = self.index(slot);
        self.running[index].request.stop_tokens = Some(stop_tokens.to_vec());
    }

    pub fn finish(&self, slot: SequenceSlot) -> Option<Finish> {
        self.running[self.index(slot)].finish
    }

    /// The request's prompt.
    #[cfg(feature = "cli")]
    pub fn prompt(&self, slot: SequenceSlot) -> &[u32] {
        &self.running[self.index(slot)].request.prompt
    }

    /// The tokens that the request has yielded so far.
    #[cfg(feature = "cli")]
    pub fn answer(&self, slot: SequenceSlot) -> &[u32] {
        self.state(slot).answer()
    }

    /// The request's prompt tokens that came from the prefix cache.
    pub fn cached_tokens(&self, slot: SequenceSlot) -> usize {
        self.running[self.index(slot)].cached_tokens
    }

    /// The request's prompt tokens that are still to be prefilled. While it is scored, those that
    /// only lead up to the first score.
    pub fn prefill_tokens_left(&self, engine: &Engine, slot: SequenceSlot) -> usize {
        let running = self.state(slot);
        let has_scores = running.is_waiting
            || !running.score_results.is_empty()
            || self.scores.should_wait(engine, running, &[]);
        if running.is_prefilled || has_scores || running.finish.is_some() {
            return 0;
        }
        let context = running.context();
        let prompt = &context[..context.len().min(running.request.prompt.len())];
        let shared = running.in_target.shared(engine.tokens(slot.sequence()), prompt, &[]);
        prompt.len() - engine.rollback_length(slot.sequence(), shared)
    }

    /// The model's logits for the last token. There are none if that was taken without.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    fn index(&self, slot: SequenceSlot) -> usize {
        let found = self.running.iter().position(|running| running.slot == slot);
        found.expect("a sequence slot is not used after its release")
    }
}
