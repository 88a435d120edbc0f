//! A CFI parallel NOR flash with Intel's command set: two 16-bit chips on a 32-bit bus.

use core::ops::Range;

use embedded_storage::nor_flash::{
    ErrorType, NorFlash, NorFlashErrorKind, ReadNorFlash, check_erase, check_read, check_write,
};

use super::Registers;

const ERASE: u32 = 0x20;
const CLEAR_STATUS: u32 = 0x50;
const UNLOCK: u32 = 0x60;
const READ_STATUS: u32 = 0x70;
const CONFIRM: u32 = 0xd0;
const WRITE_BUFFER: u32 = 0xe8;
const READ_ARRAY: u32 = 0xff;

// Status bits.
const READY: u32 = 0x80;
const LOCKED: u32 = 0x02;
/// An erase or a write went wrong, the voltage was low, or the sector is locked.
const FAILED: u32 = 0x38 | LOCKED;

/// The smallest write buffer of such chips, the J3's: 16 words in each.
const BUFFER_BYTES: usize = 64;

/// The timeout, in reads of the status. It outlasts an erase of several seconds.
const MAX_POLLS: u32 = 100_000_000;

/// The same value for both chips.
const fn both(value: u32) -> u32 {
    value << 16 | value
}

/// Gives the chips all of an operation at an offset but its confirmation, unless they stay busy.
type SetUp<'a> = &'a dyn Fn(usize) -> Option<()>;

/// A flash with sectors of `SECTOR_BYTES`. Between calls it reads as memory.
#[derive(Debug)]
pub struct Cfi<const SECTOR_BYTES: usize> {
    bus: Registers,
    bytes: usize,
}

impl<const SECTOR_BYTES: usize> Cfi<SECTOR_BYTES> {
    /// # Safety
    /// Such a flash of `bytes` lies at `address`, and nothing else reads or runs from it.
    pub const unsafe fn new(address: usize, bytes: usize) -> Self {
        Self { bus: Registers(address), bytes }
    }

    fn command(&self, offset: usize, command: u32) {
        self.bus.write(offset, both(command));
    }

    /// The status, once both chips are ready. Its other bits mean nothing before that.
    fn wait(&self, offset: usize) -> Option<u32> {
        let mut statuses = (0..MAX_POLLS).map(|_| self.bus.read::<u32>(offset));
        statuses.find(|status| status & both(READY) == both(READY))
    }

    /// Confirms the operation that has been set up at `offset`, and waits for its status.
    fn commit(&self, offset: usize) -> Option<u32> {
        self.command(offset, CONFIRM);
        self.command(offset, READ_STATUS);
        self.wait(offset)
    }

    /// Runs one operation. Chips with instant locking, such as the P30, lock every sector at a
    /// reset. Only a refusal unlocks one, because on others that command clears every sector's lock
    /// for good.
    fn operate(&self, offset: usize, set_up: SetUp<'_>) -> Option<()> {
        let attempt = || set_up(offset).and_then(|()| self.commit(offset));
        let mut status = attempt()?;
        if status & both(LOCKED) != 0 {
            self.command(offset, CLEAR_STATUS);
            self.command(offset, UNLOCK);
            self.commit(offset)?;
            status = attempt()?;
        }
        (status & both(FAILED) == 0).then_some(())
    }

    /// Runs an operation at every `step` of a part of one sector, and leaves the flash readable.
    fn run(
        &self,
        part: Range<usize>,
        step: usize,
        set_up: SetUp<'_>,
    ) -> Result<(), NorFlashErrorKind> {
        let start = part.start;
        // Error bits stay until they are cleared, so those of an earlier stage would pass for ours.
        self.command(start, CLEAR_STATUS);
        let outcome = part.step_by(step).try_for_each(|offset| self.operate(offset, set_up));
        self.command(start, READ_ARRAY);
        outcome.ok_or(NorFlashErrorKind::Other)
    }
}

impl<const SECTOR_BYTES: usize> ErrorType for Cfi<SECTOR_BYTES> {
    type Error = NorFlashErrorKind;
}

impl<const SECTOR_BYTES: usize> ReadNorFlash for Cfi<SECTOR_BYTES> {
    const READ_SIZE: usize = 4;

    fn read(&mut self, offset: u32, bytes: &mut [u8]) -> Result<(), Self::Error> {
        check_read(self, offset, bytes.len())?;
        for (at, word) in (offset as usize..).step_by(4).zip(bytes.as_chunks_mut().0) {
            *word = self.bus.read::<u32>(at).to_le_bytes();
        }
        Ok(())
    }

    fn capacity(&self) -> usize {
        self.bytes
    }
}

impl<const SECTOR_BYTES: usize> NorFlash for Cfi<SECTOR_BYTES> {
    const WRITE_SIZE: usize = 2 * BUFFER_BYTES;
    const ERASE_SIZE: usize = SECTOR_BYTES;

    fn erase(&mut self, from: u32, to: u32) -> Result<(), Self::Error> {
        check_erase(self, from, to)?;
        let set_up = |sector: usize| {
            self.command(sector, ERASE);
            Some(())
        };
        let mut sectors = (from as usize..to as usize).step_by(SECTOR_BYTES);
        sectors
            .try_for_each(|sector| self.run(sector..sector + SECTOR_BYTES, SECTOR_BYTES, &set_up))
    }

    fn write(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Self::Error> {
        check_write(self, offset, bytes.len())?;
        let first = offset as usize;
        let set_up = |start: usize| {
            let buffer = bytes.get(start - first..)?.get(..BUFFER_BYTES)?;
            self.command(start, WRITE_BUFFER);
            // A chip whose buffer is not free would take the data for commands.
            self.wait(start)?;
            self.command(start, BUFFER_BYTES as u32 / 4 - 1);
            for (at, word) in (start..).step_by(4).zip(buffer.as_chunks::<4>().0) {
                self.bus.write(at, u32::from_le_bytes(*word));
            }
            Some(())
        };
        let mut starts = (first..first + bytes.len()).step_by(Self::WRITE_SIZE);
        starts
            .try_for_each(|start| self.run(start..start + Self::WRITE_SIZE, BUFFER_BYTES, &set_up))
    }
}
