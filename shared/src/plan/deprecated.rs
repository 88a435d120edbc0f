//! Released names, as aliases of the current ones.

use super::{FrameRegion, PagePlacement};

/// Renamed to [`PagePlacement`].
#[deprecated(note = "renamed to `PagePlacement`")]
pub type Home = PagePlacement;

/// Renamed to [`FrameRegion`].
#[deprecated(note = "renamed to `FrameRegion`")]
pub type Window = FrameRegion;
