//! The partition table: where the two flash slots lie. A copy in the last page lets a tool open a
//! flash that it knows nothing of.

use bytemuck::{Pod, Zeroable};

use super::image::{seal, unseal};
use super::scan::PAYLOAD;
use super::{FlashError, PAGE};

const MAGIC: [u8; 8] = *b"FOREBAYF";

/// The parts of a flash, as offsets from its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct FlashMap {
    /// The size of the flash.
    pub bytes: u32,
    /// The unit of erasing.
    pub sector_bytes: u32,
    /// The size of each slot.
    pub slot_bytes: u32,
    /// The start of slot A and of slot B.
    pub slots: [u32; 2],
}

impl FlashMap {
    /// Reads the last page of a flash.
    pub fn from_page(bytes: &[u8]) -> Result<Self, FlashError> {
        let map: Self = unseal(MAGIC, bytes)?;
        map.is_sound().then_some(map).ok_or(FlashError::NotAnImage)
    }

    /// The map as it is stored.
    pub fn to_page(&self) -> [u8; PAGE] {
        seal(MAGIC, self)
    }

    /// Whether the slots are whole sectors, in order, and clear of each other and the last page.
    pub fn is_sound(&self) -> bool {
        let [a, b] = self.slots.map(u64::from);
        let slot = u64::from(self.slot_bytes);
        let aligned = [a, b, slot].iter().all(|at| at.is_multiple_of(self.sector_bytes.into()));
        let apart = a + slot <= b && b + slot + PAGE as u64 <= self.bytes.into();
        aligned && apart && self.sector_bytes.is_multiple_of(PAGE as u32) && slot > PAYLOAD.into()
    }

    /// The largest payload that a slot holds.
    pub fn room(&self) -> u32 {
        self.slot_bytes - PAYLOAD
    }
}
