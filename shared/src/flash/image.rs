//! An image: a header of one page, then a payload that is put in RAM or ROM and entered at its start.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};
use crc::{CRC_32_ISO_HDLC, Crc};

use super::{FlashError, PAGE};
use crate::device::{Descriptor, WIRE_VERSION};

/// The format of the images and flash maps that this release writes.
pub const FORMAT: u32 = 1;

pub(super) static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);

/// The CRC-32 that images and plan containers use, which is zlib's.
pub fn checksum(bytes: &[u8]) -> u32 {
    CRC.checksum(bytes)
}

/// A page of magic, format version, `body`, zeros, and the checksum of all those.
pub(super) fn seal<T: Pod>(magic: [u8; 8], body: &T) -> [u8; PAGE] {
    let mut page = [0; PAGE];
    page[..8].copy_from_slice(&magic);
    page[8..12].copy_from_slice(&FORMAT.to_le_bytes());
    page[16..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(body));
    let sum = checksum(&page[..PAGE - 4]);
    page[PAGE - 4..].copy_from_slice(&sum.to_le_bytes());
    page
}

/// The body of the page that `bytes` start with.
pub(super) fn unseal<T: Pod>(magic: [u8; 8], bytes: &[u8]) -> Result<T, FlashError> {
    bytes.starts_with(&magic).then_some(()).ok_or(FlashError::NotAnImage)?;
    let page: &[u8; PAGE] = bytes.first_chunk().ok_or(FlashError::Checksum)?;
    if checksum(&page[..PAGE - 4]).to_le_bytes() != page[PAGE - 4..] {
        return Err(FlashError::Checksum);
    }
    match bytemuck::pod_read_unaligned(&page[8..12]) {
        FORMAT => Ok(bytemuck::pod_read_unaligned(&page[16..][..size_of::<T>()])),
        other => Err(FlashError::Format(other)),
    }
}

/// What an image must have been built for, to run on a board.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target<'a> {
    /// The board's name.
    pub board: &'a str,
    /// The memory that the image runs in.
    pub firmware: Range<u64>,
    /// Where the control block lies.
    pub shared_address: u64,
}

/// What an image says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ImageHeader {
    board: [u8; 32],
    version: [u8; 32],
    /// Where the payload is copied to, and entered.
    pub load_address: u64,
    /// Where the firmware keeps its control block.
    pub shared_address: u64,
    /// The payload's length.
    pub payload_bytes: u32,
    /// The payload's [`checksum`].
    pub payload_checksum: u32,
    /// The [`WIRE_VERSION`] that the firmware speaks.
    pub wire_version: u32,
    reserved: u32,
}

const _: () = assert!(size_of::<ImageHeader>() == 96);

impl ImageHeader {
    /// The first bytes of every image.
    pub const MAGIC: [u8; 8] = *b"FOREBAYI";

    /// The header of `payload`, a firmware of this release's wire version.
    pub fn new(target: &Target<'_>, version: &str, payload: &[u8]) -> Self {
        Self {
            board: Descriptor::label(target.board),
            version: Descriptor::label(version),
            load_address: target.firmware.start,
            shared_address: target.shared_address,
            payload_bytes: payload.len() as u32,
            payload_checksum: checksum(payload),
            wire_version: WIRE_VERSION,
            reserved: 0,
        }
    }

    /// Reads the header that `bytes` start with.
    pub fn from_page(bytes: &[u8]) -> Result<Self, FlashError> {
        unseal(Self::MAGIC, bytes)
    }

    /// The header as it is stored.
    pub fn to_page(&self) -> [u8; PAGE] {
        seal(Self::MAGIC, self)
    }

    /// Checks a whole image, and returns its header and payload.
    pub fn split(image: &[u8]) -> Result<(Self, &[u8]), FlashError> {
        let header = Self::from_page(image)?;
        let payload = image[PAGE..].get(..header.payload_bytes as usize);
        let payload = payload.filter(|payload| checksum(payload) == header.payload_checksum);
        Ok((header, payload.ok_or(FlashError::Checksum)?))
    }

    /// The board that it was built for.
    pub fn board(&self) -> &str {
        Descriptor::text(&self.board)
    }

    /// The version of the firmware's package.
    pub fn version(&self) -> &str {
        Descriptor::text(&self.version)
    }

    /// Whether the image can run on `target`.
    pub fn check(&self, target: &Target<'_>) -> Result<(), FlashError> {
        if self.board != Descriptor::label(target.board) {
            return Err(FlashError::OtherBoard);
        }
        let Range { start, end } = target.firmware;
        let fits = u64::from(self.payload_bytes) <= end.saturating_sub(start);
        let same = self.load_address == start && self.shared_address == target.shared_address;
        (same && fits).then_some(()).ok_or(FlashError::OtherMap)
    }
}
