//! The text of `run` or `perplexity`, piece by piece, without the line ends after its last line.

use std::io;
use std::path::{Path, PathBuf};

use forebay_shared::size::{MIB, Size};

use super::text_file::TextFile;
use crate::Error;

/// Some millions of tokens. It also ends a stream that never does.
const MAX_BYTES: u64 = 16 * MIB;
const MAX_LINE_ENDS_IN_PIECE: usize = 4 << 10;

pub(super) struct PromptFile {
    path: PathBuf,
    file: TextFile,
    read_bytes: u64,
    /// The line ends that are due before `waiting`, or that trail if no more text comes.
    line_ends: usize,
    /// Text with more than line ends in it.
    waiting: Option<String>,
}

fn check_length(bytes: u64) -> io::Result<()> {
    match bytes {
        ..=MAX_BYTES => Ok(()),
        _ => Err(io::Error::other(format!("it is longer than {}", Size(MAX_BYTES)))),
    }
}

impl PromptFile {
    /// `-` is stdin.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            let file = TextFile::open(path)?;
            check_length(file.file_bytes())?;
            let mut opened =
                Self { path: path.into(), file, read_bytes: 0, line_ends: 0, waiting: None };
            // A folder, or a file that is not text, is reported before a model is downloaded.
            opened.wait_for_text()?;
            Ok(opened)
        };
        open().map_err(Error::file("read", path))
    }

    fn wait_for_text(&mut self) -> io::Result<()> {
        while self.waiting.is_none() {
            let piece = self.file.next_piece()?;
            self.read_bytes += piece.len() as u64;
            check_length(self.read_bytes)?;
            match piece.trim_end_matches('\n') {
                _ if piece.is_empty() => {
                    // A terminal would wait for a second end of input.
                    self.file = TextFile::new(io::empty());
                    break;
                }
                "" => self.line_ends += piece.len(),
                _ => self.waiting = Some(piece.to_owned()),
            }
        }
        Ok(())
    }
}

impl Iterator for PromptFile {
    type Item = Result<String, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Err(error) = self.wait_for_text() {
            return Some(Err(Error::file("read", &self.path)(error)));
        }
        if self.waiting.is_some() && self.line_ends > 0 {
            let count = self.line_ends.min(MAX_LINE_ENDS_IN_PIECE);
            self.line_ends -= count;
            return Some(Ok("\n".repeat(count)));
        }
        let mut piece = self.waiting.take()?;
        self.line_ends = piece.len() - piece.trim_end_matches('\n').len();
        piece.truncate(piece.len() - self.line_ends);
        Some(Ok(piece))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_line_ends_after_the_last_line_are_dropped() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for count in [0, 1, 4094, 4095, 4096, 10_000] {
            let ends = "\n".repeat(count);
            std::fs::write(&file, format!("{ends}a{ends}b{ends}")).unwrap();
            let text: Result<String, _> = PromptFile::open(file.path()).unwrap().collect();
            assert!(text.unwrap() == format!("{ends}a{ends}b"), "{count}");
        }
    }
}
