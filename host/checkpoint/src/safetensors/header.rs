//! Parses a safetensors header: its length in 8 bytes, then a JSON object with an entry per tensor.

use std::fmt;
use std::io::{self, Read};

use forebay_shared::weight::WeightType;
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::error::FormatError;
use crate::json_limits::JsonLimiter;
use crate::limits;
use crate::tensor::{self, BlockSize, Encoding, FileTensors, Tensor};

/// The length, and the brace that must follow it.
const PREFIX_BYTES: usize = 9;

/// The tensors of the file of `file_bytes` that `reader` is at the start of.
pub(super) fn parse(mut reader: impl Read, file_bytes: u64) -> Result<FileTensors, FormatError> {
    let truncated = |expected| FormatError::Truncated { expected, found: file_bytes };
    if file_bytes < PREFIX_BYTES as u64 {
        return Err(truncated(PREFIX_BYTES as u64));
    }
    let mut prefix = [0; PREFIX_BYTES];
    reader.read_exact(&mut prefix)?;
    let [length @ .., b'{'] = prefix else { return Err(FormatError::UnknownFormat) };
    let header_bytes = limits::HEADER_BYTES.check(u64::from_le_bytes(length))? as u64;
    let data_start = length.len() as u64 + header_bytes;
    if data_start > file_bytes {
        return Err(truncated(data_start));
    }

    let limiter = JsonLimiter::new(limits::STREAMED_JSON_VALUES, limits::NAME_BYTES);
    let text = limiter.around(b"{".chain(reader).take(header_bytes));
    let mut json = serde_json::Deserializer::from_reader(text);
    let mut tensors = json
        .deserialize_map(Entries { data_start })
        .and_then(|tensors| json.end().map(|()| tensors))
        .map_err(|error| match error.is_io() {
            true => io::Error::from(error)
                .downcast::<FormatError>()
                .unwrap_or_else(FormatError::Unreadable),
            false => FormatError::Header(error.to_string()),
        })?;
    tensor::check_extents(&mut tensors, file_bytes)?;
    check_no_holes(&tensors, data_start, file_bytes)?;
    Ok(tensors)
}

/// The format gives every byte to a tensor. A file with bytes to spare was most likely resumed at
/// the wrong place or copied as text, and then its weights have moved.
fn check_no_holes(
    in_order: &FileTensors,
    data_start: u64,
    file_bytes: u64,
) -> Result<(), FormatError> {
    let mut end = data_start;
    for (name, tensor) in in_order.iter().filter(|(_, tensor)| tensor.bytes > 0) {
        if tensor.offset != end {
            return Err(FormatError::Header(format!(
                "no tensor has the bytes before tensor {name}"
            )));
        }
        end += tensor.bytes;
    }
    if end < file_bytes {
        return Err(FormatError::TooLong { expected: end, found: file_bytes });
    }
    Ok(())
}

/// Without the advice on the error's second line, which the caller's error repeats.
fn refuse<E: de::Error>(reason: FormatError) -> E {
    match reason {
        FormatError::Header(cause) => E::custom(cause),
        other => E::custom(other.to_string().lines().next().unwrap_or_default()),
    }
}

/// Stops at the first dimension too many.
struct Shape(Vec<u64>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of dimensions")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sizes: A) -> Result<Self, A::Error> {
        while let Some(size) = sizes.next_element()? {
            self.0.push(size);
            limits::DIMENSIONS.check(self.0.len() as u64).map_err(refuse::<A::Error>)?;
        }
        Ok(self)
    }
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Shape,
    data_offsets: [u64; 2],
}

impl Entry {
    fn into_tensor(self, name: &str, data_start: u64) -> Result<Tensor, FormatError> {
        let Self { dtype, shape: Shape(shape), data_offsets: [start, end] } = self;
        let float = WeightType::ALL.iter().find(|known| known.is_float() && known.name() == dtype);
        let bytes = match float {
            Some(float) => tensor::stored_bytes(name, &shape, BlockSize::of(*float))?,
            // Quantized weights, and the scales of some.
            None if matches!(&*dtype, "U8" | "I8" | "F8_E4M3" | "F8_E8M0") => {
                tensor::stored_bytes(name, &shape, BlockSize::new(1, 1))?
            }
            None if dtype == "I32" => tensor::stored_bytes(name, &shape, BlockSize::new(1, 4))?,
            None if dtype == "I64" => tensor::stored_bytes(name, &shape, BlockSize::new(1, 8))?,
            None => end.saturating_sub(start),
        };
        if end.checked_sub(start) != Some(bytes) {
            return Err(FormatError::Header(format!(
                "tensor {name} is {dtype} {shape:?}, which does not fill bytes {start} to {end}"
            )));
        }
        let encoding =
            float.map_or_else(|| Encoding::Other(dtype.into()), |&f| Encoding::Weights(f));
        Ok(Tensor { shape, encoding, file: 0, offset: data_start.saturating_add(start), bytes })
    }
}

/// Turns entries into tensors as they stream past, so that the header is never held whole.
struct Entries {
    data_start: u64,
}

impl<'de> Visitor<'de> for Entries {
    type Value = FileTensors;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<FileTensors, A::Error> {
        let mut tensors = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            limits::TENSORS.check(tensors.len() as u64 + 1).map_err(refuse::<A::Error>)?;
            let entry: Entry = map.next_value()?;
            let tensor = entry.into_tensor(&name, self.data_start).map_err(refuse::<A::Error>)?;
            tensors.push((name, tensor));
        }
        Ok(tensors)
    }
}
