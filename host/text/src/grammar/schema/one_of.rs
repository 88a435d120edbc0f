//! `oneOf`, which a grammar can enforce only as `anyOf`: when no value satisfies two options.

use serde_json::Value;

use super::{MAX_DEPTH, Rewriter};
use crate::grammar::GrammarError;

/// Of names and constants, in one schema.
const MAX_COMPARISONS: usize = 1 << 20;

impl<'a> Rewriter<'a> {
    /// Proves that `options` exclude each other. Returns the property that must be written for
    /// that: OpenAPI's discriminator, which Pydantic leaves optional if it has a default.
    pub(super) fn tell_apart(
        &mut self,
        schema: &'a super::Object,
        options: &'a [Value],
    ) -> Result<Option<&'a str>, GrammarError> {
        let options: Vec<_> = options.iter().map(|option| self.followed(option)).collect();
        let tag = schema.get("discriminator").and_then(|it| it["propertyName"].as_str());
        let has_tag = |option: &Value, tag| {
            let is_object = option.get("type").is_none_or(|it| it == "object");
            is_object && option["properties"].get(tag).is_some()
        };
        let tag = tag.filter(|&tag| options.iter().all(|option| has_tag(option, tag)));
        let mut pairs = (0..options.len()).flat_map(|at| (0..at).map(move |before| (before, at)));
        if !pairs.all(|(a, b)| self.are_disjoint(options[a], options[b], tag)) {
            self.refuse("oneOf", "has options that may overlap, and `anyOf` would allow that")?;
        }
        Ok(tag)
    }

    /// The schema that a chain of references ends in, or the first on it with `properties`.
    fn followed(&mut self, mut schema: &'a Value) -> &'a Value {
        for _ in 0..MAX_DEPTH {
            let pointer = schema["$ref"].as_str().filter(|_| schema.get("properties").is_none());
            let Some(target) = pointer.and_then(|it| self.resolve(it)) else { break };
            self.comparisons += 1 + pointer.map_or(0, str::len) / 16;
            schema = target;
        }
        schema
    }

    fn are_disjoint(&mut self, a: &'a Value, b: &'a Value, tag: Option<&str>) -> bool {
        let are_objects = a["type"] == "object" && b["type"] == "object";
        self.differ(a, b)
            || tag.is_some_and(|tag| self.differ_in(a, b, tag))
            || (are_objects && (self.requires_other(a, b) || self.requires_other(b, a)))
    }

    /// Whether `a` requires a property that `b` forbids, or gives other values.
    fn requires_other(&mut self, a: &'a Value, b: &'a Value) -> bool {
        let is_closed = b["additionalProperties"] == false && b.get("patternProperties").is_none();
        let mut required = a["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        required.any(|name| {
            (is_closed && b["properties"].get(name).is_none()) || self.differ_in(a, b, name)
        })
    }

    fn differ_in(&mut self, a: &'a Value, b: &'a Value, property: &str) -> bool {
        let [a, b] = [a, b].map(|schema| self.followed(&schema["properties"][property]));
        self.differ(a, b)
    }

    /// Whether two schemas share no type, or no constant.
    fn differ(&mut self, a: &Value, b: &Value) -> bool {
        let types = |schema| values(schema, "type", "type");
        let constants = |schema| values(schema, "const", "enum");
        let is_number = |name: &Value| name == "integer" || name == "number";
        self.share_none(types(a), types(b), |a, b| a == b || (is_number(a) && is_number(b)))
            || self.share_none(constants(a), constants(b), may_be_equal)
    }

    fn share_none(
        &mut self,
        a: Option<&[Value]>,
        b: Option<&[Value]>,
        is_shared: impl Fn(&Value, &Value) -> bool,
    ) -> bool {
        let Some((a, b)) = a.zip(b) else { return false };
        self.comparisons = self.comparisons.saturating_add(1 + a.len() * b.len());
        self.comparisons <= MAX_COMPARISONS && !a.iter().any(|a| b.iter().any(|b| is_shared(a, b)))
    }
}

/// The list under `many`, or else the value under `one`.
fn values<'a>(schema: &'a Value, one: &str, many: &str) -> Option<&'a [Value]> {
    let list = schema[many].as_array().map(Vec::as_slice);
    list.or_else(|| schema.get(one).map(std::slice::from_ref))
}

/// JSON Schema takes 1 and 1.0 for the same number, also inside a list or an object.
fn may_be_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(_), Value::Array(_)) | (Value::Object(_), Value::Object(_)) => true,
        _ => a == b,
    }
}
