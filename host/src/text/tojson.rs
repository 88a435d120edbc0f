//! The `tojson` filter of chat templates: Python's `json.dumps`, which escapes no HTML.

use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Error, ErrorKind};

const DEEPEST: usize = 64;
const WIDEST_INDENT: usize = 64;

struct Style {
    indent: Option<usize>,
    between_items: String,
    after_key: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (between_items, after_key) = match separators.as_deref() {
        Some([items, key]) => (items.as_str(), key.as_str()),
        _ if indent.is_some() => (",", ": "),
        _ => (", ", ": "),
    };
    let style = Style {
        indent: indent.map(|width| width.min(WIDEST_INDENT)),
        between_items: between_items.into(),
        after_key: after_key.into(),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    style.dump(value, 0)
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            ValueKind::None => Ok("null".into()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number => Ok(value.to_string()),
            ValueKind::String => Ok(self.quote(value)),
            ValueKind::Seq | ValueKind::Iterable if depth < DEEPEST => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                Ok(format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth)))
            }
            ValueKind::Map if depth < DEEPEST => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| {
                    let item = self.dump(&value.get_item(key)?, depth + 1)?;
                    Ok(format!("{}{}{item}", self.quote(key), self.after_key))
                });
                Ok(format!("{{{}}}", self.join(entries.collect::<Result<_, Error>>()?, depth)))
            }
            kind => {
                Err(Error::new(ErrorKind::InvalidOperation, format!("no JSON for this {kind}")))
            }
        }
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let line = |depth: usize| match self.indent {
            Some(width) if !items.is_empty() => format!("\n{}", " ".repeat(width * depth)),
            _ => String::new(),
        };
        let inner = line(depth + 1);
        format!("{inner}{}{}", items.join(&format!("{}{inner}", self.between_items)), line(depth))
    }

    fn quote(&self, text: &Value) -> String {
        let quoted = serde_json::Value::from(text.to_string()).to_string();
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        if self.ensure_ascii { quoted.encode_utf16().map(escape).collect() } else { quoted }
    }
}
