//! Writes a choice's `logprobs` object, a token at a time.
//!
//! Nearly all of it is the alternatives, which are never kept: a chat's object is one list, and a
//! text's starts with `top_logprobs`. Only that one's three short columns wait for the end.

use std::borrow::Cow;
use std::fmt::Write;

use serde::{Serialize, Serializer};

use super::Endpoint;
use super::offsets::Offsets;
use crate::server::completion::write_json;
use crate::{Token, Vocabulary};

/// OpenAI's value for a token that is all but impossible. JSON has no infinity.
const MIN_LOGPROB: f32 = -9999.0;

pub(super) struct LogprobsWriter {
    endpoint: Endpoint,
    vocabulary: Vocabulary,
    offsets: Offsets,
    entries: usize,
    columns: Vec<Row>,
}

/// A token of a text.
struct Row {
    id: u32,
    logprob: Option<f32>,
    offset: usize,
}

/// A token of a chat.
#[derive(Serialize)]
struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

impl LogprobsWriter {
    pub fn new(endpoint: Endpoint, vocabulary: Vocabulary, offsets: Offsets) -> Self {
        Self { endpoint, vocabulary, offsets, entries: 0, columns: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.entries == 0
    }

    pub fn open(&self, body: &mut Vec<u8>) {
        body.extend(match self.endpoint {
            Endpoint::Chat => r#"{"content":["#.bytes(),
            Endpoint::Text => r#"{"top_logprobs":["#.bytes(),
        });
    }

    /// The first token of an echo, which follows nothing and so has no logprob.
    pub fn push_first(&mut self, id: u32, body: &mut Vec<u8>) {
        self.separate(body);
        body.extend(b"null");
        self.columns.push(Row { id, logprob: None, offset: self.offsets.of_prompt_token(id) });
    }

    pub fn push(&mut self, token: &Token, body: &mut Vec<u8>) {
        self.separate(body);
        let finite = |&(id, logprob): &(u32, f32)| (id, logprob.max(MIN_LOGPROB));
        let own = finite(&(token.id, token.logprob.unwrap_or(MIN_LOGPROB)));
        let top = token.top.iter().map(finite);
        match self.endpoint {
            Endpoint::Chat => {
                let top_logprobs = Some(top.map(|it| self.entry(it)).collect());
                write_json(body, &Entry { top_logprobs, ..self.entry(own) });
            }
            Endpoint::Text => {
                self.write_alternatives(top.chain([own]), body);
                let offset = self.offsets.of(token);
                self.columns.push(Row { id: token.id, logprob: Some(own.1), offset });
            }
        }
    }

    /// Ends the object. The next may follow, with the later tokens.
    pub fn close(&mut self, body: &mut Vec<u8>) {
        self.entries = 0;
        if self.endpoint == Endpoint::Chat {
            return body.extend(br#"],"refusal":null}"#);
        }
        let rows = std::mem::take(&mut self.columns);
        body.push(b']');
        write_column(body, "tokens", rows.iter().map(|row| self.name(row.id)));
        write_column(body, "token_logprobs", rows.iter().map(|row| row.logprob));
        write_column(body, "text_offset", rows.iter().map(|row| row.offset));
        body.push(b'}');
    }

    fn separate(&mut self, body: &mut Vec<u8>) {
        body.extend((self.entries > 0).then_some(b','));
        self.entries += 1;
    }

    fn entry(&self, (id, logprob): (u32, f32)) -> Entry<'_> {
        let bytes = self.vocabulary.spelling(id);
        Entry { token: self.name(id), logprob, bytes, top_logprobs: None }
    }

    /// Names are the keys, so of two tokens with one name only the first is listed.
    fn write_alternatives(&self, tokens: impl Iterator<Item = (u32, f32)>, body: &mut Vec<u8>) {
        let mut named: Vec<(Cow<'_, str>, f32)> = Vec::new();
        for (id, logprob) in tokens {
            let name = self.name(id);
            if named.iter().all(|(other, _)| *other != name) {
                named.push((name, logprob));
            }
        }
        let written = serde_json::Serializer::new(body).collect_map(named);
        written.expect("a vector takes any value");
    }

    fn name(&self, id: u32) -> Cow<'_, str> {
        name(self.vocabulary.spelling(id))
    }
}

/// A token that is part of a character is written as OpenAI writes it: `bytes:\xe2\x80`.
fn name(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map(Cow::from).unwrap_or_else(|_| {
        let mut name = String::from("bytes:");
        bytes.iter().for_each(|byte| _ = write!(name, "\\x{byte:02x}"));
        name.into()
    })
}

fn write_column(body: &mut Vec<u8>, key: &str, values: impl Iterator<Item: Serialize>) {
    body.extend(format!(",\"{key}\":").bytes());
    serde_json::Serializer::new(body).collect_seq(values).expect("a vector takes any value");
}
