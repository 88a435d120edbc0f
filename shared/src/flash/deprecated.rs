//! Released names, as aliases of the current ones.
//!
//! Enums and tuple structs are re-exported, which warns nobody, because a type alias can neither
//! import variants nor construct a tuple.

use embedded_storage::nor_flash::NorFlash;

#[deprecated(note = "renamed to `FlashScan`")]
pub use super::FlashScan as Survey;
#[deprecated(note = "renamed to `FlashSlotState`")]
pub use super::FlashSlotState as SlotState;
use super::{FlashScan, FlashSlot, FlashSlots};

/// Renamed to [`FlashSlot`].
#[deprecated(note = "renamed to `FlashSlot`")]
pub type Slot = FlashSlot;

/// Renamed to [`FlashSlots`].
#[deprecated(note = "renamed to `FlashSlots`")]
pub type Slots<'a, F> = FlashSlots<'a, F>;

impl<F: NorFlash> FlashSlots<'_, F> {
    /// Renamed to [`scan`](Self::scan).
    #[deprecated(note = "renamed to `scan`")]
    pub fn survey(&mut self) -> FlashScan {
        self.scan()
    }
}
