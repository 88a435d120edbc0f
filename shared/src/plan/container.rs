//! The envelope of a plan: a header, then tagged sections of postcard.
//!
//! | bytes | field, little-endian |
//! |---|---|
//! | 8 | `FOREBAYP` |
//! | 4 | format version |
//! | 4 | length of the body |
//! | 4 | CRC-32 of the body |
//! | | the body: for each section a 4-byte tag, a 4-byte length, and that many bytes |

use crc::{CRC_32_ISO_HDLC, Crc, NoTable};
use serde::de::DeserializeOwned;

/// The first bytes of every plan.
pub const MAGIC: [u8; 8] = *b"FOREBAYP";

/// The format that this release writes.
pub const VERSION: u32 = 1;

const HEADER_BYTES: usize = 20;

/// Names a section. Readers pass over the tags that they do not ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub [u8; 4]);

impl Tag {
    /// One chip's [`ChipPlan`](super::ChipPlan).
    pub const CHIP: Self = Self(*b"CHIP");
}

impl core::fmt::Display for Tag {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

/// Why bytes are not a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ContainerError {
    /// The magic number is wrong.
    #[error("it is not a Forebay plan")]
    NotAPlan,
    /// A later release wrote it.
    #[error("it has format version {0}, and this release reads up to {VERSION}")]
    Version(u32),
    /// It ends early.
    #[error("it is cut short: {actual} bytes of {expected}")]
    Truncated {
        /// The length that the header states.
        expected: usize,
        /// The length that it has.
        actual: usize,
    },
    /// Its bytes have changed.
    #[error("its checksum is wrong")]
    Checksum,
    /// A section is missing, or does not hold what its tag says.
    #[error("its {0} section is missing or malformed")]
    Section(Tag),
}

/// A firmware reads only a chip's small section, which does not repay a table of 1 KiB.
fn crc32(body: &[u8]) -> u32 {
    const BITWISE: Crc<u32, NoTable> = Crc::<u32, NoTable>::new(&CRC_32_ISO_HDLC);
    if cfg!(feature = "alloc") { crate::flash::checksum(body) } else { BITWISE.checksum(body) }
}

/// A container whose header and checksum are right.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a> {
    body: &'a [u8],
}

fn take_word(bytes: &[u8]) -> Option<(u32, &[u8])> {
    bytes.split_first_chunk().map(|(word, rest)| (u32::from_le_bytes(*word), rest))
}

impl<'a> Reader<'a> {
    /// Checks the header and the checksum. Bytes past the stated length are padding.
    pub fn new(bytes: &'a [u8]) -> Result<Self, ContainerError> {
        let truncated = |expected| ContainerError::Truncated { expected, actual: bytes.len() };
        let (magic, rest) = bytes.split_at(bytes.len().min(MAGIC.len()));
        if !MAGIC.starts_with(magic) {
            return Err(ContainerError::NotAPlan);
        }
        let (version, rest) = take_word(rest).ok_or(truncated(HEADER_BYTES))?;
        if version != VERSION {
            return Err(ContainerError::Version(version));
        }
        let (length, rest) = take_word(rest).ok_or(truncated(HEADER_BYTES))?;
        let (checksum, rest) = take_word(rest).ok_or(truncated(HEADER_BYTES))?;
        let length = length as usize;
        let body = rest.get(..length).ok_or(truncated(length.saturating_add(HEADER_BYTES)))?;
        if crc32(body) != checksum {
            return Err(ContainerError::Checksum);
        }
        Ok(Self { body })
    }

    /// The length of the header and the body.
    pub fn stored_bytes(&self) -> usize {
        HEADER_BYTES + self.body.len()
    }

    /// Decodes every section with this tag.
    pub fn all<T: DeserializeOwned>(
        &self,
        tag: Tag,
    ) -> impl Iterator<Item = Result<T, ContainerError>> + use<'a, T> {
        let mut rest = self.body;
        core::iter::from_fn(move || {
            let (found, after) = rest.split_first_chunk()?;
            let (length, after) = take_word(after)?;
            let section;
            (section, rest) = after.split_at_checked(length as usize)?;
            Some((Tag(*found), section))
        })
        .filter(move |(found, _)| *found == tag)
        .map(move |(_, bytes)| postcard::from_bytes(bytes).or(Err(ContainerError::Section(tag))))
    }

    /// Decodes the first section with this tag.
    pub fn one<T: DeserializeOwned>(&self, tag: Tag) -> Result<T, ContainerError> {
        self.all(tag).next().unwrap_or(Err(ContainerError::Section(tag)))
    }
}

/// Builds a container.
#[cfg(feature = "alloc")]
#[derive(Debug, Default)]
pub struct Writer {
    body: alloc::vec::Vec<u8>,
}

#[cfg(feature = "alloc")]
impl Writer {
    /// Appends a section.
    pub fn section(&mut self, tag: Tag, value: &impl serde::Serialize) -> &mut Self {
        let bytes = postcard::to_allocvec(value).expect("plan types have a postcard form");
        self.body.extend(tag.0.into_iter().chain((bytes.len() as u32).to_le_bytes()).chain(bytes));
        self
    }

    /// The header and the sections.
    pub fn finish(&self) -> alloc::vec::Vec<u8> {
        let words = [VERSION, self.body.len() as u32, crc32(&self.body)];
        [&MAGIC, words.map(u32::to_le_bytes).as_flattened(), &self.body].concat()
    }
}

#[cfg(all(test, feature = "alloc"))]
mod tests {
    use super::*;

    const OTHER: Tag = Tag(*b"OTHR");

    fn sample() -> Vec<u8> {
        Writer::default().section(OTHER, &"passed over").section(Tag::CHIP, &300u32).finish()
    }

    #[test]
    fn finds_a_section_by_its_tag() {
        let bytes = sample();
        let reader = Reader::new(&bytes).unwrap();
        assert_eq!(reader.one(Tag::CHIP), Ok(300u32));
        assert_eq!(reader.one::<u32>(Tag(*b"NONE")), Err(ContainerError::Section(Tag(*b"NONE"))));
    }

    #[test]
    fn refuses_every_truncation_and_every_flipped_bit() {
        let bytes = sample();
        for length in 0..bytes.len() {
            assert!(Reader::new(&bytes[..length]).is_err(), "cut to {length}");
        }
        for bit in 0..8 * bytes.len() {
            let mut changed = bytes.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(Reader::new(&changed).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn names_a_newer_version() {
        let mut bytes = sample();
        bytes[8] = 9;
        assert_eq!(Reader::new(&bytes).err(), Some(ContainerError::Version(9)));
    }
}
