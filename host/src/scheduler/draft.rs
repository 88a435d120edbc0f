//! Draft tokens, as the n-gram proposer and the draft model are asked for them and return them.

use super::slot::SequenceSlot;

/// A proposed token, which the next step verifies.
#[derive(Clone, Copy, Debug)]
pub(super) struct DraftToken {
    pub token: u32,
    /// The probability that this draft token and all before it are accepted.
    pub acceptance: f64,
    /// The draft model's confidence bucket. `None` for an n-gram's token.
    pub bucket: Option<usize>,
}

/// A request that may take draft tokens in the next step.
pub(super) struct DraftQuery<'a> {
    pub slot: SequenceSlot,
    /// Its prompt and its answer so far.
    pub tokens: &'a [u32],
    pub max_draft_tokens: usize,
}
