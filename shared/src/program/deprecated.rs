//! Released names, as aliases of the current ones.

use super::{CacheSync, CollectiveOp, Epilogue, GatedDeltaNet, PrefetchList, Rows, SgdStep};

/// Renamed to [`Epilogue`].
#[deprecated(note = "renamed to `Epilogue`")]
pub type Merge = Epilogue;

/// Renamed to [`CollectiveOp`].
#[deprecated(note = "renamed to `CollectiveOp`")]
pub type Fold = CollectiveOp;

/// Renamed to [`GatedDeltaNet`].
#[deprecated(note = "renamed to `GatedDeltaNet`")]
pub type DeltaRule = GatedDeltaNet;

/// Renamed to [`SgdStep`].
#[deprecated(note = "renamed to `SgdStep`")]
pub type Descend = SgdStep;

/// Renamed to [`CacheSync`].
#[deprecated(note = "renamed to `CacheSync`")]
pub type Share = CacheSync;

/// Renamed to [`PrefetchList`].
#[deprecated(note = "renamed to `PrefetchList`")]
pub type Guess = PrefetchList;

impl CollectiveOp {
    /// Renamed to [`ALL_GATHER`](Self::ALL_GATHER).
    #[deprecated(note = "renamed to `ALL_GATHER`")]
    pub const JOIN: Self = Self::ALL_GATHER;

    /// Renamed to [`ALL_REDUCE`](Self::ALL_REDUCE).
    #[deprecated(note = "renamed to `ALL_REDUCE`")]
    pub const SUM: Self = Self::ALL_REDUCE;
}

impl Rows {
    /// Renamed to [`PREFETCH`](Self::PREFETCH).
    #[deprecated(note = "renamed to `PREFETCH`")]
    pub const GUESS: Self = Self::PREFETCH;
}

/// Renamed to [`choice_slots_width`](super::choice_slots_width).
#[deprecated(note = "renamed to `choice_slots_width`")]
pub const fn slots_width(choices: u32, width: u32) -> u32 {
    super::choice_slots_width(choices, width)
}
