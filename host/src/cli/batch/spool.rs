//! Holds a batch's bytes on a disk until they are read back. A small batch needs no disk, and where
//! there is none, any batch stays in memory as far as the budget has room.

use std::cell::Cell;
use std::io::{self, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{env, mem};

use forebay_checkpoint::folder_of;
use forebay_os::page_cache::UncachedWriter;
use forebay_os::platform;

use crate::Options;
use crate::cli::console::note;
use crate::session::budget::{MIN_TEXT_BYTES, text_room};

/// The most that a spool with a file keeps in memory.
pub(super) const BUFFER_BYTES: usize = 32 << 10;

/// Where a batch's spools may be.
pub(super) struct SpoolSpace {
    /// A file is in the first of these that is on a disk and can be written to.
    folders: Vec<PathBuf>,
    /// Whether the user has named the folder.
    is_chosen: bool,
    memory: Option<u64>,
    /// The full buffers that stay in memory for want of a disk.
    held_bytes: Cell<usize>,
    has_noted: Cell<bool>,
}

impl SpoolSpace {
    /// Where the KV cache would spill or, where that is RAM, beside the results.
    pub fn new(options: &Options, output: &Path) -> Self {
        let folders = match &options.spill_dir {
            Some(chosen) => vec![chosen.clone()],
            None => vec![env::temp_dir(), "/var/tmp".into(), folder_of(output).into()],
        };
        Self {
            folders,
            is_chosen: options.spill_dir.is_some(),
            memory: options.memory,
            held_bytes: Cell::new(0),
            has_noted: Cell::new(false),
        }
    }

    /// What its spools hold in memory, beyond a buffer each.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes.get()
    }

    /// `None` if there is no disk to write to.
    fn open(&self) -> io::Result<Option<(&Path, UncachedWriter)>> {
        for folder in self.folders.iter().filter(|folder| !platform::is_in_memory(folder)) {
            match platform::unlinked_file(folder) {
                Ok(file) => return Ok(Some((folder, UncachedWriter::new(file)))),
                Err(error) if self.is_chosen => return Err(unwritable(folder, &error)),
                Err(_) => {}
            }
        }
        if !self.has_noted.replace(true) {
            note(
                "the batch waits in memory, since it has no folder on a disk; --spill-dir names one",
            );
        }
        Ok(None)
    }

    /// Counts one more full buffer, if the budget still has room for text beside it.
    fn hold_buffer(&self) -> io::Result<()> {
        if text_room(self.memory).map_err(io::Error::other)? as u64 <= MIN_TEXT_BYTES {
            return Err(io::Error::other(
                "its lines do not fit in the budget, and have no disk to wait on\n\
                 name a folder on a disk with --spill-dir, or raise --memory",
            ));
        }
        self.held_bytes.set(self.held_bytes() + BUFFER_BYTES);
        Ok(())
    }
}

/// Bytes that are only appended to: an unlinked file or else full buffers, and then a buffer.
pub(super) struct Spool<'a> {
    space: &'a SpoolSpace,
    file: Option<(&'a Path, UncachedWriter)>,
    full_buffers: Vec<Vec<u8>>,
    /// In the file, or in the full buffers.
    stored_bytes: u64,
    buffer: Vec<u8>,
}

impl<'a> Spool<'a> {
    pub fn new(space: &'a SpoolSpace) -> Self {
        Self { space, file: None, full_buffers: Vec::new(), stored_bytes: 0, buffer: Vec::new() }
    }

    pub fn len(&self) -> u64 {
        self.stored_bytes + self.buffer.len() as u64
    }

    pub fn buffered_bytes(&self) -> u64 {
        self.buffer.len() as u64
    }

    /// Takes its dirty pages out of the memory that the process is charged for.
    pub fn sync(&mut self) -> io::Result<()> {
        let Some((folder, file)) = &mut self.file else { return Ok(()) };
        file.sync().map_err(|error| unwritable(folder, &error))
    }

    /// Its bytes from `offset` on.
    pub fn reader(&self, offset: u64) -> BufReader<impl Read> {
        BufReader::new(self.part(offset..self.len()))
    }

    pub fn part(&self, range: Range<u64>) -> impl Read {
        Part { spool: self, range }
    }

    fn store_buffer(&mut self) -> io::Result<()> {
        if self.stored_bytes == 0 {
            self.file = self.space.open()?;
        }
        if let Some((folder, file)) = &mut self.file {
            file.write_all(&self.buffer).map_err(|error| unwritable(folder, &error))?;
            self.buffer.clear();
        } else {
            self.space.hold_buffer()?;
            self.buffer.shrink_to_fit();
            self.full_buffers
                .push(mem::replace(&mut self.buffer, Vec::with_capacity(BUFFER_BYTES)));
        }
        self.stored_bytes += BUFFER_BYTES as u64;
        Ok(())
    }
}

impl Drop for Spool<'_> {
    fn drop(&mut self) {
        self.space.held_bytes.update(|held| held - self.full_buffers.len() * BUFFER_BYTES);
    }
}

fn unwritable(folder: &Path, error: &io::Error) -> io::Error {
    io::Error::other(format!(
        "its lines cannot wait in {}: {error}\nname a folder on a disk that has room with --spill-dir",
        folder.display()
    ))
}

impl Write for Spool<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == BUFFER_BYTES {
            self.store_buffer()?;
        }
        self.buffer.write(&bytes[..bytes.len().min(BUFFER_BYTES - self.buffer.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Part<'a> {
    spool: &'a Spool<'a>,
    range: Range<u64>,
}

impl Read for Part<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let Spool { file, full_buffers, stored_bytes, buffer, .. } = self.spool;
        let Range { start, end } = self.range;
        let wanted = (end - start).min(out.len() as u64) as usize;
        let out = &mut out[..wanted];
        let count = match file {
            _ if start >= *stored_bytes => {
                (&buffer[(start - stored_bytes) as usize..]).read(out)?
            }
            Some((_, file)) => file.file().read_at(out, start)?,
            None => {
                let full = &full_buffers[start as usize / BUFFER_BYTES];
                (&full[start as usize % BUFFER_BYTES..]).read(out)?
            }
        };
        self.range.start += count as u64;
        Ok(count)
    }
}
