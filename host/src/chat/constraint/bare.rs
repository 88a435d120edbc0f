//! Which schemas a grammar can enforce on a string between tags, which has no quotes around it.

use minijinja::value::ValueKind;

use crate::chat::json::{Json, field};
use crate::chat::signatures::{MAX_ITEMS, items, referent};

/// The keywords that restrict a value. Any other only describes it.
const RESTRICTIONS: &str = "$dynamicRef $recursiveRef $ref additionalItems additionalProperties allOf \
    anyOf const contains dependencies dependentRequired dependentSchemas else enum exclusiveMaximum \
    exclusiveMinimum format if items maxContains maxItems maxLength maxProperties maximum minContains \
    minItems minLength minProperties minimum multipleOf not oneOf pattern patternProperties \
    prefixItems properties propertyNames required then type unevaluatedItems unevaluatedProperties \
    uniqueItems";

/// Whether the grammar has a value between tags written as JSON, with any string in quotes.
pub(in crate::chat) fn is_quoted(root: &Json, schema: &Json) -> bool {
    Bare::of(root, schema).is_none()
}

pub(super) fn restrictions(schema: &Json) -> Vec<&'static str> {
    RESTRICTIONS
        .split(' ')
        .filter(|it| schema.get_attr(it).is_ok_and(|it| !it.is_undefined()))
        .collect()
}

/// What a schema that is only a reference stands for.
pub(super) fn resolved(root: &Json, schema: &Json) -> Json {
    let target = referent(root, schema).filter(|_| restrictions(schema) == ["$ref"]);
    target.unwrap_or_else(|| schema.clone())
}

pub(super) fn whole_list(schema: &Json, keyword: &str) -> Option<Vec<Json>> {
    items(schema, keyword).filter(|list| list.len() < MAX_ITEMS)
}

/// The strings that a grammar can hold without quotes around them.
pub(super) enum Bare {
    Any,
    Lengths { min: usize, max: Option<usize> },
    Choices(Vec<String>),
}

impl Bare {
    /// With whether `null` will do too.
    pub fn of(root: &Json, schema: &Json) -> Option<(Self, bool)> {
        let schema = resolved(root, schema);
        let branches = match restrictions(&schema)[..] {
            ["anyOf"] => whole_list(&schema, "anyOf")?,
            _ => vec![schema],
        };
        let branches: Vec<_> = branches.iter().map(|it| resolved(root, it)).collect();
        let has_type =
            |it: &Json, name: &str| items(it, "type").is_some_and(|it| it.contains(&name.into()));
        let is_only_typed = |it: &Json| {
            it.kind() == ValueKind::Map && matches!(restrictions(it)[..], [] | ["type"])
        };
        let takes_any_string = |it: &Json| has_type(it, "string") || field(it, "type").is_none();
        // The parser may read such a text as another of the types, and that is valid too.
        if branches.iter().all(is_only_typed) && branches.iter().any(takes_any_string) {
            return Some((Self::Any, false));
        }

        let is_null = |it: &&Json| is_only_typed(it) && field(it, "type") == Some("null".into());
        let [text] = branches.iter().filter(|it| !is_null(it)).collect::<Vec<_>>()[..] else {
            return None;
        };
        let has_null = branches.len() > 1;
        let types = items(text, "type");
        let is_text = |it: &Json| matches!(it.as_str(), Some("string" | "null"));
        if types.as_ref().is_some_and(|it| !it.iter().all(is_text) || !has_type(text, "string")) {
            return None;
        }
        let length =
            |keyword| field(text, keyword).map(|it| it.as_usize().ok_or(())).transpose().ok();
        match restrictions(text)[..] {
            [keyword @ ("enum" | "const")] | [keyword @ ("enum" | "const"), "type"] => {
                let values = if keyword == "enum" {
                    whole_list(text, keyword)?
                } else {
                    vec![field(text, keyword)?]
                };
                let has_null = has_null
                    || (values.iter().any(Json::is_none)
                        && (types.is_none() || has_type(text, "null")));
                let choice =
                    |it: &Json| it.as_str().filter(|it| !it.contains("</")).map(str::to_owned);
                let choices: Option<Vec<_>> =
                    values.iter().filter(|it| !it.is_none()).map(choice).collect();
                Some((Self::Choices(choices.filter(|it| !it.is_empty())?), has_null))
            }
            ["maxLength" | "minLength", "type"] | ["maxLength", "minLength", "type"] => {
                let min = length("minLength")?.unwrap_or(0);
                let max = length("maxLength")?;
                let is_possible = max.is_none_or(|max| max >= min.max(1));
                is_possible
                    .then_some((Self::Lengths { min, max }, has_null || has_type(text, "null")))
            }
            _ => None,
        }
    }
}
