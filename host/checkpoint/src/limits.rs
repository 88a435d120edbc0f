//! The most that a checkpoint may ask us to read or hold. `docs/robustness.md` lists these figures.

use crate::error::FormatError;

/// A bound on one quantity in a file.
#[derive(Clone, Copy)]
pub(crate) struct Limit {
    what: &'static str,
    pub max: u64,
}

/// The safetensors format's own bound, applied to GGUF too.
pub(crate) const HEADER_BYTES: Limit = Limit { what: "bytes of header", max: 100_000_000 };
pub(crate) const JSON_BYTES: Limit = Limit { what: "bytes of JSON", max: 64 << 20 };
/// As deep as `serde_json` parses. What it skips, it follows to any depth.
pub(crate) const JSON_DEPTH: Limit = Limit { what: "levels of nested JSON", max: 127 };
/// In a file that is held as a tree, where a value of two bytes takes 32 or more.
pub(crate) const JSON_VALUES: Limit = Limit { what: "JSON values", max: 4 << 20 };
/// In a safetensors header or a `tokenizer.json`.
pub(crate) const STREAMED_JSON_VALUES: Limit = Limit { what: "JSON values", max: 16 << 20 };
pub(crate) const FILES: Limit = Limit { what: "weight files", max: 10_000 };
pub(crate) const TENSORS: Limit = Limit { what: "tensors", max: 1_000_000 };
pub(crate) const DIMENSIONS: Limit = Limit { what: "dimensions in one tensor", max: 8 };
pub(crate) const NAME_BYTES: Limit = Limit { what: "bytes in one name", max: 65_535 };
pub(crate) const METADATA_KEYS: Limit = Limit { what: "metadata keys", max: 65_536 };
pub(crate) const STRING_BYTES: Limit = Limit { what: "bytes in one string", max: 64 << 20 };
pub(crate) const ARRAY_ITEMS: Limit = Limit { what: "items in one array", max: 4 << 20 };
pub(crate) const ARRAY_DEPTH: Limit = Limit { what: "levels of nested arrays", max: 8 };

impl Limit {
    /// Hands `found` back if it is within the limit.
    pub fn check(self, found: u64) -> Result<usize, FormatError> {
        let within = usize::try_from(found).ok().filter(|_| found <= self.max);
        within.ok_or(FormatError::OverLimit { what: self.what, found, max: self.max })
    }
}
