//! Holds a batch's bytes on a disk until they are read back. A small batch needs no disk.

use std::io::{self, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use forebay_os::page_cache::UncachedWriter;
use forebay_os::platform;

/// The most that a spool keeps in memory.
pub(super) const BUFFER_BYTES: usize = 32 << 10;

/// Bytes that are only appended to: an unlinked file, and then a buffer.
pub(super) struct Spool<'a> {
    /// The file is in the first of these that is on a disk and can be written to.
    folders: &'a [PathBuf],
    file: Option<(&'a PathBuf, UncachedWriter)>,
    file_bytes: u64,
    buffer: Vec<u8>,
}

impl<'a> Spool<'a> {
    pub fn new(folders: &'a [PathBuf]) -> Self {
        Self { folders, file: None, file_bytes: 0, buffer: Vec::new() }
    }

    pub fn len(&self) -> u64 {
        self.file_bytes + self.buffer.len() as u64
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

    fn write_buffer(&mut self) -> io::Result<()> {
        let (folder, file) = match &mut self.file {
            Some(opened) => opened,
            None => self.file.insert(open(self.folders)?),
        };
        file.write_all(&self.buffer).map_err(|error| unwritable(folder, &error))?;
        self.file_bytes += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }
}

fn open(folders: &[PathBuf]) -> io::Result<(&PathBuf, UncachedWriter)> {
    let mut first_error = None;
    for folder in folders {
        let opened = match platform::is_in_memory(folder) {
            true => Err(io::Error::other("that folder is kept in RAM")),
            false => platform::unlinked_file(folder),
        };
        match opened {
            Ok(file) => return Ok((folder, UncachedWriter::new(file))),
            Err(error) => first_error = first_error.or(Some(unwritable(folder, &error))),
        }
    }
    Err(first_error.unwrap_or(io::ErrorKind::NotFound.into()))
}

fn unwritable(folder: &std::path::Path, error: &io::Error) -> io::Error {
    io::Error::other(format!(
        "its lines cannot wait in {}: {error}\nname a folder on a disk that has room with --spill-dir",
        folder.display()
    ))
}

impl Write for Spool<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == BUFFER_BYTES {
            self.write_buffer()?;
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
        let Spool { file, file_bytes, buffer, .. } = self.spool;
        let Range { start, end } = self.range;
        let wanted = (end - start).min(out.len() as u64) as usize;
        let out = &mut out[..wanted];
        let count = match file {
            Some((_, file)) if start < *file_bytes => file.file().read_at(out, start)?,
            _ => (&buffer[(start - file_bytes) as usize..]).read(out)?,
        };
        self.range.start += count as u64;
        Ok(count)
    }
}
