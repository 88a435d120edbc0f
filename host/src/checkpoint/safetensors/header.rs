//! Parses a safetensors header: its length in 8 bytes, then a JSON object with an entry a tensor.

use std::fmt;
use std::io::Read;

use forebay_shared::weight::WeightType;
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::checkpoint::tensor::{self, FileTensors};
use crate::checkpoint::{Defect, Encoding, Tensor, limits};

/// The length, and the brace that must follow it.
const PREFIX_BYTES: usize = 9;

/// The tensors of the file of `file_bytes` that `reader` is at the start of.
pub(super) fn parse(mut reader: impl Read, file_bytes: u64) -> Result<FileTensors, Defect> {
    let truncated = |expected| Defect::Truncated { expected, found: file_bytes };
    if file_bytes < PREFIX_BYTES as u64 {
        return Err(truncated(PREFIX_BYTES as u64));
    }
    let mut prefix = [0; PREFIX_BYTES];
    reader.read_exact(&mut prefix)?;
    let [length @ .., b'{'] = prefix else { return Err(Defect::UnknownFormat) };
    let header_bytes = limits::HEADER_BYTES.admit(u64::from_le_bytes(length))? as u64;
    let data_start = length.len() as u64 + header_bytes;
    if data_start > file_bytes {
        return Err(truncated(data_start));
    }

    let mut json = serde_json::Deserializer::from_reader(b"{".chain(reader).take(header_bytes));
    let mut tensors = json
        .deserialize_map(Entries { data_start })
        .and_then(|tensors| json.end().map(|()| tensors))
        .map_err(|error| match error.is_io() {
            true => Defect::Unreadable(error.into()),
            false => Defect::Header(error.to_string()),
        })?;
    tensor::check_extents(&mut tensors, file_bytes)?;
    Ok(tensors)
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

impl Entry {
    fn into_tensor(self, name: &str, data_start: u64) -> Result<Tensor, Defect> {
        let Self { dtype, shape, data_offsets: [start, end] } = self;
        limits::DIMENSIONS.admit(shape.len() as u64)?;
        let float = WeightType::ALL.iter().find(|known| known.is_float() && known.name() == dtype);
        let bytes = match float {
            Some(float) => tensor::stored_bytes(name, &shape, (1, float.block_bytes()))?,
            // Quantized weights, and the scales of some.
            None if matches!(&*dtype, "U8" | "F8_E4M3") => {
                tensor::stored_bytes(name, &shape, (1, 1))?
            }
            None => end.saturating_sub(start),
        };
        if end.checked_sub(start) != Some(bytes) {
            return Err(Defect::Header(format!(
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
        // Without the advice on its second line, which the caller's error repeats.
        let refuse = |defect: Defect| match defect {
            Defect::Header(cause) => de::Error::custom(cause),
            other => de::Error::custom(other.to_string().lines().next().unwrap_or_default()),
        };
        let mut tensors = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            limits::TENSORS.admit(tensors.len() as u64 + 1).map_err(refuse)?;
            let entry: Entry = map.next_value()?;
            let tensor = entry.into_tensor(&name, self.data_start).map_err(refuse)?;
            tensors.push((name, tensor));
        }
        Ok(tensors)
    }
}
