//! One file of the cache: the pages of one part of a sequence's state. `docs/formats.md` describes it.
//!
//! ```text
//! header | checksum | page | checksum | page | checksum | ...
//! ```
//!
//! Each page is checked before the engine gets it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use forebay_driver::engine::{Engine, EngineError, StatePage};
use forebay_os::page_cache::UncachedWriter;
use forebay_shared::weight::KV_BLOCK_POSITIONS as BLOCK;

use super::key::{Digest, Key};
use crate::checksum::{CHECKSUM_BYTES, ChecksumReader, ChecksumWriter};

/// It ends with the format's version.
pub(crate) const MAGIC: &[u8; 16] = b"forebay prefix 1";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 16],
    key: Digest,
    /// How many of `tokens` the pages hold. 0 for recurrent state.
    count: u32,
    tokens: [u32; BLOCK],
}

const _: () = assert!(size_of::<Header>() == 180);

/// A file's failure costs a recomputation. The engine's fails the step.
#[derive(Debug, thiserror::Error)]
pub(super) enum CopyError {
    #[error(transparent)]
    File(#[from] io::Error),
    #[error(transparent)]
    Engine(#[from] EngineError),
}

/// An entry whose header is sound, read up to its pages.
pub(super) struct Entry {
    pub key: Key,
    header: Header,
    reader: ChecksumReader,
}

/// The size of the file that holds pages of these sizes.
pub(super) fn file_bytes(pages: impl Iterator<Item = usize>) -> u64 {
    let sections = [size_of::<Header>()].into_iter().chain(pages);
    sections.map(|bytes| (bytes + CHECKSUM_BYTES) as u64).sum()
}

pub(super) fn damage() -> io::Error {
    io::Error::other("it is damaged")
}

impl Entry {
    /// `None` if there is no such file. One that is not `bytes` long is damaged.
    pub fn open(path: &Path, key: Key, bytes: u64) -> io::Result<Option<Self>> {
        match fs::symlink_metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            // Opening a pipe would wait for ever.
            Ok(found) if !found.is_file() => return Err(io::Error::other("it is not a file")),
            _ => {}
        }
        let mut reader = match File::open(path) {
            // Another process has just evicted it.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => ChecksumReader::new(file?),
        };
        let length = reader.file().metadata()?.len();
        if length < file_bytes([].into_iter()) {
            return Err(damage());
        }
        let mut header = Header::zeroed();
        reader.read(bytemuck::bytes_of_mut(&mut header))?;
        if header.magic != *MAGIC {
            return Err(io::Error::other("it is not an entry of this version"));
        }
        let is_sound = reader.verify()?
            && length == bytes
            && header.key == key.0
            && header.count as usize <= BLOCK;
        is_sound.then(|| Some(Self { key, header, reader })).ok_or_else(damage)
    }

    pub fn file(&self) -> &File {
        self.reader.file()
    }

    /// Those of its block.
    pub fn tokens(&self) -> &[u32] {
        &self.header.tokens[..self.header.count as usize]
    }

    /// Fills `pages`, through a `buffer` that holds the largest.
    pub fn load(
        mut self,
        engine: &mut Engine,
        pages: &[StatePage],
        buffer: &mut [u8],
    ) -> Result<(), CopyError> {
        for &page in pages {
            let bytes = &mut buffer[..page.bytes];
            self.reader.read(bytes)?;
            if !self.reader.verify()? {
                return Err(damage().into());
            }
            engine.write_state(page, bytes)?;
        }
        Ok(())
    }
}

/// An entry that is about to be written.
pub(super) struct NewEntry<'a> {
    pub key: Key,
    /// Those of its block.
    pub tokens: &'a [u32],
    pub pages: &'a [StatePage],
}

impl NewEntry<'_> {
    pub fn bytes(&self) -> u64 {
        file_bytes(self.pages.iter().map(|page| page.bytes))
    }

    /// Puts it on the disk, and out of the page cache.
    pub fn write(
        &self,
        file: &File,
        engine: &mut Engine,
        buffer: &mut [u8],
    ) -> Result<(), CopyError> {
        let count = self.tokens.len();
        let mut header =
            Header { magic: *MAGIC, key: self.key.0, count: count as u32, tokens: [0; BLOCK] };
        header.tokens[..count].copy_from_slice(self.tokens);
        let mut out = UncachedWriter::new(file.try_clone()?);
        let mut writer = ChecksumWriter::new(&mut out);
        writer.write(bytemuck::bytes_of(&header))?;
        writer.seal()?;
        for &page in self.pages {
            let bytes = &mut buffer[..page.bytes];
            engine.read_state_into(page, bytes)?;
            writer.write(bytes)?;
            writer.seal()?;
        }
        Ok(out.sync()?)
    }
}
