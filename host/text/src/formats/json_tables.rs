//! Parses the two large members of `tokenizer.json` straight into flat tables.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::strings::Strings;

/// Pieces and their ids, in the order of the file.
#[derive(Default)]
pub(super) struct Vocab {
    pub pieces: Strings,
    pub ids: Vec<u32>,
}

impl<'de> Deserialize<'de> for Vocab {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Vocab {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map from tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((piece, id)) = map.next_entry::<String, u32>()? {
            self.pieces.push(piece);
            self.ids.push(id);
        }
        Ok(self)
    }

    /// Passes over a Unigram model's list, so that the model can be refused by name.
    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| self)
    }
}

/// The left and right half of each merge, in turn.
#[derive(Default)]
pub(super) struct MergeList(pub Strings);

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "a merge must be \"left right\" or [\"left\", \"right\"]")]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl<'de> Deserialize<'de> for MergeList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for MergeList {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(merge) = list.next_element()? {
            match merge {
                Merge::Joined(line) => self.push_joined(&line).map_err(A::Error::custom)?,
                Merge::Pair(left, right) => [left, right].iter().for_each(|half| self.0.push(half)),
            }
        }
        Ok(self)
    }
}

impl MergeList {
    /// Adds a line of `merges.txt`, the form that GGUF and older JSON files keep.
    pub fn push_joined(&mut self, line: &str) -> Result<(), String> {
        if !line.starts_with("#version") {
            let (left, right) = line.split_once(' ').ok_or_else(|| format!("merge {line:?}"))?;
            self.0.push(left);
            self.0.push(right);
        }
        Ok(())
    }
}
