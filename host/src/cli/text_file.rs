//! Reads a text file or stdin as a stream: the same UTF-8, however an editor saved it.
//!
//! UTF-16 is known by its byte-order mark. The mark is dropped, and every line ends in `\n`.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use forebay_shared::size::Size;

use crate::Error;

const CHUNK_BYTES: usize = 4 << 10;

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

pub(super) struct TextFile {
    source: Box<dyn Read>,
    /// The size of a regular file, and else 0.
    file_bytes: u64,
    encoding: Option<Encoding>,
    /// Bytes that do not make a character yet.
    undecoded: Vec<u8>,
    is_invalid: bool,
    /// The last character that was decoded, unless that was a leading byte-order mark.
    previous: Option<char>,
    text: String,
    consumed: usize,
}

impl TextFile {
    /// All of a file of up to `max_bytes`, without the line ends after its last line. `advice` is for
    /// a longer one.
    pub fn read_whole(path: &Path, max_bytes: usize, advice: &str) -> Result<String, Error> {
        let read = || {
            let mut file = Self::open(path)?;
            let mut text = String::new();
            while let piece = file.next_piece()?
                && !piece.is_empty()
            {
                if text.len() + piece.len() > max_bytes {
                    let limit = Size(max_bytes as u64);
                    return Err(io::Error::other(format!("it is longer than {limit}\n{advice}")));
                }
                text += piece;
            }
            text.truncate(text.trim_end_matches('\n').len());
            text.shrink_to_fit();
            Ok(text)
        };
        read().map_err(Error::file("read", path))
    }

    /// `-` is stdin.
    pub fn open(path: &Path) -> io::Result<Self> {
        if path == "-" {
            return Ok(Self::new(io::stdin()));
        }
        let file = File::open(path)?;
        Ok(Self { file_bytes: file.metadata()?.len(), ..Self::new(file) })
    }

    pub fn new(source: impl Read + 'static) -> Self {
        Self {
            source: Box::new(source),
            file_bytes: 0,
            encoding: None,
            undecoded: Vec::new(),
            is_invalid: false,
            previous: None,
            text: String::new(),
            consumed: 0,
        }
    }

    pub fn file_bytes(&self) -> u64 {
        self.file_bytes
    }

    /// Some more of the text, which is empty only at its end. It waits for no more than one
    /// character, and gives all that comes before an invalid byte before it fails.
    pub fn next_piece(&mut self) -> io::Result<&str> {
        self.text.clear();
        self.consumed = 0;
        while self.text.is_empty() {
            if self.is_invalid {
                return Err(io::Error::other("it is not UTF-8 text\nsave it as UTF-8"));
            }
            let mut chunk = [0; CHUNK_BYTES];
            match self.source.read(&mut chunk) {
                Ok(0) if self.undecoded.is_empty() => break,
                Ok(0) => self.is_invalid = true,
                Ok(count) => self.decode(&chunk[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(&self.text)
    }

    fn decode(&mut self, chunk: &[u8]) {
        let mut bytes = std::mem::take(&mut self.undecoded);
        bytes.extend(chunk);
        self.encoding = self.encoding.or(match bytes[..] {
            [0xff | 0xfe] => None,
            [0xff, 0xfe, ..] => Some(Encoding::Utf16(u16::from_le_bytes)),
            [0xfe, 0xff, ..] => Some(Encoding::Utf16(u16::from_be_bytes)),
            _ => Some(Encoding::Utf8),
        });
        let mut used = 0;
        match self.encoding {
            None => {}
            Some(Encoding::Utf8) => {
                let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
                valid.chars().for_each(|character| self.push(character));
                used = valid.len();
                let rest = str::from_utf8(&bytes[used..]);
                self.is_invalid = rest.is_err_and(|error| error.error_len().is_some());
            }
            Some(Encoding::Utf16(unit)) => {
                let units = bytes.as_chunks().0.iter().copied().map(unit);
                for character in char::decode_utf16(units).map_while(Result::ok) {
                    used += 2 * character.len_utf16();
                    self.push(character);
                }
                // Less may be half a surrogate pair.
                self.is_invalid = bytes.len() - used >= 4;
            }
        }
        bytes.drain(..used);
        self.undecoded = bytes;
    }

    fn push(&mut self, character: char) {
        match (self.previous, character) {
            (None, '\u{feff}') => return,
            (Some('\r'), '\n') => {}
            (_, '\r') => self.text.push('\n'),
            _ => self.text.push(character),
        }
        self.previous = Some(character);
    }
}

impl BufRead for TextFile {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.text.len() {
            self.next_piece()?;
        }
        Ok(&self.text.as_bytes()[self.consumed..])
    }

    fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }
}

impl Read for TextFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives `.1` bytes at a time.
    struct Slow(io::Cursor<Vec<u8>>, u64);

    impl Read for Slow {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            (&mut self.0).take(self.1).read(buffer)
        }
    }

    fn read(bytes: &[u8], at_a_time: u64) -> (String, bool) {
        let mut text = String::new();
        let mut file = TextFile::new(Slow(io::Cursor::new(bytes.to_vec()), at_a_time));
        let is_valid = file.read_to_string(&mut text).is_ok();
        (text, is_valid)
    }

    #[test]
    fn every_encoding_and_line_ending_reads_the_same_wherever_the_reads_end() {
        let saved = "\u{feff}a\r\n\r\né\r🦀\u{feff}\n";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect();
        let files: [Vec<u8>; 4] =
            [saved.into(), saved[3..].into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
        for (bytes, at_a_time) in files.iter().flat_map(|it| [1, 2, 3, 5, 99].map(|n| (it, n))) {
            assert_eq!(read(bytes, at_a_time), ("a\n\né\n🦀\u{feff}\n".into(), true));
        }
    }

    #[test]
    fn the_text_before_an_invalid_or_cut_character_is_read_and_then_it_fails() {
        let files: [&[u8]; 5] = [
            b"a\xffb",
            b"a\xf0\x9f",
            b"\xff\xfea\0b",
            b"\xff\xfea\0\x3e\xd8",
            b"\xff\xfea\0\x3e\xd8b\0",
        ];
        for (bytes, at_a_time) in files.iter().flat_map(|it| [1, 99].map(|n| (it, n))) {
            assert_eq!(read(bytes, at_a_time), ("a".into(), false), "{bytes:?}");
        }
    }
}
