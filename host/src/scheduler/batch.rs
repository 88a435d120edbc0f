//! Chunked prefill: fills one step's batch with a row for each decoding request, and with chunks
//! of prompts, first come, first served. Prompts that are scored share the results that are left.

use std::ops::Range;

use forebay_driver::engine::Engine;

use super::running::Running;

/// One request's part of a batch.
pub(super) struct ScheduledRequest {
    /// Its index among the running requests.
    pub request: usize,
    pub rows: Vec<u32>,
    /// How many of the rows are the prompt's.
    pub prompt_rows: usize,
    /// How many of the last rows want logits.
    pub outputs: usize,
    /// The parent of each of the last rows, which are the branches of a tree of draft tokens.
    pub parents: Vec<usize>,
}

pub(super) fn schedule(engine: &Engine, requests: &[Running]) -> Vec<ScheduledRequest> {
    let mut pending = pending_positions(engine, requests);
    pending.sort_by_key(|(_, positions)| positions.len() > 1);

    // Chunks of equal length, since a short last one would read all the weights for little.
    let total: usize = pending.iter().map(|(_, positions)| positions.len()).sum();
    let steps = total.div_ceil(engine.planned().chunk as usize).max(1);
    let mut token_budget = total.div_ceil(steps).max(pending.len());
    let take = |(request, positions): (usize, Range<usize>)| {
        let running = &requests[request];
        let rows = positions.len().min(token_budget);
        token_budget -= rows;
        let end = positions.start + rows;
        (rows > 0).then(|| ScheduledRequest {
            request,
            rows: running.tokens[positions.start..end].to_vec(),
            prompt_rows: (positions.start..end.min(running.request.prompt.len())).len(),
            outputs: (end + 1).saturating_sub(running.context().len()),
            parents: Vec::new(),
        })
    };
    pending.into_iter().filter_map(take).collect()
}

/// What each request lacks, as far as one step has results for it.
fn pending_positions(engine: &Engine, requests: &[Running]) -> Vec<(usize, Range<usize>)> {
    let active = requests.iter().enumerate().filter(|(_, running)| running.is_active());
    let generating = active.clone().filter(|(_, running)| !running.is_scoring()).count();
    let mut spare_results = engine.planned().plan.max_outputs() as usize - generating;
    let positions = |(request, running): (usize, &Running)| {
        let held = engine.tokens(running.slot.sequence()).len();
        let step_end = running.on_disk.step_end.unwrap_or(usize::MAX);
        if !running.is_scoring() {
            return (request, held..running.tokens.len().min(step_end));
        }
        let wanted = running.unscored.len() + usize::from(running.request.max_tokens > 0);
        let results = wanted.min(spare_results);
        spare_results -= results;
        (request, held..(running.unscored.start - 1 + results).min(step_end))
    };
    active.map(positions).collect()
}
