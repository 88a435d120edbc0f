//! Bounds the memory that a checkpoint's tokenizer takes, for the plan.
//!
//! The tables are counted exactly. The rest is set from measured resident sizes.

use super::Vocabulary;
use super::bpe::{Merge, MergeRule};
use super::source::Source;
use crate::checkpoint::Checkpoint;

/// Compiled patterns, their caches, and a template while it renders.
const PATTERN_BYTES: usize = 2 << 20;
/// For each added token: its copies, its entries in three maps, and its states in the matcher.
const ADDED_TOKEN_BYTES: usize = 1 << 10;

/// Upper bounds on anonymous memory, without a prompt. All are 0 if there is no usable tokenizer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TokenizerMemory {
    /// The peak while it loads.
    pub loading_bytes: u64,
    /// What a loaded [`Tokenizer`](super::Tokenizer) holds, with its vocabulary.
    pub loaded_bytes: u64,
    /// What stays when only the [`Vocabulary`] is kept.
    pub vocabulary_bytes: u64,
}

/// Counts the tokenizer's tables in one pass over them. Its result depends on the files alone.
pub(crate) fn tokenizer_memory(checkpoint: &Checkpoint) -> TokenizerMemory {
    // Loading reports what is wrong, and only if the tokenizer is needed.
    let Ok(source) = Source::read(checkpoint) else { return TokenizerMemory::default() };
    let vocabulary = Vocabulary::new(&source).heap_bytes();
    let (merges, merge_text) = match &source.rule {
        MergeRule::Listed(halves) => (halves.len() / 2 * size_of::<Merge>(), halves.heap_bytes()),
        MergeRule::Ranked(ranks) => (size_of_val(ranks.as_slice()), 0),
    };
    // An id and a control byte for each bucket, seven eighths full at most.
    let index = 5 * (source.pieces.len() * 8 / 7).next_power_of_two();
    let kept = source.pieces.heap_bytes() + source.added.len() * ADDED_TOKEN_BYTES + PATTERN_BYTES;
    let built = index + merges + vocabulary;
    TokenizerMemory {
        loading_bytes: (kept + merge_text + built.max(source.scratch_bytes)) as u64,
        loaded_bytes: (kept + built) as u64,
        vocabulary_bytes: vocabulary as u64,
    }
}
