//! Rewrites a JSON schema with only the keywords that llguidance enforces.
//!
//! Every value that the result allows is valid under the original. It may allow fewer: an object
//! that lists its `properties` gets no others, or a small model would add them without end.

mod keywords;
mod one_of;
mod size;
mod structure;

use std::collections::HashMap;
use std::fmt::Display;

use forebay_checkpoint::StringTracker;
use serde_json::{Map, Value, json};

use self::size::Size;
use super::GrammarError;
use super::lower::Budget;

/// Between two JSON tokens there is nothing, a space, or a new line with its indent.
const WHITE_SPACE: &str = r" |\n[ \t]{0,20}";
/// Schemas within schemas, also through `$ref`.
const MAX_DEPTH: usize = 64;
/// A value's slot in its parent, which doubles as it grows, and its own block.
const VALUE_BYTES: usize = 160;

type Object = Map<String, Value>;

pub(super) fn lower(
    text: &str,
    is_lenient: bool,
    budget: &mut Budget,
) -> Result<Value, GrammarError> {
    budget.charge(value_count(text), VALUE_BYTES)?;
    let root: Value = serde_json::from_str(text)
        .map_err(|error| GrammarError::schema(format_args!("it is not JSON: {error}")))?;
    let mut rewriter = Rewriter {
        root: &root,
        is_lenient,
        budget,
        definitions: Object::new(),
        known: HashMap::new(),
        place: "#".into(),
        depth: 0,
        comparisons: 0,
    };
    let mut schema = match rewriter.rewrite(&root, Mode::default())?.0 {
        Value::Object(schema) => schema,
        Value::Bool(true) => Object::new(),
        _ => return Err(GrammarError::schema("it allows no value")),
    };
    schema.insert("$defs".into(), rewriter.definitions.into());
    schema.insert("x-guidance".into(), json!({"whitespace_pattern": WHITE_SPACE}));
    Ok(schema.into())
}

/// No fewer than the values and keys in `text`. A container counts as several, for its first block.
fn value_count(text: &str) -> usize {
    let mut strings = StringTracker::default();
    let signs = text.bytes().filter(|&byte| !strings.push(byte));
    let values_of = |sign| match sign {
        b'{' | b'[' => 3,
        b',' | b':' => 1,
        _ => 0,
    };
    1 + signs.map(values_of).sum::<usize>()
}

/// What a schema's surroundings ask of it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Mode<'a> {
    /// Another schema constrains the same value, and may add properties to it.
    is_intersected: bool,
    /// The property that tells the options of a `oneOf` apart, and so must be written.
    tag: Option<&'a str>,
}

struct Definition {
    index: usize,
    /// `None` while it is being rewritten.
    size: Option<Size>,
}

struct Rewriter<'a> {
    root: &'a Value,
    is_lenient: bool,
    budget: &'a mut Budget,
    definitions: Object,
    known: HashMap<(&'a str, Mode<'a>), Definition>,
    /// The JSON pointer of the schema at hand.
    place: String,
    depth: usize,
    /// Those made so far to tell the options of a `oneOf` apart.
    comparisons: usize,
}

impl<'a> Rewriter<'a> {
    fn rewrite(
        &mut self,
        schema: &'a Value,
        mode: Mode<'a>,
    ) -> Result<(Value, Size), GrammarError> {
        self.budget.charge(1, Budget::NODE)?;
        let schema = match schema {
            Value::Object(schema) => schema,
            Value::Bool(_) => return Ok((schema.clone(), Size::LEAF)),
            _ => return Err(self.error("a schema must be an object, true or false")),
        };
        if schema.get("not").is_some_and(|it| *it == json!({}) || *it == true) {
            return Ok((false.into(), Size::LEAF));
        }
        let mut own = Object::new();
        self.copy_scalar_keywords(schema, &mut own)?;

        let all_of = schema.get("allOf").and_then(Value::as_array).map_or(0, Vec::len);
        let others = ["$ref", "anyOf", "oneOf", "enum", "const"].map(|it| schema.contains_key(it));
        let applicators = all_of + others.into_iter().filter(|&has| has).count();
        let has_structure = structure::KEYWORDS.iter().any(|&it| schema.contains_key(it));
        let constrains = has_structure || own.keys().any(|keyword| keyword != "type");
        let combines = applicators + usize::from(constrains) > 1;
        let is_intersected = mode.is_intersected || combines;

        let tag = mode.tag.filter(|_| schema.contains_key("properties"));
        let own_size = self.copy_structure(schema, Mode { is_intersected, tag }, &mut own)?;
        let mut size = (!own.is_empty()).then_some(own_size);
        let mode = Mode { is_intersected, tag: mode.tag.filter(|_| tag.is_none()) };
        let mut parts = Vec::new();
        for (part, part_size) in self.applicators(schema, mode)? {
            size = Some(match size {
                Some(size) => self.intersection(size, part_size)?,
                None => part_size,
            });
            parts.push(part);
        }
        let size = size.unwrap_or(Size::LEAF);
        if combines && size.is_recursive {
            return Err(self.error("a recursive `$ref` cannot be combined with other keywords"));
        }
        if own.is_empty() && parts.len() == 1 {
            return Ok((parts.remove(0), size));
        } else if !parts.is_empty() {
            own.insert("allOf".into(), parts.into());
        }
        Ok((own.into(), size))
    }

    /// Counts the copies that llguidance makes to intersect two schemas.
    fn intersection(&mut self, a: Size, b: Size) -> Result<Size, GrammarError> {
        if a.has_divisor && b.has_divisor {
            return Err(self.error("two schemas with `multipleOf` cannot be combined"));
        }
        let both = a.intersected(b);
        self.budget.charge(both.nodes, Budget::NODE / 4).map(|()| both)
    }

    /// The schemas that hold for the same value as `schema` does.
    fn applicators(
        &mut self,
        schema: &'a Object,
        mode: Mode<'a>,
    ) -> Result<Vec<(Value, Size)>, GrammarError> {
        let untagged = Mode { tag: None, ..mode };
        let mut parts = Vec::new();
        for (keyword, value) in schema {
            match keyword.as_str() {
                "$ref" => parts.push(self.reference(value, mode)?),
                "const" => parts.push(self.constants(keyword, std::slice::from_ref(value))?),
                "enum" => parts.push(self.constants(keyword, self.list(keyword, value)?)?),
                "allOf" => parts.extend(self.children(keyword, value, untagged)?),
                "anyOf" => parts.push(any_of(self.children(keyword, value, untagged)?)),
                "oneOf" => {
                    let tag = self.tell_apart(schema, self.list(keyword, value)?)?;
                    parts.push(any_of(self.children(keyword, value, Mode { tag, ..mode })?));
                }
                _ => {}
            }
        }
        Ok(parts)
    }

    fn reference(
        &mut self,
        value: &'a Value,
        mode: Mode<'a>,
    ) -> Result<(Value, Size), GrammarError> {
        let pointer = value.as_str().unwrap_or_default();
        let link = |index| json!({"$ref": format!("#/$defs/{index}")});
        if let Some(&Definition { index, size }) = self.known.get(&(pointer, mode)) {
            return Ok((link(index), size.unwrap_or(Size::RECURSIVE)));
        }
        let Some(target) = self.resolve(pointer) else {
            self.refuse("$ref", format_args!("{value} does not point into this schema"))?;
            return Ok((true.into(), Size::LEAF));
        };
        let index = self.known.len();
        self.known.insert((pointer, mode), Definition { index, size: None });
        let place = std::mem::replace(&mut self.place, pointer.into());
        let (schema, size) = self.child("", target, mode)?;
        self.place = place;
        self.known.insert((pointer, mode), Definition { index, size: Some(size) });
        self.definitions.insert(index.to_string(), schema);
        Ok((link(index), size))
    }

    /// What a fragment such as `#/$defs/a%20b` points to.
    fn resolve(&self, reference: &str) -> Option<&'a Value> {
        let pointer = reference.strip_prefix('#')?;
        self.root.pointer(if pointer == "/" { "" } else { pointer }).or_else(|| {
            let mut pieces = pointer.split('%');
            let mut decoded = Vec::from(pieces.next()?);
            for piece in pieces {
                let (hex, rest) = piece.split_at_checked(2)?;
                decoded.push(u8::from_str_radix(hex, 16).ok()?);
                decoded.extend(rest.bytes());
            }
            self.root.pointer(str::from_utf8(&decoded).ok()?)
        })
    }

    /// Rewrites the schema that lies at `path` below the one at hand.
    fn child(
        &mut self,
        path: impl Display,
        schema: &'a Value,
        mode: Mode<'a>,
    ) -> Result<(Value, Size), GrammarError> {
        if self.depth == MAX_DEPTH {
            return Err(self.error(format_args!("schemas nest over {MAX_DEPTH} deep")));
        }
        let length = self.place.len();
        self.place += &path.to_string();
        self.depth += 1;
        let rewritten = self.rewrite(schema, mode)?;
        self.depth -= 1;
        self.place.truncate(length);
        Ok(rewritten)
    }

    fn children(
        &mut self,
        keyword: &str,
        list: &'a Value,
        mode: Mode<'a>,
    ) -> Result<Vec<(Value, Size)>, GrammarError> {
        let schemas = self.list(keyword, list)?.iter().enumerate();
        schemas.map(|(at, it)| self.child(format_args!("/{keyword}/{at}"), it, mode)).collect()
    }

    fn list(&self, keyword: &str, value: &'a Value) -> Result<&'a [Value], GrammarError> {
        let list = value.as_array().ok_or_else(|| self.malformed(keyword, "a list"))?;
        Ok(list)
    }

    /// An error, unless the keyword may be left out.
    fn refuse(&self, keyword: &str, reason: impl Display) -> Result<(), GrammarError> {
        if self.is_lenient { Ok(()) } else { Err(self.error(format_args!("`{keyword}` {reason}"))) }
    }

    fn malformed(&self, keyword: &str, kind: &str) -> GrammarError {
        self.error(format_args!("`{keyword}` must be {kind}"))
    }

    fn error(&self, reason: impl Display) -> GrammarError {
        GrammarError::schema(format_args!("{reason}, at {}", self.place.escape_debug()))
    }
}

fn any_of(options: Vec<(Value, Size)>) -> (Value, Size) {
    let (options, sizes): (Vec<_>, Vec<_>) = options.into_iter().unzip();
    let schema = Object::from_iter([("anyOf".to_owned(), options.into())]);
    (schema.into(), Size::any_of(sizes))
}
