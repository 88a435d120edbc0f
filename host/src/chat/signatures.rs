//! The little that the parser keeps of a request's tools: their names, and which parameters take a
//! string. Tags do not quote strings, so only the schema tells `"3.10"` from `3.1`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use minijinja::tests::is_sameas;
use minijinja::value::ValueKind;

use super::json::{Json, entries, field, json_text};
use super::tool::Tool;

/// Sets of JSON's types.
const NULL: u8 = 1;
const BOOLEAN: u8 = 1 << 1;
const INTEGER: u8 = 1 << 2;
const FRACTION: u8 = 1 << 3;
const ARRAY: u8 = 1 << 4;
const OBJECT: u8 = 1 << 5;
const STRING: u8 = 1 << 6;
const ANY: u8 = (1 << 7) - 1;
/// Beside those: a grammar makes the model write the value as JSON, with a string in quotes.
const QUOTED: u8 = 1 << 7;

/// How much is read for one parameter. References may form a cycle, and many parameters may refer
/// to one long list.
const MAX_SUBSCHEMAS: u32 = 32;
pub(super) const MAX_ITEMS: usize = 256;

/// Eight bytes for each tool and each parameter that takes a string: a hash of the names, whose low
/// byte is replaced by the types. They are sorted.
#[derive(Clone, Debug, Default)]
pub(super) struct Signatures(Arc<[u64]>);

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[derive(Hash)]
enum Key<'a> {
    Tool(&'a str),
    Parameter(&'a str, &'a str),
    /// `additionalProperties`.
    OtherParameters(&'a str),
}

impl Signatures {
    /// `is_quoted` gets a tool's schema, and a parameter's.
    pub fn new(tools: &[Tool], is_quoted: impl Fn(&Json, &Json) -> bool) -> Self {
        let mut table = Vec::new();
        let mut add = |key: Key, types: u8| table.push(hash(key) << 8 | u64::from(types));
        for tool in tools {
            add(Key::Tool(tool.name()), 0);
            let Some(root) = tool.parameters() else { continue };
            let types = |schema: &Json| {
                let types = types_of(&root, schema, &mut { MAX_SUBSCHEMAS });
                let quoted = if is_quoted(&root, schema) { QUOTED } else { 0 };
                (types & STRING != 0 && types != ANY).then_some(types | quoted)
            };
            for object in objects_of(&root) {
                let others = field(&object, "additionalProperties").and_then(|it| types(&it));
                others.into_iter().for_each(|it| add(Key::OtherParameters(tool.name()), it));
                for (name, schema) in entries(&field(&object, "properties").unwrap_or_default()) {
                    if let Some(types) = types(&schema).or(others.map(|_| 0)) {
                        add(Key::Parameter(tool.name(), name.as_str().unwrap_or_default()), types);
                    }
                }
            }
        }
        table.sort_unstable();
        Self(table.into())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, tool: &str) -> bool {
        self.get(Key::Tool(tool)).is_some()
    }

    fn get(&self, key: Key) -> Option<u8> {
        let wanted = hash(key) << 8;
        let found = *self.0.get(self.0.partition_point(|&entry| entry < wanted))?;
        (found >> 8 == wanted >> 8).then_some(found as u8)
    }

    /// The value of a parameter whose text is `text`, and reads as `literal`.
    pub fn typed(&self, tool: &str, parameter: &str, text: &str, literal: Option<Json>) -> Json {
        let types = self.get(Key::Parameter(tool, parameter));
        let types = types.or_else(|| self.get(Key::OtherParameters(tool))).unwrap_or(0);
        let is_meant = |literal: &Json| match type_of(literal) {
            _ if types & STRING == 0 => true,
            found if types & QUOTED != 0 => types & found != 0,
            STRING => false,
            // `3.10` may be a version.
            FRACTION if json_text(literal) != text.trim() => false,
            found => types & found != 0,
        };
        literal.filter(is_meant).unwrap_or_else(|| text.into())
    }
}

/// The target of a schema's `$ref`, which is a JSON pointer into `root`.
pub(super) fn referent(root: &Json, schema: &Json) -> Option<Json> {
    let pointer = field(schema, "$ref")?;
    let mut steps = pointer.as_str()?.strip_prefix('#')?.split('/').skip(1);
    steps.try_fold(root.clone(), |at, step| field(&at, &step.replace("~1", "/").replace("~0", "~")))
}

/// The first items of a keyword's list, or its one value.
pub(super) fn items(schema: &Json, keyword: &str) -> Option<Vec<Json>> {
    let value = field(schema, keyword)?;
    let list = value.downcast_object_ref::<Vec<Json>>();
    let list = list.map(|list| list.iter().take(MAX_ITEMS).cloned().collect());
    Some(list.unwrap_or_else(|| vec![value]))
}

/// The schemas that may list a tool's parameters, each once.
fn objects_of(root: &Json) -> Vec<Json> {
    let branches =
        ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|it| items(root, it)).flatten();
    let mut objects = Vec::new();
    for schema in [root.clone()].into_iter().chain(branches) {
        let object = referent(root, &schema).unwrap_or(schema);
        if !objects.iter().any(|other| is_sameas(other, &object)) {
            objects.push(object);
        }
    }
    objects
}

fn type_of(value: &Json) -> u8 {
    match value.kind() {
        ValueKind::None => NULL,
        ValueKind::Bool => BOOLEAN,
        ValueKind::Number if value.is_integer() => INTEGER,
        ValueKind::Number => FRACTION,
        ValueKind::String => STRING,
        ValueKind::Map => OBJECT,
        _ => ARRAY,
    }
}

fn types_of(root: &Json, schema: &Json, left: &mut u32) -> u8 {
    let Some(fewer) = left.checked_sub(1) else { return ANY };
    *left = fewer;
    let named = |name: &Json| match name.as_str().unwrap_or_default().to_lowercase().as_str() {
        "null" => NULL,
        "boolean" => BOOLEAN,
        "integer" => INTEGER,
        "number" => INTEGER | FRACTION,
        "array" => ARRAY,
        "object" => OBJECT,
        "string" | "str" => STRING,
        _ => ANY,
    };
    let union = |keyword, each: &mut dyn FnMut(&Json) -> u8| {
        items(schema, keyword).map_or(ANY, |items| items.iter().fold(0, |all, it| all | each(it)))
    };
    let mut types = union("type", &mut { named }) & union("enum", &mut type_of);
    types &= field(schema, "const").map_or(ANY, |value| type_of(&value));
    for keyword in ["anyOf", "oneOf"] {
        types &= union(keyword, &mut |branch| types_of(root, branch, left));
    }
    for part in items(schema, "allOf").into_iter().flatten().chain(referent(root, schema)) {
        types &= types_of(root, &part, left);
    }
    types | if field(schema, "nullable").is_some_and(|it| it.is_true()) { NULL } else { 0 }
}
