//! Released names, as aliases of the current ones.
//!
//! Enums and tuple structs are re-exported, which warns nobody, because a type alias can neither
//! import variants nor construct a tuple.

use super::FrameRegion;
#[deprecated(note = "renamed to `PagePlacement`")]
pub use super::PagePlacement as Home;

/// Renamed to [`FrameRegion`].
#[deprecated(note = "renamed to `FrameRegion`")]
pub type Window = FrameRegion;
