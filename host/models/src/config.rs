//! A model's settings, read the same way from `config.json` and from GGUF metadata.
//!
//! A setting that is absent or null reads as `None`. One of the wrong type or range is an error
//! that names the file and the key as the file spells it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use forebay_checkpoint::{GgufMetadata, read_json};
use serde_json::{Map, Value};

use crate::error::ModelError;

/// The most layers, and so the longest array that can be a setting.
pub(crate) const MAX_LAYERS: u32 = 4096;
/// For a hidden, intermediate or vocabulary size. Small multiples of it still fit in 32 bits.
pub(crate) const MAX_SIZE: u32 = 1 << 24;
/// For the count of heads and for their size, so that the two multiplied are within [`MAX_SIZE`].
pub(crate) const MAX_HEADS: u32 = 1 << 12;
/// For a short convolution.
pub(crate) const MAX_KERNEL_SIZE: u32 = 16;

/// A setting's name in `config.json`, and its name in GGUF after the architecture. A format that
/// lacks the setting has an empty name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Key(pub &'static str, pub &'static str);

impl Key {
    pub const fn json(name: &'static str) -> Self {
        Self(name, "")
    }

    pub const fn gguf(name: &'static str) -> Self {
        Self("", name)
    }
}

/// One object of settings.
#[derive(Clone)]
pub(crate) struct Config {
    path: PathBuf,
    is_gguf: bool,
    /// What precedes these keys in the file, such as `llama.` or `rope_scaling.`.
    prefix: String,
    values: Map<String, Value>,
    aliases: &'static [(&'static str, &'static str)],
    /// The names that have been asked for, of this object or of a clone.
    asked: Rc<RefCell<BTreeSet<&'static str>>>,
}

impl Config {
    /// The settings in a JSON file, if there is one.
    pub fn from_json(path: PathBuf) -> Result<Option<Self>, ModelError> {
        match read_json(&path)? {
            None => Ok(None),
            Some(Value::Object(values)) => Ok(Some(Self::new(path, false, String::new(), values))),
            Some(_) => Err(ModelError::NotAnObject { path }),
        }
    }

    /// The settings whose keys start with `section` and a dot.
    pub fn from_gguf(metadata: &GgufMetadata, section: &str) -> Self {
        let prefix = format!("{section}.");
        let mut values = Map::new();
        for key in metadata.keys() {
            if let Some(name) = key.strip_prefix(&prefix) {
                values.insert(name.to_owned(), gguf_value(metadata, key));
            }
        }
        Self::new(metadata.file().path.clone(), true, prefix, values)
    }

    fn new(path: PathBuf, is_gguf: bool, prefix: String, values: Map<String, Value>) -> Self {
        Self { path, is_gguf, prefix, values, aliases: &[], asked: Rc::default() }
    }

    /// Takes a setting out, by its name in the file.
    pub fn remove(&mut self, name: &str) -> Option<Value> {
        self.values.remove(name)
    }

    /// Applies a family's own names for common keys, and its values for keys that are absent.
    pub fn with_family_keys(mut self, aliases: &'static [(&str, &str)], defaults: Value) -> Self {
        self.aliases = aliases;
        if let Value::Object(defaults) = defaults {
            for (key, value) in defaults {
                self.values.entry(key).or_insert(value);
            }
        }
        self
    }

    /// A copy in which `key` has `value`, whatever the file says. Null takes the setting away.
    pub fn with(&self, key: Key, value: impl Into<Value>) -> Self {
        let mut changed = self.clone();
        changed.values.insert(self.name(key).to_owned(), value.into());
        changed
    }

    /// A copy without `key` in the nested object `section`.
    pub fn without_nested(&self, section: Key, key: Key) -> Self {
        let mut changed = self.clone();
        if let Some(Value::Object(values)) = changed.values.get_mut(self.name(section)) {
            values.remove(self.name(key));
        }
        changed
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_gguf(&self) -> bool {
        self.is_gguf
    }

    pub fn get(&self, key: Key) -> Option<&Value> {
        let name = Some(self.name(key)).filter(|name| !name.is_empty())?;
        self.asked.borrow_mut().insert(name);
        self.values.get(name).filter(|value| !value.is_null())
    }

    /// Whether anything has asked for this setting.
    pub fn was_read(&self, key: Key) -> bool {
        self.asked.borrow().contains(self.name(key))
    }

    /// The setting as `convert` reads it. `expected` says what `convert` accepts.
    pub fn read<'a, T>(
        &'a self,
        key: Key,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, ModelError> {
        self.get(key).map(|value| convert(value).ok_or_else(|| self.bad(key, expected))).transpose()
    }

    /// A whole number from 1 to `max`.
    pub fn count(&self, key: Key, max: u32) -> Result<Option<u32>, ModelError> {
        self.read(key, &count_range(max), |value| {
            whole(value).filter(|count| (1..=max).contains(count))
        })
    }

    /// A whole number, which may be 0.
    pub fn whole(&self, key: Key) -> Result<Option<u32>, ModelError> {
        self.read(key, "a whole number", whole)
    }

    /// A list of layer indices.
    pub fn layer_indices(&self, key: Key) -> Result<Option<Vec<u32>>, ModelError> {
        self.read(key, "a list of layers", |list| list.as_array()?.iter().map(whole).collect())
    }

    pub fn required_count(&self, key: Key, max: u32) -> Result<u32, ModelError> {
        self.count(key, max)?.ok_or_else(|| self.bad(key, &count_range(max)))
    }

    pub fn positive(&self, key: Key) -> Result<Option<f64>, ModelError> {
        self.read(key, POSITIVE, positive)
    }

    /// A positive number, or `None` for 0.
    pub fn positive_or_off(&self, key: Key) -> Result<Option<f64>, ModelError> {
        if self.get(key).is_some_and(|value| value == 0.0) { Ok(None) } else { self.positive(key) }
    }

    pub fn required_positive(&self, key: Key) -> Result<f64, ModelError> {
        self.positive(key)?.ok_or_else(|| self.bad(key, POSITIVE))
    }

    pub fn flag(&self, key: Key) -> Result<Option<bool>, ModelError> {
        self.read(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: Key) -> Result<Option<&str>, ModelError> {
        self.read(key, "a string", Value::as_str)
    }

    /// A list of exactly `length` `items`, each as `convert` reads it.
    pub fn list<T>(
        &self,
        key: Key,
        length: usize,
        items: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, ModelError> {
        self.read(key, &format!("a list of {length} {items}"), |value| {
            value.as_array().filter(|list| list.len() == length)?.iter().map(convert).collect()
        })
    }

    /// A nested object, unless it is empty.
    pub fn section(&self, key: Key) -> Result<Option<Self>, ModelError> {
        let values = self.read(key, "an object", Value::as_object)?;
        Ok(values.filter(|values| !values.is_empty()).map(|values| Self {
            path: self.path.clone(),
            is_gguf: self.is_gguf,
            prefix: format!("{}{}.", self.prefix, self.name(key)),
            values: values.clone(),
            aliases: &[],
            asked: Rc::default(),
        }))
    }

    /// The objects in a nested object, whatever their names.
    pub fn sections(&self, key: Key) -> Result<Vec<Self>, ModelError> {
        let bad = || self.bad(key, "an object of objects");
        let outer = self.section(key)?.ok_or_else(bad)?;
        let inner = |(name, value): (&String, &Value)| {
            let values = value.as_object().ok_or_else(bad)?.clone();
            let prefix = format!("{}{name}.", outer.prefix);
            Ok(Self { prefix, values, ..outer.clone() })
        };
        outer.values.iter().map(inner).collect()
    }

    /// Refuses a feature that is switched on: present, and neither false nor 0.
    pub fn refuse_if_on(&self, key: Key, advice: &'static str) -> Result<(), ModelError> {
        match self.get(key) {
            Some(value) if value != false && value != 0.0 => Err(self.unsupported(key, advice)),
            _ => Ok(()),
        }
    }

    /// Refuses a feature that is switched off.
    pub fn refuse_if_off(&self, key: Key, advice: &'static str) -> Result<(), ModelError> {
        if self.flag(key)? == Some(false) { Err(self.unsupported(key, advice)) } else { Ok(()) }
    }

    /// Refuses a setting that is stated, and is not `usual`.
    pub fn refuse_unless(&self, key: Key, usual: impl Into<Value>) -> Result<(), ModelError> {
        match self.get(key) {
            Some(stated) if *stated != usual.into() => Err(self.unsupported(key, CHANGES_RESULT)),
            _ => Ok(()),
        }
    }

    /// Refuses any key that starts with `start` and is not one of `known`.
    pub fn refuse_unknown(&self, start: &str, known: &[Key]) -> Result<(), ModelError> {
        let is_known = |name: &str| known.iter().any(|&key| self.name(key) == name);
        let mut stated = self.values.iter().filter(|(_, value)| !value.is_null());
        match stated.find(|(name, _)| name.starts_with(start) && !is_known(name)) {
            Some((name, _)) => Err(self.unsupported_name(name, CHANGES_RESULT)),
            None => Ok(()),
        }
    }

    pub fn bad(&self, key: Key, expected: &str) -> ModelError {
        let (key, found) = self.quote(self.name(key));
        ModelError::BadSetting { path: self.path.clone(), key, found, expected: expected.into() }
    }

    pub fn unsupported(&self, key: Key, advice: &'static str) -> ModelError {
        self.unsupported_name(self.name(key), advice)
    }

    fn unsupported_name(&self, name: &str, advice: &'static str) -> ModelError {
        let (key, found) = self.quote(name);
        ModelError::UnsupportedSetting { path: self.path.clone(), key, found, advice }
    }

    /// A key in full, and the start of its value.
    fn quote(&self, name: &str) -> (String, String) {
        const MAX_CHARACTERS: usize = 120;
        let mut found = self.values.get(name).map_or("missing".to_owned(), Value::to_string);
        if let Some((cut, _)) = found.char_indices().nth(MAX_CHARACTERS) {
            found.replace_range(cut.., "...");
        }
        (format!("{}{name}", self.prefix), found)
    }

    fn name(&self, Key(json, gguf): Key) -> &'static str {
        let common = if self.is_gguf { gguf } else { json };
        let mut aliases = self.aliases.iter();
        let own = aliases.find(|(of, own)| *of == common && self.values.contains_key(*own));
        own.map_or(common, |&(_, own)| own)
    }
}

/// The advice for a setting that has no better one.
pub(crate) const CHANGES_RESULT: &str =
    "ignoring it would change the model's answers, so use a model without it";

const POSITIVE: &str = "a positive number";

fn count_range(max: u32) -> String {
    format!("a whole number from 1 to {max}")
}

/// Accepts `4096.0` too, which some exporters write.
pub(crate) fn whole(value: &Value) -> Option<u32> {
    value.as_f64().filter(|&number| f64::from(number as u32) == number).map(|number| number as u32)
}

/// A number above 0 that stays one as an `f32`.
pub(crate) fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
}

/// A value that no setting can have becomes a string, which any reader of a number refuses.
fn gguf_value(metadata: &GgufMetadata, key: &str) -> Value {
    let float = |x: f64| if x.is_finite() { x.into() } else { x.to_string().into() };
    let is_short_list = metadata.array_len(key).is_some_and(|items| items <= MAX_LAYERS as usize);
    let list = || is_short_list.then(|| metadata.integers(key).ok()?).flatten();
    let floats = || is_short_list.then(|| metadata.floats(key).ok()?).flatten();
    (metadata.integer(key).map(Value::from))
        .or_else(|| metadata.float(key).map(float))
        .or_else(|| metadata.boolean(key).map(Value::from))
        .or_else(|| metadata.string(key).map(Value::from))
        .or_else(|| list().map(Value::from))
        .or_else(|| floats().map(|list| list.into_iter().map(float).collect()))
        .unwrap_or_else(|| "a value of an unexpected type".into())
}
