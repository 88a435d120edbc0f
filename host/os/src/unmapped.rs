//! Unmapped device memory, which only its transport can copy to and from, such as a card's.
//!
//! The kernel cannot read straight into a BAR, so files reach such memory through a bounce buffer.

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use forebay_shared::plan::BLOCK_BYTES;

/// The most that one call moves.
const BUFFER_BYTES: usize = 128 << 10;

/// Device memory that is reached by copies, through a BAR or a DMA engine. Several threads copy at
/// once, to ranges that do not overlap.
///
/// A copy that fails must also stop the board, so that it reports no step that lacked those bytes.
pub trait UnmappedMemory: Debug + Send + Sync {
    /// Copies the bytes from `offset` on into `out`.
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;
    /// Copies `bytes` to `offset`. The board must see them once this returns.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
}

impl dyn UnmappedMemory {
    /// One `pread` of up to `bytes` into the memory at `offset`.
    pub(super) fn fill(
        &self,
        offset: u64,
        bytes: usize,
        file: &File,
        at: u64,
    ) -> io::Result<usize> {
        with_buffer(bytes, |buffer| {
            let count = file.read_at(buffer, at)?;
            self.write(offset, &buffer[..count]).map(|()| count)
        })
    }

    /// One `pwrite` of up to `bytes` of the memory at `offset`.
    pub(super) fn drain(
        &self,
        offset: u64,
        bytes: usize,
        file: &File,
        at: u64,
    ) -> io::Result<usize> {
        with_buffer(bytes, |buffer| {
            self.read(offset, buffer).and_then(|()| file.write_at(buffer, at))
        })
    }
}

/// Calls `work` with a bounce buffer for the first part of `bytes`, aligned for direct I/O.
pub(super) fn with_buffer<R>(bytes: usize, work: impl FnOnce(&mut [u8]) -> R) -> R {
    let bytes = bytes.min(BUFFER_BYTES);
    let mut memory = vec![0; bytes + BLOCK_BYTES as usize];
    let start = memory.as_ptr().align_offset(BLOCK_BYTES as usize);
    work(&mut memory[start..][..bytes])
}
