//! Chunked prefill: fills one step's batch with a row for each decoding request, and with chunks
//! of prompts, first come, first served.

use std::ops::Range;

use forebay_driver::engine::Engine;

use super::running::Running;

/// One request's part of a batch.
pub(super) struct ScheduledRequest {
    /// Its index among the running requests.
    pub request: usize,
    pub rows: Vec<u32>,
    /// How many of the last rows want logits.
    pub outputs: usize,
    /// The parent of each of the last rows, which are the branches of a tree of draft tokens.
    pub parents: Vec<usize>,
}

pub(super) fn schedule(engine: &Engine, requests: &[Running]) -> Vec<ScheduledRequest> {
    let uncomputed = |it: &Running| engine.tokens(it.slot.sequence()).len()..it.tokens.len();
    let unfinished = requests.iter().enumerate().filter(|(_, it)| it.finish.is_none());
    let mut pending: Vec<_> =
        unfinished.map(|(request, running)| (request, uncomputed(running))).collect();
    pending.sort_by_key(|(_, positions)| positions.len() > 1);

    // Chunks of equal length, since a short last one would read all the weights for little.
    let total: usize = pending.iter().map(|(_, positions)| positions.len()).sum();
    let steps = total.div_ceil(engine.planned().chunk as usize).max(1);
    let mut token_budget = total.div_ceil(steps).max(pending.len());
    let take = |(request, positions): (usize, Range<usize>)| {
        let tokens = &requests[request].tokens;
        let rows = positions.len().min(token_budget);
        token_budget -= rows;
        let end = positions.start + rows;
        let outputs = usize::from(end == tokens.len());
        (rows > 0).then(|| ScheduledRequest {
            request,
            rows: tokens[positions.start..end].to_vec(),
            outputs,
            parents: Vec::new(),
        })
    };
    pending.into_iter().filter_map(take).collect()
}
