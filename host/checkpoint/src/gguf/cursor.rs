//! Decodes GGUF's values from a stream. Every length is checked against the file's before use.

use std::io::Read;

use crate::error::FormatError;
use crate::limits::{self, Limit};

/// A metadata value.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    /// Wide enough for both `u64` and `i64`.
    Integer(i128),
    Float(f64),
    Boolean(bool),
    String(Vec<u8>),
    /// Left in the file: a tokenizer's arrays take many megabytes.
    Array(Array),
}

/// Where an array's items lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Array {
    pub item_type: u32,
    pub items: usize,
    pub offset: u64,
}

/// A position in a GGUF header.
pub(super) struct Cursor<R> {
    reader: R,
    position: u64,
    file_bytes: u64,
}

impl<R: Read> Cursor<R> {
    /// `reader` stands at `position` in a file of `file_bytes`.
    pub fn new(reader: R, position: u64, file_bytes: u64) -> Self {
        Self { reader, position, file_bytes }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    fn advance(&mut self, bytes: usize) -> Result<(), FormatError> {
        let end = self.position + bytes as u64;
        if end > self.file_bytes {
            return Err(FormatError::Truncated { expected: end, found: self.file_bytes });
        }
        limits::HEADER_BYTES.check(end)?;
        self.position = end;
        Ok(())
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        self.advance(N)?;
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32, FormatError> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, FormatError> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A 64-bit count or length.
    pub fn count(&mut self, limit: Limit) -> Result<usize, FormatError> {
        limit.check(self.u64()?)
    }

    /// A key, or a tensor's name.
    pub fn name(&mut self) -> Result<String, FormatError> {
        let at = self.position;
        String::from_utf8(self.string(limits::NAME_BYTES)?)
            .map_err(|_| FormatError::Header(format!("the name at byte {at} is not UTF-8")))
    }

    fn string(&mut self, limit: Limit) -> Result<Vec<u8>, FormatError> {
        let length = self.count(limit)?;
        self.advance(length)?;
        let mut bytes = vec![0; length];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// The next value, whose type has the code `value_type` in the GGUF specification.
    pub fn value(&mut self, value_type: u32) -> Result<Value, FormatError> {
        self.nested_value(value_type, 0)
    }

    fn nested_value(&mut self, value_type: u32, depth: u64) -> Result<Value, FormatError> {
        Ok(match value_type {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Boolean(self.bytes()? != [0]),
            8 => Value::String(self.string(limits::STRING_BYTES)?),
            9 => Value::Array(self.skip_array(depth + 1)?),
            10 => Value::Integer(self.u64()?.into()),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?).into()),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => {
                let at = self.position;
                return Err(FormatError::Header(format!(
                    "unknown value type {value_type} at byte {at}"
                )));
            }
        })
    }

    fn skip_array(&mut self, depth: u64) -> Result<Array, FormatError> {
        limits::ARRAY_DEPTH.check(depth)?;
        let item_type = self.u32()?;
        let items = self.count(limits::ARRAY_ITEMS)?;
        let offset = self.position;
        for _ in 0..items {
            self.nested_value(item_type, depth)?;
        }
        Ok(Array { item_type, items, offset })
    }
}
