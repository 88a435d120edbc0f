//! `[rom]`: a memory-mapped flash or a ROM, from which the firmware executes in place.

use serde::Deserialize;

use super::Extent;

/// Where the image lies, and is entered. Its code and constants stay there, and only its data is
/// copied to RAM.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rom {
    /// The image's first address.
    pub start: u64,
    /// The room for it.
    pub bytes: u64,
}

impl Rom {
    /// Its addresses.
    pub fn extent(&self) -> Extent {
        Extent { start: self.start, bytes: self.bytes }
    }
}
