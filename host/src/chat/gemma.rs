//! Gemma 4's tool calls: `call:f{key:value,..}`. Values are as in JSON, but keys are bare, and a
//! string lies between two [`QUOTE`]s, with no escapes.

use minijinja::value::ValueKind;

use super::json::{Json, entries, json_text};
use super::message::ToolCall;
use super::signatures::Signatures;
use super::tool_calls::{leading, named};

pub(super) const QUOTE: &str = "<|\"|>";
pub(super) const CALL: &str = "call:";
/// Of lists and objects, as for JSON.
const MAX_DEPTH: usize = 128;

/// Parses the text between the markers of one call.
pub(super) fn parse(body: &str, tools: &Signatures) -> Option<Vec<ToolCall>> {
    let text = body.strip_prefix(CALL)?;
    let (name, arguments) = text.split_at(text.find('{')?);
    let mut reader = Reader { rest: arguments };
    let arguments = reader.value(0).filter(|_| reader.rest.trim().is_empty())?;
    Some(vec![named(name, &arguments, tools)?])
}

/// Whether the text of a call so far ends inside a string.
pub(super) fn ends_in_string(body: &str) -> bool {
    let mut reader = Reader { rest: body };
    while let Some(quote) = reader.rest.find('"') {
        let is_marker =
            reader.rest[..quote].ends_with("<|") && reader.rest[quote..].starts_with("\"|>");
        reader.rest = &reader.rest[if is_marker { quote - "<|".len() } else { quote }..];
        if reader.string().is_none() {
            return true;
        }
    }
    false
}

/// An object's members, without its braces.
pub(super) fn write_members(object: &Json) -> String {
    let member = |(key, value)| format!("{key}:{}", write(&value));
    entries(object).map(member).collect::<Vec<_>>().join(",")
}

fn write(value: &Json) -> String {
    match value.kind() {
        ValueKind::String => format!("{QUOTE}{value}{QUOTE}"),
        ValueKind::Map => format!("{{{}}}", write_members(value)),
        ValueKind::Seq => {
            let items = value.try_iter().into_iter().flatten().map(|item| write(&item));
            format!("[{}]", items.collect::<Vec<_>>().join(","))
        }
        _ => json_text(value),
    }
}

struct Reader<'a> {
    rest: &'a str,
}

impl Reader<'_> {
    /// Takes `text` if that comes next.
    fn take(&mut self, text: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn is_at_string(&mut self) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.starts_with(QUOTE) || self.rest.starts_with('"')
    }

    /// In either kind of quotes. A grammar that holds a string to a pattern asks for JSON's.
    fn string(&mut self) -> Option<Json> {
        if self.take(QUOTE) {
            let text;
            (text, self.rest) = self.rest.split_once(QUOTE)?;
            return Some(text.into());
        }
        let text;
        (text, self.rest) = leading(self.rest)?;
        Some(text)
    }

    /// The text up to the first of `ends`.
    fn word(&mut self, ends: &[char]) -> Option<&str> {
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find(ends)?);
        Some(word.trim())
    }

    fn value(&mut self, depth: usize) -> Option<Json> {
        if depth == MAX_DEPTH {
            None
        } else if self.is_at_string() {
            self.string()
        } else if self.take("[") {
            self.list("]", |reader| reader.value(depth + 1)).map(Json::from)
        } else if self.take("{") {
            self.list("}", |reader| Some((reader.key()?, reader.value(depth + 1)?)))
                .map(Json::from_pairs)
        } else {
            match self.word(&[',', ']', '}'])? {
                // How the template shows `null` in past calls.
                "None" => Some(().into()),
                word => serde_json::from_str(word).ok(),
            }
        }
    }

    /// With its colon.
    fn key(&mut self) -> Option<Json> {
        let key = match self.is_at_string() {
            true => self.string()?,
            false => self.word(&[':', ',', '{', '}'])?.into(),
        };
        self.take(":").then_some(key)
    }

    /// Items between commas, up to and including `close`.
    fn list<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.take(close) {
            (items.is_empty() || self.take(",")).then_some(())?;
            items.push(item(self)?);
        }
        Some(items)
    }
}
