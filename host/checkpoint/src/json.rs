//! Reads the JSON files beside the weights, as editors and Python write them.

use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{CheckpointError, FormatError};
use crate::json_limits::{JsonLimiter, StringTracker};
use crate::{file, limits};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const NOT_FINITE: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];

/// The file's value, or `None` if there is no such file.
///
/// Python's bare `NaN` and `Infinity` become strings: harmless in a field that nobody reads, and
/// refused in one that must be a number.
pub fn read_json(path: &Path) -> Result<Option<serde_json::Value>, CheckpointError> {
    file::is_listed(path).then(|| read_as(path)).transpose()
}

/// As [`read_json`], for a file that must exist and have the shape of `T`.
pub(crate) fn read_as<T: DeserializeOwned>(path: &Path) -> Result<T, CheckpointError> {
    let (_, value) = file::parse(path, |reader, identity| {
        let mut text = Vec::with_capacity(limits::JSON_BYTES.check(identity.bytes)?);
        reader.take(identity.bytes).read_to_end(&mut text)?;
        JsonLimiter::new(limits::JSON_VALUES, limits::STRING_BYTES).check(&text)?;
        parse(&text).map_err(FormatError::Json)
    })?;
    Ok(value)
}

fn parse<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<T> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    serde_json::from_slice(text).or_else(|_| serde_json::from_slice(&quote_not_finite(text)))
}

fn quote_not_finite(mut text: &[u8]) -> Vec<u8> {
    let mut quoted = Vec::with_capacity(text.len());
    let mut strings = StringTracker::default();
    while let Some(&byte) = text.first() {
        let word = NOT_FINITE.iter().find(|word| !strings.is_in_string() && text.starts_with(word));
        let taken = word.map_or(1, |word| word.len());
        let quote = word.map(|_| b'"');
        quoted.extend(quote.iter().chain(&text[..taken]).chain(&quote));
        strings.push(byte);
        text = &text[taken..];
    }
    quoted
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::parse;

    #[test]
    fn python_constants_become_strings_and_strings_stay_as_they_are() {
        let text = "\u{feff}{\"a\": [NaN, -Infinity],\r\n \"b\\\" NaN\": Infinity}";
        let expected = json!({"a": ["NaN", "-Infinity"], "b\" NaN": "Infinity"});
        assert_eq!(parse::<Value>(text.as_bytes()).unwrap(), expected);
    }
}
