//! A JSON object whose long lists and texts are made while it is written. As a tree of values, a
//! report would take some tens of times its own size.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use serde::Serialize;
use serde::ser::Serializer as _;
use serde_json::{Serializer, Value};

use crate::Error;

type WriteValue<'a> = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + 'a>;

/// Its fields are written in the order of their names.
#[derive(Default)]
pub(super) struct JsonObject<'a>(BTreeMap<String, WriteValue<'a>>);

impl<'a> JsonObject<'a> {
    /// Adds the fields of `object`.
    pub fn extend(&mut self, object: Value) {
        if let Value::Object(fields) = object {
            fields.into_iter().for_each(|(name, value)| self.set(&name, value));
        }
    }

    pub fn set(&mut self, name: &str, value: impl Serialize + 'a) {
        self.add(name, move |out| Ok(serde_json::to_writer(out, &value)?));
    }

    pub fn set_list(&mut self, name: &str, items: impl Iterator<Item: Serialize> + 'a) {
        self.add(name, |out| Ok(Serializer::new(out).collect_seq(items)?));
    }

    pub fn set_text(&mut self, name: &str, text: impl Display + 'a) {
        self.add(name, move |out| Ok(Serializer::new(out).collect_str(&text)?));
    }

    pub fn set_object(&mut self, name: &str, object: Self) {
        self.add(name, |out| object.write(out));
    }

    /// Writes it to stdout, as one line.
    pub fn print(self) -> Result<(), Error> {
        let mut out = BufWriter::new(io::stdout().lock());
        let written = self.write(&mut out).and_then(|()| writeln!(out)).and_then(|()| out.flush());
        written.map_err(Error::file("write to", "stdout"))
    }

    fn add(&mut self, name: &str, write: impl FnOnce(&mut dyn Write) -> io::Result<()> + 'a) {
        self.0.insert(name.to_owned(), Box::new(write));
    }

    fn write(self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(b"{")?;
        for (index, (name, write_value)) in self.0.into_iter().enumerate() {
            write!(out, "{}{}:", if index == 0 { "" } else { "," }, Value::from(name))?;
            write_value(out)?;
        }
        out.write_all(b"}")
    }
}

impl From<Value> for JsonObject<'_> {
    fn from(object: Value) -> Self {
        let mut whole = Self::default();
        whole.extend(object);
        whole
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_is_written_as_the_same_tree_of_values_is() {
        let mut object = JsonObject::from(json!({"z": 1, "a\"": null, "list": 0}));
        object.set_list("list", 1..4);
        object.set_text("text", std::fmt::from_fn(|f| (0..2).try_for_each(|_| f.write_str("é\n"))));
        object.set_object("empty", JsonObject::default());
        let mut written = Vec::new();
        object.write(&mut written).unwrap();
        let tree = json!({"a\"": null, "empty": {}, "list": [1, 2, 3], "text": "é\né\n", "z": 1});
        assert_eq!(String::from_utf8(written).unwrap(), tree.to_string());
    }
}
