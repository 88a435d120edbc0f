//! Bounds the memory that a checkpoint's tokenizer takes, for the plan.
//!
//! The tables are counted exactly. The rest is set from the resident sizes measured with glibc on
//! vocabularies of 32,000 to 256,000 tokens.

use forebay_checkpoint::Checkpoint;
use forebay_os::platform;

use crate::bpe::{Merge, MergeRule};
use crate::formats;
use crate::vocabulary::Vocabulary;

/// The pre-tokenizer's compiled patterns, and their caches.
const PATTERN_BYTES: usize = 1152 << 10;
/// What outlives the tokenizer: the regex engine's statics and pages that are only partly free.
const PATTERN_REMAINS_BYTES: usize = 512 << 10;
const REMAINS_BYTES: usize = 256 << 10;
/// For each added token: its copies, its entries in three maps, and its states in the matcher.
const ADDED_TOKEN_BYTES: usize = 1 << 10;

/// Upper bounds on anonymous memory. All are 0 if there is no usable tokenizer.
///
/// What an encoding takes comes on top, within its [`Limits`](crate::Limits).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenizerMemory {
    /// The peak while it loads.
    pub loading_bytes: u64,
    /// What a loaded [`Tokenizer`](crate::Tokenizer) holds, with its vocabulary.
    pub loaded_bytes: u64,
    /// What stays when only the [`Vocabulary`] is kept.
    pub vocabulary_bytes: u64,
}

/// Gives the heap's free pages back to the system, which the allocator would otherwise keep.
pub(crate) struct TrimOnDrop;

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        platform::trim_heap();
    }
}

/// Counts the tokenizer's tables in one pass over them. Its result depends on the files alone.
pub fn tokenizer_memory(checkpoint: &Checkpoint) -> TokenizerMemory {
    let _trim = TrimOnDrop;
    // Loading reports what is wrong, and only if the tokenizer is needed.
    let Ok(spec) = formats::read(checkpoint) else { return TokenizerMemory::default() };
    let vocabulary = Vocabulary::new(&spec).heap_bytes();
    let (merges, merge_text) = match &spec.rule {
        MergeRule::Listed(halves) => (halves.len() / 2 * size_of::<Merge>(), halves.heap_bytes()),
        MergeRule::Ranked(ranks) => (size_of_val(ranks.as_slice()), 0),
    };
    // An id and a control byte for each bucket, seven eighths full at most.
    let index = 5 * (spec.pieces.len() * 8 / 7).next_power_of_two();
    let kept = spec.pieces.heap_bytes() + spec.added.len() * ADDED_TOKEN_BYTES;
    let built = index + merges + vocabulary;
    // Tables that grow leave holes in the heap.
    let peak = (kept + merge_text + built.max(spec.scratch_bytes)) * 9 / 8;
    let (patterns, pattern_remains) = match spec.pre_tokenizer {
        Some(_) => (PATTERN_BYTES, PATTERN_REMAINS_BYTES),
        None => (0, 0),
    };
    TokenizerMemory {
        loading_bytes: (peak + patterns + REMAINS_BYTES) as u64,
        loaded_bytes: (kept + built + patterns + REMAINS_BYTES) as u64,
        vocabulary_bytes: (vocabulary + pattern_remains + REMAINS_BYTES) as u64,
    }
}
