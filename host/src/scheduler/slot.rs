//! Sequence slots: each holds one request's KV cache and recurrent state.

use forebay_driver::engine::SequenceId;

/// The engine's index of the model whose tokens are sampled.
pub(super) const TARGET_MODEL: usize = 0;
/// The engine's index of the draft model or of the MTP head, where there is one.
pub(super) const DRAFT_MODEL: usize = 1;

/// Names a request from its admission until its release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SequenceSlot(pub(super) u32);

impl SequenceSlot {
    /// The only one of a session that runs one request at a time.
    pub const FIRST: Self = Self(0);

    /// The target model's sequence.
    pub fn sequence(self) -> SequenceId {
        SequenceId { model: TARGET_MODEL, slot: self.0 }
    }

    /// The draft model's sequence for the same request.
    pub(super) fn draft_sequence(self) -> SequenceId {
        SequenceId { model: DRAFT_MODEL, slot: self.0 }
    }
}
