//! The prefix cache (automatic prefix caching): a request reuses the KV cache and recurrent state
//! of any sequence, idle or running, that starts with the same tokens.
//!
//! It has no index of its own. It compares a prompt with the tokens that the engine holds.

use std::cell::Cell;

use forebay_driver::engine::{Engine, EngineError, SequenceId};
use forebay_shared::kv::WINDOW_ROLLBACK;

use super::running::Running;
use super::scoring::ScoreCache;
use super::slot::{DRAFT_MODEL, SequenceSlot, TARGET_MODEL};

/// How many of a request's tokens its sequence is known to hold, so that a step compares only those
/// that have come since. While a request runs, all that another can do to its sequence is to shorten it.
#[derive(Debug, Default)]
pub(super) struct KnownPrefix(Cell<usize>);

impl KnownPrefix {
    /// The length of the prefix that `held` shares with `tokens` and then `draft`. It leaves out
    /// their last, which is always computed, for its logits.
    pub fn shared(&self, held: &[u32], tokens: &[u32], draft: &[u32]) -> usize {
        let held = &held[..held.len().min(tokens.len() + draft.len() - 1)];
        let known = self.0.get().min(held.len()).min(tokens.len());
        let pairs = held[known..].iter().zip(tokens[known..].iter().chain(draft));
        let agreeing = pairs.take_while(|(held, wanted)| held == wanted).count();
        #[cfg(test)]
        super::tests::COMPARED_TOKENS.set(super::tests::COMPARED_TOKENS.get() + agreeing);
        known + agreeing
    }

    /// Rolls `sequence` back into that prefix. Returns the length that is left.
    pub fn roll_back(
        &self,
        engine: &mut Engine,
        sequence: SequenceId,
        tokens: &[u32],
        draft: &[u32],
    ) -> usize {
        let kept = engine.roll_back(sequence, self.shared(engine.tokens(sequence), tokens, draft));
        self.0.set(kept.min(tokens.len()));
        kept
    }
}

pub(super) struct PrefixMatch {
    pub slot: SequenceSlot,
    /// Another sequence that holds more of the prompt.
    pub prefix_source: Option<SequenceSlot>,
    pub cached_tokens: usize,
    /// Where later requests are likely to diverge from this one, such as after the system prompt.
    pub shared_tokens: usize,
}

/// A request takes over an idle sequence that is mostly its own prompt. Otherwise it evicts the
/// least recently used, so that a shared system prompt does not cost a conversation its cache.
pub(super) fn choose(
    engine: &Engine,
    idle: &[SequenceSlot],
    running: &[Running],
    prompt: &[u32],
) -> PrefixMatch {
    let hits = |slot: &SequenceSlot| reusable(engine, slot.sequence(), prompt);
    let can_copy = engine.can_copy_prefixes(TARGET_MODEL);
    let loses_little = |slot: &&SequenceSlot| {
        let held = engine.tokens(slot.sequence()).len();
        if can_copy { 4 * hits(slot) >= 3 * held } else { hits(slot) > 0 }
    };
    let best = idle.iter().rev().filter(loses_little).max_by_key(|slot| hits(slot));
    let slot = *best.unwrap_or(&idle[0]);
    let all = idle.iter().chain(running.iter().map(|running| &running.slot)).copied();
    let shared = all.clone().map(|slot| common_prefix(engine, slot.sequence(), prompt));
    let shared_tokens = shared.max().unwrap_or(0);
    let prefix_source =
        all.max_by_key(hits).filter(|source| can_copy && hits(source) > hits(&slot));
    let source = prefix_source.unwrap_or(slot);
    let cached_tokens = hits(&source);
    // A snapshot that has saved less than half of the shared prefix gives way to one at its end.
    let earliest = earliest_snapshot(engine, source, cached_tokens);
    let earliest = earliest.filter(|_| 2 * cached_tokens >= shared_tokens);
    let shared_tokens = earliest.unwrap_or(shared_tokens);
    PrefixMatch { slot, prefix_source, cached_tokens, shared_tokens }
}

/// The earliest window snapshot that a sequence still holds within `length` tokens. A conversation's
/// later turns share their prefixes with no other, so they pass on the snapshot of its first.
fn earliest_snapshot(engine: &Engine, slot: SequenceSlot, length: usize) -> Option<usize> {
    let sequence = slot.sequence();
    // A shorter prefix, such as a template's first tokens, costs little to compute again.
    let worthwhile = WINDOW_ROLLBACK as usize..=length;
    let is_held =
        |&at: &usize| worthwhile.contains(&at) && engine.rollback_length(sequence, at) == at;
    engine.window_snapshots(sequence).iter().copied().filter(is_held).min()
}

/// Before a step: copies cached prefixes in, and rolls each sequence back to a prefix of its
/// request's tokens.
pub(super) fn restore(
    engine: &mut Engine,
    requests: &mut [Running],
    scores: &ScoreCache,
) -> Result<(), EngineError> {
    for index in 0..requests.len() {
        let is_waiting = scores.should_wait(engine, &requests[index], &requests[..index]);
        let running = &mut requests[index];
        let has_waited = std::mem::replace(&mut running.is_waiting, is_waiting);
        if !running.is_active() {
            continue;
        }
        if has_waited {
            running.prefix_source = Some(best_source(engine, running));
        }
        let sequence = running.slot.sequence();
        if let Some(source) = running.prefix_source.take().map(SequenceSlot::sequence) {
            // An earlier request may have taken the source over meanwhile.
            let in_source = reusable(engine, source, running.context());
            let in_place = reusable(engine, sequence, running.context());
            if !running.is_prefilled {
                running.cached_tokens = in_source.max(in_place).min(running.request.prompt.len());
            }
            if in_source > in_place {
                engine.copy_prefix(source, sequence, in_source)?;
            }
        }
        running.in_target.roll_back(engine, sequence, running.context(), &[]);
        // The next turn of a chat diverges near the end of this prompt, and another chat where this
        // one did, such as after the system prompt.
        let forks = [running.request.prompt.len(), running.shared_tokens];
        engine.snapshot_windows_at(sequence, &forks);
        if engine.planned().shards[0].len() > DRAFT_MODEL {
            engine.snapshot_windows_at(running.slot.draft_sequence(), &forks);
        }
    }
    Ok(())
}

/// The sequence that holds the most of a request's tokens. It may be the request's own.
fn best_source(engine: &Engine, running: &Running) -> SequenceSlot {
    let all = (0..engine.planned().plan.max_sequences()).map(SequenceSlot);
    let best = all.max_by_key(|slot| reusable(engine, slot.sequence(), running.context()));
    best.filter(|_| engine.can_copy_prefixes(TARGET_MODEL)).unwrap_or(running.slot)
}

/// The [shared](KnownPrefix::shared) prefix of a sequence of which nothing is known.
pub(super) fn common_prefix(engine: &Engine, sequence: SequenceId, tokens: &[u32]) -> usize {
    KnownPrefix::default().shared(engine.tokens(sequence), tokens, &[])
}

/// How much of that prefix a sequence can continue from. Recurrent state rolls back only to a
/// snapshot, and so does a sliding window, beyond its last few positions.
fn reusable(engine: &Engine, sequence: SequenceId, tokens: &[u32]) -> usize {
    engine.rollback_length(sequence, common_prefix(engine, sequence, tokens))
}
