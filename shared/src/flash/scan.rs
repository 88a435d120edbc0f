//! Scans and checks the images in the two flash slots. The bootloader, the firmware and the host
//! all judge by this.

use super::image::CRC;
use super::{ERASED, FlashError, FlashMap, ImageHeader, PAGE};

/// The header's offset in a slot. Before it lies a page for each [`FlashSlotState`].
pub(super) const HEADER: u32 = 4 * PAGE as u32;
/// The payload's offset in a slot.
pub(super) const PAYLOAD: u32 = HEADER + PAGE as u32;

/// How far an image has come. Each state is entered by programming its own page of the slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlashSlotState {
    /// Written and read back, and never booted.
    Sealed = 0,
    /// Booted once, on trial.
    Tried = 1,
    /// Passed its trial.
    Confirmed = 2,
    /// Was still on trial at the next boot.
    Rejected = 3,
}

impl FlashSlotState {
    /// The offset of its page in a slot.
    pub const fn offset(self) -> u32 {
        self as u32 * PAGE as u32
    }

    /// What the page of any state holds, for the image with this sequence number.
    pub fn page(sequence: u32) -> [u8; PAGE] {
        let mut page = [0; PAGE];
        page[..8].copy_from_slice(bytemuck::bytes_of(&[sequence, !sequence]));
        page
    }
}

/// A slot whose image is whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlashSlot {
    /// 0 for A, 1 for B.
    pub index: usize,
    /// Higher in the slot that was written later.
    pub sequence: u32,
    /// How far the image has come.
    pub state: FlashSlotState,
    /// What it is.
    pub header: ImageHeader,
}

impl FlashSlot {
    /// The offset of the image in a slot.
    pub const IMAGE_OFFSET: u32 = HEADER;

    /// `A` or `B`.
    pub fn letter(&self) -> char {
        ['A', 'B'][self.index]
    }
}

/// Reads the page at an offset of the flash.
pub(super) type ReadPage<'a> = dyn FnMut(u32) -> Result<[u8; PAGE], FlashError> + 'a;

/// Slots A and B, or why each is of no use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlashScan(pub [Result<FlashSlot, FlashError>; 2]);

impl FlashScan {
    /// Reads both slots, and checks every byte of their images.
    pub fn new(map: &FlashMap, read: &mut ReadPage<'_>) -> Self {
        Self([0, 1].map(|index| slot(map, index, read)))
    }

    /// A whole image, in whatever state.
    pub fn any(&self) -> Option<FlashSlot> {
        self.0.into_iter().flatten().next()
    }

    /// The newest image in this state.
    pub fn newest(&self, state: FlashSlotState) -> Option<FlashSlot> {
        let found = self.0.into_iter().flatten().filter(|slot| slot.state == state);
        found.max_by_key(|slot| slot.sequence)
    }
}

fn slot(map: &FlashMap, index: usize, read: &mut ReadPage<'_>) -> Result<FlashSlot, FlashError> {
    let start = map.slots[index];
    let seal = read(start)?;
    let sequence = bytemuck::pod_read_unaligned(&seal[..4]);
    if seal != FlashSlotState::page(sequence) {
        return Err(FlashError::NotAnImage);
    }
    let mut state = FlashSlotState::Sealed;
    for later in [FlashSlotState::Tried, FlashSlotState::Confirmed, FlashSlotState::Rejected] {
        // A torn write counts: the decision had been made, and its page cannot be written again.
        if read(start + later.offset())? != [ERASED; PAGE] {
            state = later;
        }
    }
    Ok(FlashSlot { index, sequence, state, header: image(map, index, read, &mut |_| ())? })
}

/// Checks a slot's image, and shows its payload to `each` page by page.
pub(super) fn image(
    map: &FlashMap,
    index: usize,
    read: &mut ReadPage<'_>,
    each: &mut dyn FnMut(&[u8]),
) -> Result<ImageHeader, FlashError> {
    let header = ImageHeader::from_page(&read(map.slots[index] + HEADER)?)?;
    let bytes = header.payload_bytes;
    if bytes > map.room() {
        return Err(FlashError::TooLarge { bytes, room: map.room() });
    }
    let mut digest = CRC.digest();
    for offset in (0..bytes).step_by(PAGE) {
        let page = read(map.slots[index] + PAYLOAD + offset)?;
        let payload = &page[..PAGE.min((bytes - offset) as usize)];
        digest.update(payload);
        each(payload);
    }
    (digest.finalize() == header.payload_checksum).then_some(header).ok_or(FlashError::Checksum)
}
