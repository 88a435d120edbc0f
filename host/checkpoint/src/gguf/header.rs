//! Parses the header of one GGUF file: counts, metadata, then a record for each tensor.

use std::collections::BTreeMap;
use std::io::Read;

use super::cursor::{Cursor, Value};
use super::types;
use crate::error::FormatError;
use crate::limits;
use crate::tensor::{self, FileTensors, Tensor};

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;

pub(super) struct Header {
    pub values: BTreeMap<String, Value>,
    pub tensors: FileTensors,
}

/// The header of the file of `file_bytes` that `reader` is at the start of.
pub(super) fn parse(reader: impl Read, file_bytes: u64) -> Result<Header, FormatError> {
    let mut cursor = Cursor::new(reader, 0, file_bytes);
    if cursor.bytes()? != *MAGIC {
        return Err(FormatError::UnknownFormat);
    }
    let version = cursor.u32()?;
    if version.swap_bytes() == 3 {
        return Err(FormatError::BigEndian);
    }
    if !matches!(version, 2 | 3) {
        return Err(FormatError::GgufVersion { version });
    }
    let tensor_count = cursor.count(limits::TENSORS)?;
    let key_count = cursor.count(limits::METADATA_KEYS)?;

    let mut values = BTreeMap::new();
    for _ in 0..key_count {
        let key = cursor.name()?;
        if values.contains_key(&key) {
            return Err(FormatError::Header(format!("metadata key {key} appears twice")));
        }
        let value_type = cursor.u32()?;
        values.insert(key, cursor.value(value_type)?);
    }
    let alignment = alignment(&values)?;

    let records = (0..tensor_count).map(|_| tensor_record(&mut cursor));
    let mut tensors = records.collect::<Result<FileTensors, _>>()?;
    let data_start = cursor.position().next_multiple_of(alignment);
    for (name, tensor) in &mut tensors {
        if !tensor.offset.is_multiple_of(alignment) {
            return Err(FormatError::Header(format!(
                "tensor {name} is not aligned to {alignment}"
            )));
        }
        tensor.offset = tensor.offset.saturating_add(data_start);
    }
    tensor::check_extents(&mut tensors, file_bytes)?;
    Ok(Header { values, tensors })
}

fn alignment(values: &BTreeMap<String, Value>) -> Result<u64, FormatError> {
    const KEY: &str = "general.alignment";
    match values.get(KEY) {
        None => Ok(DEFAULT_ALIGNMENT),
        Some(&Value::Integer(bytes @ 1..=0xffff_ffff)) => Ok(bytes as u64),
        Some(Value::Integer(bytes)) => Err(FormatError::Header(format!(
            "{KEY} is {bytes}, but must be a positive 32-bit number"
        ))),
        Some(_) => Err(FormatError::MetadataType { key: KEY.to_owned(), expected: "an integer" }),
    }
}

/// A tensor whose offset still counts from the start of the data.
fn tensor_record(cursor: &mut Cursor<impl Read>) -> Result<(String, Tensor), FormatError> {
    let name = cursor.name()?;
    let dimensions = limits::DIMENSIONS.check(cursor.u32()?.into())?;
    let mut shape = (0..dimensions).map(|_| cursor.u64()).collect::<Result<Vec<_>, _>>()?;
    shape.reverse();
    let code = cursor.u32()?;
    let (encoding, block) =
        types::by_code(code).ok_or_else(|| types::unsupported(&name, &code.to_string()))?;
    let bytes = tensor::stored_bytes(&name, &shape, block)?;
    Ok((name, Tensor { shape, encoding, file: 0, offset: cursor.u64()?, bytes }))
}
