//! Finds the sequence that a new job should take over, and brings sequences in line with their jobs.

use forebay_driver::engine::{Engine, EngineError};

use super::{Running, Slot, reusable, shared};

pub(super) struct Place {
    pub slot: Slot,
    /// Another sequence that holds more of the prompt.
    pub donor: Option<Slot>,
    pub cached: usize,
}

/// A job goes on in an idle sequence that is mostly its own prompt. Otherwise it takes the one that
/// has been idle for longest, so that a shared system prompt does not cost a conversation its cache.
pub(super) fn choose(engine: &Engine, idle: &[Slot], running: &[Running], prompt: &[u32]) -> Place {
    let worth = |slot: &Slot| reusable(engine, slot.sequence(), prompt);
    let can_copy = engine.can_copy_prefixes(0);
    let is_cheap = |slot: &&Slot| {
        let held = engine.tokens(slot.sequence()).len();
        if can_copy { 4 * worth(slot) >= 3 * held } else { worth(slot) > 0 }
    };
    let slot = *idle.iter().rev().filter(is_cheap).max_by_key(|it| worth(it)).unwrap_or(&idle[0]);
    let others = idle.iter().chain(running.iter().map(|running| &running.slot)).copied();
    let donor = others.max_by_key(worth).filter(|donor| can_copy && worth(donor) > worth(&slot));
    Place { slot, donor, cached: worth(&donor.unwrap_or(slot)) }
}

/// Leaves each job's sequence with a start of the job's tokens, and forgets the last results.
pub(super) fn restore(engine: &mut Engine, jobs: &mut [Running]) -> Result<(), EngineError> {
    for running in jobs.iter_mut().filter(|running| running.finish.is_none()) {
        let sequence = running.slot.sequence();
        if let Some(donor) = running.donor.take().map(Slot::sequence) {
            // An earlier job may have taken the donor over meanwhile.
            let lengths = [donor, sequence].map(|from| shared(engine, from, &running.tokens));
            running.cached = lengths[0].max(lengths[1]);
            if lengths[0] > lengths[1] {
                engine.copy_prefix(donor, sequence, lengths[0])?;
            }
        }
        engine.cut_back(sequence, shared(engine, sequence, &running.tokens));
        running.results = 0..0;
        running.guesses.clear();
    }
    Ok(())
}
