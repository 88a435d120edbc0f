//! A flash that is stricter than a real one, and whose power can be cut.

use embedded_storage::nor_flash::{ErrorType, NorFlash, NorFlashErrorKind, ReadNorFlash};

use super::{ERASED, PAGE};

/// How much of the operation that the cut interrupts takes effect.
#[derive(Clone, Copy, Debug)]
pub enum TornWrite {
    Nothing,
    FirstByte,
    FirstHalf,
    SecondHalf,
    RandomBits,
    Everything,
}

impl TornWrite {
    pub const ALL: [Self; 6] = [
        Self::Nothing,
        Self::FirstByte,
        Self::FirstHalf,
        Self::SecondHalf,
        Self::RandomBits,
        Self::Everything,
    ];

    /// The bits of a byte that change.
    fn mask(self, index: usize, length: usize) -> u8 {
        let whole = match self {
            Self::RandomBits => return noise(index),
            Self::Nothing => false,
            Self::FirstByte => index == 0,
            Self::FirstHalf => index < length / 2,
            Self::SecondHalf => index >= length / 2,
            Self::Everything => true,
        };
        if whole { 0xff } else { 0 }
    }
}

pub fn noise(index: usize) -> u8 {
    ((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 29) as u8
}

/// Starts full of noise, and panics at a write to bytes that are not erased.
#[derive(Clone, Debug)]
pub struct FakeFlash {
    pub bytes: Vec<u8>,
    /// The operations that succeed before the cut, and what becomes of the next.
    pub cut: Option<(usize, TornWrite)>,
}

impl FakeFlash {
    pub fn new(bytes: u32) -> Self {
        Self { bytes: (0..bytes as usize).map(noise).collect(), cut: None }
    }

    fn change(&mut self, offset: u32, values: &[u8]) -> Result<(), NorFlashErrorKind> {
        let (torn_write, outcome) = match &mut self.cut {
            Some((0, torn_write)) => {
                (core::mem::replace(torn_write, TornWrite::Nothing), Err(NorFlashErrorKind::Other))
            }
            cut => {
                cut.iter_mut().for_each(|(left, _)| *left -= 1);
                (TornWrite::Everything, Ok(()))
            }
        };
        for (index, value) in values.iter().enumerate() {
            let byte = &mut self.bytes[offset as usize + index];
            *byte ^= (*byte ^ value) & torn_write.mask(index, values.len());
        }
        outcome
    }
}

impl ErrorType for FakeFlash {
    type Error = NorFlashErrorKind;
}

impl ReadNorFlash for FakeFlash {
    const READ_SIZE: usize = PAGE;

    fn read(&mut self, offset: u32, bytes: &mut [u8]) -> Result<(), Self::Error> {
        embedded_storage::nor_flash::check_read(self, offset, bytes.len()).unwrap();
        bytes.copy_from_slice(&self.bytes[offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn capacity(&self) -> usize {
        self.bytes.len()
    }
}

impl NorFlash for FakeFlash {
    const WRITE_SIZE: usize = PAGE;
    const ERASE_SIZE: usize = 2048;

    fn erase(&mut self, from: u32, to: u32) -> Result<(), Self::Error> {
        embedded_storage::nor_flash::check_erase(self, from, to).unwrap();
        self.change(from, &vec![ERASED; (to - from) as usize])
    }

    fn write(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Self::Error> {
        embedded_storage::nor_flash::check_write(self, offset, bytes.len()).unwrap();
        let old = &self.bytes[offset as usize..][..bytes.len()];
        assert!(old.iter().all(|&byte| byte == ERASED), "{offset:#x} is not erased");
        self.change(offset, bytes)
    }
}
