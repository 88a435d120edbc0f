//! A parallel NOR flash with Intel's command set: two 16-bit chips on a 32-bit bus.

use embedded_storage::nor_flash::{
    ErrorType, NorFlash, NorFlashErrorKind, ReadNorFlash, check_erase, check_read, check_write,
};

use super::Registers;

const ERASE: u32 = 0x20;
const CLEAR_STATUS: u32 = 0x50;
const READ_STATUS: u32 = 0x70;
const CONFIRM: u32 = 0xd0;
const WRITE_BUFFER: u32 = 0xe8;
const READ_ARRAY: u32 = 0xff;

// Status bits.
const READY: u32 = 0x80;
const FAILED: u32 = 0x3a;

/// Looks at the status before a chip counts as dead. They outlast an erase of several seconds.
const PATIENCE: u32 = 100_000_000;

/// The same value for both chips.
const fn both(value: u32) -> u32 {
    value << 16 | value
}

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

    /// Confirms the operation that has been set up at `offset`, and waits for its outcome.
    fn commit(&self, offset: usize) -> Result<(), NorFlashErrorKind> {
        self.bus.write(offset, both(CONFIRM));
        let mut statuses = (0..PATIENCE).map(|_| {
            self.bus.write(offset, both(READ_STATUS));
            self.bus.read::<u32>(offset)
        });
        let status = statuses.find(|status| status & both(READY) == both(READY));
        self.bus.write(offset, both(CLEAR_STATUS));
        self.bus.write(offset, both(READ_ARRAY));
        status.filter(|status| status & both(FAILED) == 0).map(drop).ok_or(NorFlashErrorKind::Other)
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
    /// The smallest write buffer of such chips: 32 words.
    const WRITE_SIZE: usize = 128;
    const ERASE_SIZE: usize = SECTOR_BYTES;

    fn erase(&mut self, from: u32, to: u32) -> Result<(), Self::Error> {
        check_erase(self, from, to)?;
        (from as usize..to as usize).step_by(SECTOR_BYTES).try_for_each(|sector| {
            self.bus.write(sector, both(ERASE));
            self.commit(sector)
        })
    }

    fn write(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Self::Error> {
        check_write(self, offset, bytes.len())?;
        let starts = (offset as usize..).step_by(Self::WRITE_SIZE);
        starts.zip(bytes.chunks(Self::WRITE_SIZE)).try_for_each(|(start, buffer)| {
            // The buffer is free, since the last operation has been waited for.
            self.bus.write(start, both(WRITE_BUFFER));
            self.bus.write(start, both(buffer.len() as u32 / 4 - 1));
            for (at, word) in (start..).step_by(4).zip(buffer.as_chunks().0) {
                self.bus.write(at, u32::from_le_bytes(*word));
            }
            self.commit(start)
        })
    }
}
