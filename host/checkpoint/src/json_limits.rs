//! Limits the depth and size of JSON as it streams to the parser, before any tree is allocated.

use std::io::{self, BufReader, Read};

use crate::error::FormatError;
use crate::limits::{self, Limit};

/// Tells the bytes of JSON's strings from the rest, as the text goes by.
#[derive(Clone, Copy, Debug, Default)]
pub struct StringTracker {
    is_in_string: bool,
    is_escaped: bool,
}

impl StringTracker {
    /// Takes the next byte. Returns whether it lies between a string's quotes.
    #[inline]
    pub fn push(&mut self, byte: u8) -> bool {
        let is_quote = byte == b'"' && !self.is_escaped;
        self.is_escaped = self.is_in_string && byte == b'\\' && !self.is_escaped;
        self.is_in_string ^= is_quote;
        self.is_in_string && !is_quote
    }

    /// Whether a string is open.
    pub fn is_in_string(&self) -> bool {
        self.is_in_string
    }
}

/// Follows strings and brackets. Whether the text is valid is left to the parser.
pub(crate) struct JsonLimiter {
    max_values: Limit,
    /// For the strings of the outermost object.
    max_outer_string: Limit,
    depth: u64,
    values: u64,
    strings: StringTracker,
    /// The bytes so far of the last string.
    string_bytes: u64,
}

impl JsonLimiter {
    pub fn new(max_values: Limit, max_outer_string: Limit) -> Self {
        let strings = StringTracker::default();
        Self { max_values, max_outer_string, depth: 0, values: 0, strings, string_bytes: 0 }
    }

    /// Takes the next bytes of the text.
    pub fn check(&mut self, bytes: &[u8]) -> Result<(), FormatError> {
        for &byte in bytes {
            match byte {
                _ if self.strings.push(byte) => {
                    self.string_bytes += 1;
                    if self.depth == 1 {
                        self.max_outer_string.check(self.string_bytes)?;
                    }
                }
                b'"' => self.string_bytes = 0,
                b'[' | b'{' | b',' => {
                    self.depth += u64::from(byte != b',');
                    self.values += 1;
                    limits::JSON_DEPTH.check(self.depth)?;
                    self.max_values.check(self.values)?;
                }
                b']' | b'}' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
        }
        Ok(())
    }

    /// A read past a limit fails with an error that holds the [`FormatError`].
    pub fn around(self, reader: impl Read) -> BufReader<impl Read> {
        BufReader::new(LimitedReader { limiter: self, reader })
    }
}

/// Applies the limits to a JSON file that is too large to be parsed as one tree.
pub fn stream_json(reader: impl Read) -> BufReader<impl Read> {
    JsonLimiter::new(limits::STREAMED_JSON_VALUES, limits::STRING_BYTES).around(reader)
}

struct LimitedReader<R> {
    limiter: JsonLimiter,
    reader: R,
}

impl<R: Read> Read for LimitedReader<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(into)?;
        self.limiter.check(&into[..count]).map_err(io::Error::other)?;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_admitted(text: &str) -> bool {
        let mut limiter = JsonLimiter::new(limits::JSON_VALUES, limits::NAME_BYTES);
        text.as_bytes().chunks(3).all(|bytes| limiter.check(bytes).is_ok())
    }

    #[test]
    fn the_depth_admitted_is_the_depth_that_can_be_parsed() {
        for depth in [127, 128] {
            let text = "[".repeat(depth) + &"]".repeat(depth);
            assert_eq!(is_admitted(&text), depth == 127);
            assert_eq!(serde_json::from_str::<serde_json::Value>(&text).is_ok(), depth == 127);
        }
    }

    #[test]
    fn brackets_count_only_outside_strings() {
        let brackets = "[".repeat(200);
        assert!(is_admitted(&format!(r#"["\"{brackets}"]"#)));
        assert!(!is_admitted(&format!(r#"["\\",{brackets}"#)));
    }
}
