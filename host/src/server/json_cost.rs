//! Bounds the heap that a request's JSON will take, without building any of it.
//!
//! The size of the text says little: the seven bytes of `{"":0},` become over a thousand. So this
//! counts the values. Each is charged for every form in which it lives at once: as a
//! `serde_json::Value`, as a template's value, and in the messages that the template gets.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

/// A value's place in its parent's vector, which may be half empty.
const VALUE_BYTES: u64 = 112;
/// The smallest allocations of a string's copies.
const STRING_BYTES: u64 = 96;
/// For each byte of a string.
const STRING_COPIES: u64 = 6;
/// Vectors start with room for four.
const ARRAY_BYTES: u64 = 256;
/// A B-tree's node has room for eleven entries, and a template's map has a hash table.
const OBJECT_BYTES: u64 = 1280;

/// For text that is not JSON, the cost of the part that a parser reads before it fails.
pub(super) fn tree_bytes(text: &[u8]) -> u64 {
    let total = Cell::new(0);
    Counter { total: &total, is_quoted: false }.count(text);
    total.get()
}

#[derive(Clone, Copy)]
struct Counter<'a> {
    total: &'a Cell<u64>,
    /// This JSON is itself inside a string.
    is_quoted: bool,
}

impl Counter<'_> {
    fn count(self, text: &[u8]) {
        let _ = self.deserialize(&mut serde_json::Deserializer::from_slice(text));
    }

    fn add<E>(self, bytes: u64) -> Result<(), E> {
        self.total.set(self.total.get() + bytes);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.add(VALUE_BYTES)
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        self.add(VALUE_BYTES)
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        self.add(VALUE_BYTES)
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        self.add(VALUE_BYTES)
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        self.add(VALUE_BYTES)
    }

    /// A tool call's arguments are JSON in a string, and are parsed too.
    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        if !self.is_quoted && text.trim_start().starts_with(['{', '[']) {
            Self { is_quoted: true, ..self }.count(text.as_bytes());
        }
        self.add(VALUE_BYTES + STRING_BYTES + STRING_COPIES * text.len() as u64)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.add(VALUE_BYTES + ARRAY_BYTES)?;
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.add(VALUE_BYTES + OBJECT_BYTES)?;
        while entries.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn values_count_when_they_are_quoted_or_followed_by_an_error() {
        let zeros = json!(vec![0; 1000]).to_string();
        let tree = 1000 * size_of::<Value>() as u64;
        assert!(tree_bytes(zeros.as_bytes()) > tree);
        assert!(tree_bytes(zeros.replace(']', "?").as_bytes()) > tree);
        let quoted = json!({"arguments": zeros}).to_string();
        assert!(tree_bytes(quoted.replace('[', "\\u005b").as_bytes()) > tree);
        assert!(tree_bytes(quoted.replace('[', "a").as_bytes()) < tree);
    }
}
