//! Streams a stored KV cache to or from its file, with checksums. A checksum is the SHA-256 of all
//! the bytes before it, other than earlier checksums.

use std::fs::File;
use std::io::{self, Read, Write};

use forebay_os::platform;
use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};

pub(crate) const CHECKSUM_BYTES: usize = SHA256_OUTPUT_LEN;
/// What has been read is dropped from the page cache in runs of this size.
const MAX_CACHED_BYTES: u64 = 1 << 20;

/// Reads a file from its start, and leaves none of it in the page cache.
pub(crate) struct ChecksumReader {
    file: File,
    sum: Context,
    offset: u64,
}

impl ChecksumReader {
    pub fn new(file: File) -> Self {
        Self { file, sum: Context::new(&SHA256), offset: 0 }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn read(&mut self, into: &mut [u8]) -> io::Result<()> {
        self.read_unsummed(into)?;
        self.sum.update(into);
        Ok(())
    }

    /// Reads a checksum. Returns whether it is right.
    pub fn verify(&mut self) -> io::Result<bool> {
        let mut stored = [0; CHECKSUM_BYTES];
        self.read_unsummed(&mut stored)?;
        Ok(self.sum.clone().finish().as_ref() == stored)
    }

    fn read_unsummed(&mut self, into: &mut [u8]) -> io::Result<()> {
        self.file.read_exact(into)?;
        let before = self.offset;
        self.offset += into.len() as u64;
        if before / MAX_CACHED_BYTES != self.offset / MAX_CACHED_BYTES {
            platform::drop_cached(&self.file, 0, self.offset);
        }
        Ok(())
    }
}

impl Drop for ChecksumReader {
    fn drop(&mut self) {
        // A length of 0 reaches the end, and so takes what was read ahead too.
        platform::drop_cached(&self.file, 0, 0);
    }
}

pub(crate) struct ChecksumWriter<W> {
    out: W,
    sum: Context,
}

impl<W: Write> ChecksumWriter<W> {
    pub fn new(out: W) -> Self {
        Self { out, sum: Context::new(&SHA256) }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.sum.update(bytes);
        self.out.write_all(bytes)
    }

    /// Writes a checksum, and flushes.
    pub fn seal(&mut self) -> io::Result<()> {
        self.out.write_all(self.sum.clone().finish().as_ref())?;
        self.out.flush()
    }
}
