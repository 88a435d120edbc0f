//! A/B boot and update with rollback, so that a power cut at any moment leaves an image to boot.
//!
//! Two rules give that. The newest confirmed flash slot is never erased or written, and a slot
//! counts only once its seal is written, which comes last.

use embedded_storage::nor_flash::NorFlash;

use super::scan::{self, HEADER, PAYLOAD};
use super::{
    FlashError, FlashMap, FlashScan, FlashSlot, FlashSlotState, ImageHeader, PAGE, Target,
};

/// An image that is on its way into a slot.
#[derive(Debug)]
struct Incoming {
    index: usize,
    sequence: u32,
    /// The offsets in the flash that its payload has yet to fill.
    missing: core::ops::Range<u32>,
}

/// A board's flash.
#[derive(Debug)]
pub struct FlashSlots<'a, F> {
    flash: F,
    map: FlashMap,
    target: Target<'a>,
    incoming: Option<Incoming>,
}

fn read_page(flash: &mut impl NorFlash, offset: u32) -> Result<[u8; PAGE], FlashError> {
    let mut page = [0; PAGE];
    flash.read(offset, &mut page).or(Err(FlashError::Device(offset)))?;
    Ok(page)
}

impl<'a, F: NorFlash> FlashSlots<'a, F> {
    /// The slots that `map` describes, which take images for `target`.
    pub fn new(flash: F, map: FlashMap, target: Target<'a>) -> Self {
        const { assert!(PAGE.is_multiple_of(F::WRITE_SIZE) && PAGE.is_multiple_of(F::READ_SIZE)) };
        Self { flash, map, target, incoming: None }
    }

    /// What the slots hold. An image for another board counts as none.
    pub fn scan(&mut self) -> FlashScan {
        let FlashScan(slots) = FlashScan::new(&self.map, &mut |at| read_page(&mut self.flash, at));
        FlashScan(slots.map(|slot| slot.and_then(|it| it.header.check(&self.target).and(slot))))
    }

    /// Bootloader: rolls a failed trial back, starts a new one if an image waits for it, and copies
    /// the image to boot into `ram`.
    pub fn boot(&mut self, ram: &mut [u8]) -> Result<FlashSlot, FlashError> {
        let scan = self.scan();
        if let Some(failed) = scan.newest(FlashSlotState::Tried) {
            // If that fails, it is passed over all the same.
            let _ = self.set_state(failed, FlashSlotState::Rejected);
        }
        // A trial that cannot be recorded could never be rolled back, so it does not start.
        let trial = scan.newest(FlashSlotState::Sealed);
        let trial = trial.and_then(|slot| self.set_state(slot, FlashSlotState::Tried).ok());
        let chosen = trial.or(scan.newest(FlashSlotState::Confirmed));
        // Any whole image is better than a dead board.
        let chosen = chosen.or(scan.any());
        let slot = chosen.ok_or(FlashError::NothingToBoot)?;

        let mut ram_pages = ram.chunks_mut(PAGE);
        let read = &mut |at| read_page(&mut self.flash, at);
        scan::image(&self.map, slot.index, read, &mut |page| {
            ram_pages.next().into_iter().flatten().zip(page).for_each(|(to, from)| *to = *from);
        })?;
        Ok(slot)
    }

    /// Starts an update: checks the image's header, then erases the spare slot and writes it there.
    pub fn begin(&mut self, header_page: &[u8; PAGE]) -> Result<(), FlashError> {
        self.incoming = None;
        let header = ImageHeader::from_page(header_page)?;
        header.check(&self.target)?;
        let bytes = header.payload_bytes;
        let room = self.map.room();
        if bytes > room {
            return Err(FlashError::TooLarge { bytes, room });
        }
        let scan = self.scan();
        let fallback = scan.newest(FlashSlotState::Confirmed).or(scan.any());
        let (index, sequence) =
            fallback.map_or((0, 1), |slot| (1 - slot.index, slot.sequence.saturating_add(1)));

        let start = self.map.slots[index];
        let missing = start + PAYLOAD..start + PAYLOAD + bytes;
        for sector in (start..missing.end).step_by(self.map.sector_bytes as usize) {
            let erased = self.flash.erase(sector, sector + self.map.sector_bytes);
            erased.or(Err(FlashError::Device(sector)))?;
        }
        self.program(start + HEADER, header_page)?;
        self.incoming = Some(Incoming { index, sequence, missing });
        Ok(())
    }

    /// Writes the next page of the payload.
    pub fn append(&mut self, page: &[u8; PAGE]) -> Result<(), FlashError> {
        let incoming = self.incoming.take().filter(|incoming| !incoming.missing.is_empty());
        let mut incoming = incoming.ok_or(FlashError::OutOfTurn)?;
        self.program(incoming.missing.start, page)?;
        incoming.missing.start += PAGE as u32;
        self.incoming = Some(incoming);
        Ok(())
    }

    /// Reads the image back and seals it. The next boot is its trial.
    pub fn seal(&mut self) -> Result<(), FlashError> {
        let Incoming { index, sequence, .. } = self.incoming.take().ok_or(FlashError::OutOfTurn)?;
        scan::image(&self.map, index, &mut |at| read_page(&mut self.flash, at), &mut |_| ())?;
        self.program(self.map.slots[index], &FlashSlotState::page(sequence))
    }

    /// Keeps the image that is on trial, if its payload has this checksum.
    pub fn confirm(&mut self, checksum: u32) -> Result<(), FlashError> {
        let on_trial = self.scan().newest(FlashSlotState::Tried);
        let on_trial = on_trial.filter(|slot| slot.header.payload_checksum == checksum);
        self.set_state(on_trial.ok_or(FlashError::OutOfTurn)?, FlashSlotState::Confirmed).map(drop)
    }

    fn set_state(
        &mut self,
        slot: FlashSlot,
        state: FlashSlotState,
    ) -> Result<FlashSlot, FlashError> {
        self.program(
            self.map.slots[slot.index] + state.offset(),
            &FlashSlotState::page(slot.sequence),
        )?;
        Ok(FlashSlot { state, ..slot })
    }

    fn program(&mut self, offset: u32, page: &[u8; PAGE]) -> Result<(), FlashError> {
        self.flash.write(offset, page).or(Err(FlashError::Device(offset)))?;
        let took = read_page(&mut self.flash, offset)? == *page;
        took.then_some(()).ok_or(FlashError::Device(offset))
    }
}
