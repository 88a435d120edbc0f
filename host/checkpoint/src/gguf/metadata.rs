//! A GGUF file's keys and values. Arrays stay in the file until someone asks for them.

use std::collections::BTreeMap;
use std::io::{Seek, SeekFrom};

use forebay_os::WeightFile;

use super::cursor::{Cursor, Value};
use crate::error::{CheckpointError, FormatError};
use crate::file;

/// The metadata of a GGUF checkpoint. A single value of another type than asked for is `None`.
#[derive(Debug)]
pub struct GgufMetadata {
    file: WeightFile,
    values: BTreeMap<String, Value>,
}

impl GgufMetadata {
    pub(super) fn new(file: WeightFile, values: BTreeMap<String, Value>) -> Self {
        Self { file, values }
    }

    /// The file that holds the metadata.
    pub fn file(&self) -> &WeightFile {
        &self.file
    }

    /// Every key, in alphabetical order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// A UTF-8 string.
    pub fn string(&self, key: &str) -> Option<&str> {
        match self.values.get(key)? {
            Value::String(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// An integer of any stored size that fits an `i64`.
    pub fn integer(&self, key: &str) -> Option<i64> {
        self.values.get(key).and_then(as_integer)
    }

    /// A number, stored as a float or as an integer.
    pub fn float(&self, key: &str) -> Option<f64> {
        self.values.get(key).and_then(as_float)
    }

    /// A Boolean.
    pub fn boolean(&self, key: &str) -> Option<bool> {
        match self.values.get(key)? {
            &Value::Boolean(value) => Some(value),
            _ => None,
        }
    }

    /// The length of an array, without reading it.
    pub fn array_len(&self, key: &str) -> Option<usize> {
        match self.values.get(key)? {
            Value::Array(array) => Some(array.items),
            _ => None,
        }
    }

    /// Reads an array of strings from the file.
    pub fn strings(&self, key: &str) -> Result<Option<Vec<String>>, CheckpointError> {
        self.array(key, "an array of UTF-8 strings", |value| match value {
            Value::String(bytes) => String::from_utf8(bytes).ok(),
            _ => None,
        })
    }

    /// Reads an array of integers from the file. Booleans count as 0 and 1.
    pub fn integers(&self, key: &str) -> Result<Option<Vec<i64>>, CheckpointError> {
        self.array(key, "an array of integers", |value| match value {
            Value::Boolean(value) => Some(value.into()),
            value => as_integer(&value),
        })
    }

    /// Reads an array of numbers from the file.
    pub fn floats(&self, key: &str) -> Result<Option<Vec<f64>>, CheckpointError> {
        self.array(key, "an array of numbers", |value| as_float(&value))
    }

    fn array<T>(
        &self,
        key: &str,
        expected: &'static str,
        convert: impl Fn(Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, CheckpointError> {
        let wrong_type = || FormatError::MetadataType { key: key.to_owned(), expected };
        let array = match self.values.get(key) {
            None => return Ok(None),
            Some(Value::Array(array)) => array,
            Some(_) => return Err(wrong_type().at(&self.file.path)),
        };
        let (_, items) = file::parse(&self.file.path, |mut reader, now| {
            if now != self.file.identity {
                return Err(FormatError::Changed {
                    expected: self.file.identity.bytes,
                    found: now.bytes,
                });
            }
            reader.seek(SeekFrom::Start(array.offset))?;
            let mut cursor = Cursor::new(reader, array.offset, now.bytes);
            let mut items = Vec::with_capacity(array.items);
            for _ in 0..array.items {
                items.push(convert(cursor.value(array.item_type)?).ok_or_else(wrong_type)?);
            }
            Ok(items)
        })?;
        Ok(Some(items))
    }
}

fn as_integer(value: &Value) -> Option<i64> {
    match *value {
        Value::Integer(integer) => integer.try_into().ok(),
        _ => None,
    }
}

fn as_float(value: &Value) -> Option<f64> {
    match *value {
        Value::Float(float) => Some(float),
        Value::Integer(integer) => Some(integer as f64),
        _ => None,
    }
}
