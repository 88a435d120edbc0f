//! Finds the sequence that a new job should take over, and brings sequences in line with their jobs.

use forebay_driver::engine::{Engine, EngineError};

use super::{Running, SequenceSlot, common_prefix, reusable};

pub(super) struct PrefixMatch {
    pub slot: SequenceSlot,
    /// Another sequence that holds more of the prompt.
    pub prefix_source: Option<SequenceSlot>,
    pub cached: usize,
}

/// A job goes on in an idle sequence that is mostly its own prompt. Otherwise it takes the one that
/// has been idle for longest, so that a shared system prompt does not cost a conversation its cache.
pub(super) fn choose(
    engine: &Engine,
    idle: &[SequenceSlot],
    running: &[Running],
    prompt: &[u32],
) -> PrefixMatch {
    let worth = |slot: &SequenceSlot| reusable(engine, slot.sequence(), prompt);
    let can_copy = engine.can_copy_prefixes(0);
    let is_cheap = |slot: &&SequenceSlot| {
        let held = engine.tokens(slot.sequence()).len();
        if can_copy { 4 * worth(slot) >= 3 * held } else { worth(slot) > 0 }
    };
    let slot = *idle.iter().rev().filter(is_cheap).max_by_key(|it| worth(it)).unwrap_or(&idle[0]);
    let others = idle.iter().chain(running.iter().map(|running| &running.slot)).copied();
    let prefix_source = others
        .max_by_key(worth)
        .filter(|prefix_source| can_copy && worth(prefix_source) > worth(&slot));
    PrefixMatch { slot, prefix_source, cached: worth(&prefix_source.unwrap_or(slot)) }
}

/// Leaves each job's sequence with a start of the job's tokens, and forgets the last results.
pub(super) fn restore(engine: &mut Engine, requests: &mut [Running]) -> Result<(), EngineError> {
    for running in requests.iter_mut().filter(|running| running.finish.is_none()) {
        let sequence = running.slot.sequence();
        if let Some(prefix_source) = running.prefix_source.take().map(SequenceSlot::sequence) {
            // An earlier job may have taken the donor over meanwhile.
            let lengths =
                [prefix_source, sequence].map(|from| common_prefix(engine, from, &running.tokens));
            running.cached = lengths[0].max(lengths[1]);
            if lengths[0] > lengths[1] {
                engine.copy_prefix(prefix_source, sequence, lengths[0])?;
            }
        }
        engine.roll_back(sequence, common_prefix(engine, sequence, &running.tokens));
        running.results = 0..0;
        running.draft_tokens.clear();
    }
    Ok(())
}
