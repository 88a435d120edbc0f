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
use super::{BounceChannel, BounceDescriptor, ExchangeArea, ExchangeStatus, Lease, PageTable};
use crate::program::PageId;

/// Renamed to [`BounceChannel`].
#[deprecated(note = "renamed to `BounceChannel`")]
pub type Ferry = BounceChannel;

/// Renamed to [`BounceDescriptor`].
#[deprecated(note = "renamed to `BounceDescriptor`")]
pub type Errand = BounceDescriptor;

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

impl Lease {
    /// Renamed to [`PERSISTENT`](Self::PERSISTENT).
    #[deprecated(note = "renamed to `PERSISTENT`")]
    pub const KEPT: Self = Self::PERSISTENT;

    /// Renamed to [`next_single_use`](Self::next_single_use).
    #[deprecated(note = "renamed to `next_single_use`")]
    pub fn next_loan(self) -> Self {
        self.next_single_use()
    }

    /// Renamed to [`is_single_use`](Self::is_single_use).
    #[deprecated(note = "renamed to `is_single_use`")]
    pub fn is_loan(self) -> bool {
        self.is_single_use()
    }
}

impl PageTable<'_> {
    /// Renamed to [`is_released`](Self::is_released).
    #[deprecated(note = "renamed to `is_released`")]
    pub fn is_returned(&self, page: PageId, lease: Lease) -> bool {
        self.is_released(page, lease)
    }

    /// Renamed to [`release`](Self::release).
    #[deprecated(note = "renamed to `release`")]
    pub fn give_back(&self, page: PageId, lease: Lease) -> Option<()> {
        self.release(page, lease)
    }
}
