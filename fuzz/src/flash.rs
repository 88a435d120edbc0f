//! A flash image, as the host inspects it, the bootloader boots it and the firmware updates it.

use embedded_storage::nor_flash::{ErrorType, NorFlash, NorFlashErrorKind, ReadNorFlash};
use forebay_shared::flash::file::Contents;
use forebay_shared::flash::{ERASED, FlashMap, FlashSlots, ImageHeader, PAGE, Target, checksum};

use crate::{accepted, file};

/// The board of the golden flash.
const TARGET: Target<'_> =
    Target { board: "bench", firmware: 0x8000_0000..0x8000_2000, shared_address: 0x9000_0000 };

/// Opens the input as a file. If it is a whole flash, boots it, and updates it with each header
/// that it holds and the pages after that.
pub fn flash(input: &[u8]) -> bool {
    accepted(ImageHeader::split(input));
    let mut bytes = input.to_vec();
    for page in bytes.as_chunks_mut::<PAGE>().0.iter_mut().filter(|it| it.starts_with(b"FOREBAY")) {
        let (body, sum) = page.split_at_mut(PAGE - 4);
        sum.copy_from_slice(&checksum(body).to_le_bytes());
    }
    match accepted(Contents::open(file(".img", &bytes).path())) {
        Some(Contents::Flash(map, _)) => boot_and_update(&bytes, map),
        Some(Contents::Image(image)) => accepted(image.check_name(TARGET.board)).is_some(),
        None => false,
    }
}

fn boot_and_update(bytes: &[u8], map: FlashMap) -> bool {
    let mut slots = FlashSlots::new(Nor(bytes.to_vec()), map, TARGET);
    let ram = &mut [0; 0x2000];
    let has_booted = accepted(slots.boot(ram)).is_some();
    let pages = bytes.as_chunks::<PAGE>().0;
    for (at, header) in pages.iter().enumerate() {
        if accepted(slots.begin(header)).is_some() {
            accepted(pages[at + 1..].iter().try_for_each(|page| slots.append(page)));
            accepted(slots.seal());
            assert!(slots.boot(ram).is_ok() || !has_booted, "an update left nothing to boot");
        }
    }
    has_booted
}

/// Panics at any access outside itself.
struct Nor(Vec<u8>);

impl ErrorType for Nor {
    type Error = NorFlashErrorKind;
}

impl ReadNorFlash for Nor {
    const READ_SIZE: usize = PAGE;

    fn read(&mut self, offset: u32, bytes: &mut [u8]) -> Result<(), Self::Error> {
        bytes.copy_from_slice(&self.0[offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn capacity(&self) -> usize {
        self.0.len()
    }
}

impl NorFlash for Nor {
    const WRITE_SIZE: usize = PAGE;
    const ERASE_SIZE: usize = PAGE;

    fn erase(&mut self, from: u32, to: u32) -> Result<(), Self::Error> {
        self.0[from as usize..to as usize].fill(ERASED);
        Ok(())
    }

    fn write(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Self::Error> {
        let cells = &mut self.0[offset as usize..][..bytes.len()];
        cells.iter_mut().zip(bytes).for_each(|(cell, byte)| *cell &= byte);
        Ok(())
    }
}
