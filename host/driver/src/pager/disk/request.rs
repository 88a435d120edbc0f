//! One read or write, resumed after short or interrupted calls until it is complete.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use forebay_os::{Span, platform};
use forebay_shared::program::PageId;

use super::file::{DiskFile, FileId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// A transfer between a file and memory.
#[derive(Debug)]
pub struct IoRequest {
    pub page: PageId,
    pub direction: Direction,
    pub file_id: FileId,
    pub(super) file: Arc<DiskFile>,
    /// Where the part that is left starts in the file.
    pub offset: u64,
    /// The part that is left. A read may reach past the file's end, to fill its last block.
    pub memory: Span,
    /// Where the bytes that matter lie in the file.
    needed: Range<u64>,
    pub(super) whole_bytes: u64,
    was_direct: bool,
    pub(super) started: Instant,
}

impl IoRequest {
    pub fn new(
        page: PageId,
        file_id: FileId,
        file: Arc<DiskFile>,
        direction: Direction,
        needed: Range<u64>,
        memory: Span,
    ) -> Self {
        let offset = needed.start;
        let whole_bytes = memory.len();
        let was_direct = file.is_direct();
        let started = Instant::now();
        Self {
            page,
            direction,
            file_id,
            file,
            offset,
            memory,
            needed,
            whole_bytes,
            was_direct,
            started,
        }
    }

    /// Moves what one call moves.
    pub fn run_once(&self) -> io::Result<usize> {
        match self.direction {
            Direction::Read => self.memory.read_at(self.file.file(), self.offset),
            Direction::Write => self.memory.write_at(self.file.file(), self.offset),
        }
    }

    /// Moves all of it on this thread.
    pub fn run_to_end(mut self) -> io::Result<()> {
        while !self.advance(self.run_once())? {}
        Ok(())
    }

    /// Takes the outcome of one call, and says whether the request is complete.
    pub(super) fn advance(&mut self, outcome: io::Result<usize>) -> io::Result<bool> {
        match outcome {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => {
                self.offset += moved as u64;
                self.memory = self.memory.rest(moved as u64);
            }
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                ) => {}
            // Some file systems accept the flag, and refuse the first read.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && self.was_direct => {
                self.file.stop_direct()?;
            }
            Err(error) => return Err(error),
        }
        let is_complete = self.offset >= self.needed.end;
        if is_complete && !self.was_direct {
            // The page cache counts against the budget, and only clean pages can be dropped.
            if self.direction == Direction::Write {
                self.file.file().sync_data()?;
            }
            platform::drop_cached(self.file.file(), self.needed.start, self.whole_bytes);
        }
        self.was_direct = self.file.is_direct();
        Ok(is_complete)
    }
}
