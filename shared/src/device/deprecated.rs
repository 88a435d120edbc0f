//! Released names, as aliases of the current ones.
//!
//! Enums and tuple structs are re-exported, which warns nobody, because a type alias can neither
//! import variants nor construct a tuple.

use core::ops::Range;
use core::sync::atomic::AtomicU32;

#[deprecated(note = "renamed to `AdminCommand`")]
pub use super::AdminCommand as Upkeep;
#[deprecated(note = "renamed to `InjectedFault`")]
pub use super::InjectedFault as Mishap;
#[deprecated(note = "renamed to `KernelTest`")]
pub use super::KernelTest as Exercise;
use super::{ExchangeArea, ExchangeStatus};

/// Renamed to [`ExchangeArea`].
#[deprecated(note = "renamed to `ExchangeArea`")]
pub type ExchangeWindow = ExchangeArea;

/// Renamed to [`ExchangeStatus`].
#[deprecated(note = "renamed to `ExchangeStatus`")]
pub type Notice<'a> = ExchangeStatus<'a>;

impl ExchangeArea {
    /// Renamed to [`buffer`](Self::buffer).
    #[deprecated(note = "renamed to `buffer`")]
    pub fn slot(&self, chip: u32, round: u32) -> Range<u64> {
        self.buffer(chip, round)
    }

    /// Renamed to [`status`](Self::status).
    #[deprecated(note = "renamed to `status`")]
    pub fn notice<'a>(&self, tables: &'a [AtomicU32], chip: u32) -> Option<ExchangeStatus<'a>> {
        self.status(tables, chip)
    }
}
