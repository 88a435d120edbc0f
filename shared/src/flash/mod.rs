//! Firmware images, and A/B updates of the flash that holds two of them.
//!
//! ```text
//! flash: | bootloader | slot A | slot B | ... | map |
//! slot:  | sealed | tried | confirmed | rejected | image header | payload |
//! ```
//!
//! Everything is little-endian, and read and written in whole [`PAGE`]s. These are stored formats:
//! a later release may give reserved bytes a meaning, and moves nothing.

mod deprecated;
#[cfg(test)]
mod fake;
#[cfg(feature = "std")]
pub mod file;
mod image;
mod map;
mod scan;
mod slots;
#[cfg(test)]
mod tests;

pub use deprecated::*;
pub use image::{FORMAT, ImageHeader, Target, checksum};
pub use map::FlashMap;
pub use scan::{FlashScan, FlashSlot, FlashSlotState};
pub use slots::FlashSlots;

use serde::{Deserialize, Serialize};

/// The unit of every read and write. No page is programmed twice between erases.
pub const PAGE: usize = 256;

/// What every byte holds after an erase.
pub const ERASED: u8 = 0xff;

const _: () = assert!(cfg!(target_endian = "little"));

/// Why an image or a flash cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum FlashError {
    /// The magic number is wrong.
    #[error("it is not a Forebay image")]
    NotAnImage,
    /// A later release wrote it.
    #[error("it has format version {0}, and this release reads up to {FORMAT}")]
    Format(u32),
    /// Its bytes have changed, or some are missing.
    #[error("it is damaged or cut short: its checksum is wrong")]
    Checksum,
    /// It names another board.
    #[error("the image is for another board")]
    OtherBoard,
    /// It was linked for other addresses.
    #[error("the image was built for another memory map")]
    OtherMap,
    /// It is larger than a flash slot.
    #[error("the image has {bytes} bytes, and a slot holds {room}")]
    TooLarge {
        /// The size of the payload.
        bytes: u32,
        /// The largest that fits.
        room: u32,
    },
    /// The flash failed or is write-protected.
    #[error("the flash refused an operation at offset {0:#x}")]
    Device(u32),
    /// The stages of an update came in the wrong order.
    #[error("a step of the update came out of turn")]
    OutOfTurn,
    /// Neither flash slot can be booted.
    #[error("neither slot holds a sound image")]
    NothingToBoot,
}
