//! The `tojson` filter of chat templates: Python's `json.dumps`, which escapes no HTML.

use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Error, ErrorKind, State};

use crate::python::float_text;
use crate::template_limits::{Allowance, GROWTH, charge};

const MAX_DEPTH: usize = 64;
const MAX_INDENT: usize = 64;
/// `\u0000`
const MAX_ESCAPE_BYTES: usize = 6;

struct Style {
    indent: Option<usize>,
    between_items: String,
    after_key: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

/// The text is never given back to the `allowance`, since a macro or a `set` may keep it.
pub(crate) fn tojson(
    state: &State,
    value: &Value,
    options: Kwargs,
    allowance: &Allowance,
) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Value> = options.get("separators")?;
    let separators = separators
        .and_then(|pair| Some([pair.get_item_by_index(0).ok()?, pair.get_item_by_index(1).ok()?]));
    let (between_items, after_key) =
        match separators.as_ref().map(|pair| pair.each_ref().map(Value::as_str)) {
            Some([Some(items), Some(key)]) => (items, key),
            _ if indent.is_some() => (",", ": "),
            _ => (", ", ": "),
        };
    let style = Style {
        indent: indent.map(|width| width.min(MAX_INDENT)),
        between_items: between_items.into(),
        after_key: after_key.into(),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    let mut writer = Writer {
        style: &style,
        charge: &|bytes| allowance.take(GROWTH * bytes).and_then(|()| charge(state, bytes)),
        text: String::new(),
    };
    writer.dump(value, 0)?;
    Ok(writer.text)
}

/// Charges fuel for the text as it grows: a list that holds another many times over is small, but
/// its JSON is not.
struct Writer<'a> {
    style: &'a Style,
    charge: &'a dyn Fn(usize) -> Result<(), Error>,
    text: String,
}

impl Writer<'_> {
    fn dump(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.push("null"),
            ValueKind::Bool => self.push(&value.is_true().to_string()),
            ValueKind::Number => self.push(&float_text(value).unwrap_or_else(|| value.to_string())),
            ValueKind::String => self.quote(value),
            ValueKind::Seq | ValueKind::Iterable if depth < MAX_DEPTH => {
                self.list(["[", "]"], value.try_iter()?, depth, |to, item| to.dump(item, depth + 1))
            }
            ValueKind::Map if depth < MAX_DEPTH => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.style.sort_keys {
                    keys.sort();
                }
                let after_key = &self.style.after_key;
                self.list(["{", "}"], keys.into_iter(), depth, |to, key| {
                    to.quote(key)?;
                    to.push(after_key)?;
                    to.dump(&value.get_item(key)?, depth + 1)
                })
            }
            kind => {
                Err(Error::new(ErrorKind::InvalidOperation, format!("no JSON for this {kind}")))
            }
        }
    }

    fn list(
        &mut self,
        [open, close]: [&str; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, &Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let style = self.style;
        let mut is_empty = true;
        self.push(open)?;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.push(&style.between_items)?;
            }
            self.start_line(depth + 1)?;
            write(self, &item)?;
        }
        if !is_empty {
            self.start_line(depth)?;
        }
        self.push(close)
    }

    fn start_line(&mut self, depth: usize) -> Result<(), Error> {
        match self.style.indent {
            Some(width) => self.push(&format!("\n{}", " ".repeat(width * depth))),
            None => Ok(()),
        }
    }

    fn quote(&mut self, text: &Value) -> Result<(), Error> {
        if text.as_object().is_some() {
            return Err(Error::new(ErrorKind::InvalidOperation, "no JSON for such a key"));
        }
        let text = text.to_string();
        // The length of `\u0000` for a control character, and for each UTF-16 unit if need be.
        let escaped = |character: char| match character {
            '"' | '\\' | '\n' | '\r' | '\t' => 2,
            ..' ' => MAX_ESCAPE_BYTES,
            '\x7f'.. if self.style.ensure_ascii => MAX_ESCAPE_BYTES * character.len_utf16(),
            _ => character.len_utf8(),
        };
        (self.charge)(2 + text.chars().map(escaped).sum::<usize>())?;
        let quoted = serde_json::Value::from(text).to_string();
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        match self.style.ensure_ascii {
            true => self.text.extend(quoted.encode_utf16().map(escape)),
            false => self.text += &quoted,
        }
        Ok(())
    }

    fn push(&mut self, text: &str) -> Result<(), Error> {
        (self.charge)(text.len())?;
        self.text += text;
        Ok(())
    }
}
