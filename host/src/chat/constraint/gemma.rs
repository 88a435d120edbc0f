//! The grammar of one tool's arguments as Gemma 4 writes them.
//!
//! Objects, lists and strings are in the model's own syntax. A value under any other keyword is
//! held as JSON, which the parser reads too, and which is the same for numbers and booleans.

use std::collections::HashMap;

use minijinja::value::ValueKind;

use super::arguments::{ANY_NAME, Parameter, Writer, any_value};
use super::bare::{Bare, restrictions, whole_list};
use super::lark::{any_of, literal};
use crate::chat::gemma::QUOTE;
use crate::chat::json::{Json, field, with_field};
use crate::chat::signatures::referent;
use crate::error::Error;

/// What nests deeper is held as JSON.
const MAX_DEPTH: usize = 16;
/// Keywords that each restrict values of one type, so that a list of types can be taken apart.
const BY_TYPE: &str = "additionalProperties exclusiveMaximum exclusiveMinimum format items maxItems \
    maxLength maximum minItems minLength minimum multipleOf pattern properties required type";

pub(super) fn arguments(writer: Writer<'_, '_>) -> Result<String, Error> {
    let parameters = writer.parameters(&writer.root)?;
    Values { writer, references: HashMap::new(), any: None }.members(parameters, 0)
}

struct Values<'a, 'b> {
    writer: Writer<'a, 'b>,
    /// The rule of each `$ref`; `None` while that is being written.
    references: HashMap<String, Option<String>>,
    any: Option<String>,
}

impl Values<'_, '_> {
    /// The template sorts an object's keys, so the model writes them in that order.
    fn members(&mut self, mut parameters: Vec<Parameter>, depth: usize) -> Result<String, Error> {
        parameters.sort_by_cached_key(|it| it.name.as_deref().map(str::to_lowercase));
        let mut pairs = Vec::with_capacity(parameters.len());
        for parameter in &parameters {
            let key = match &parameter.name {
                None => format!("{ANY_NAME} \":\""),
                Some(name) if name.is_empty() || name.contains(':') => {
                    self.writer.lark.text(&format!("{QUOTE}{name}{QUOTE}:"))
                }
                Some(name) => literal(&format!("{name}:")),
            };
            let value = self.value(&parameter.schema, depth + 1)?;
            pairs.push(self.writer.lark.rule(&format!("{key} {value}"))?);
        }
        self.writer.separated(parameters.iter().zip(pairs), ",")
    }

    fn value(&mut self, schema: &Json, depth: usize) -> Result<String, Error> {
        let own = if depth < MAX_DEPTH { self.in_own_syntax(schema, depth)? } else { None };
        match own {
            Some(own) => self.writer.lark.rule(&own),
            None => self.writer.json(schema, true),
        }
    }

    fn in_own_syntax(&mut self, schema: &Json, depth: usize) -> Result<Option<String>, Error> {
        if schema.kind() != ValueKind::Map {
            return (*schema == true.into()).then(|| self.any()).transpose();
        }
        let keywords = restrictions(schema);
        let has_only = |known: &str| keywords.iter().all(|it| known.split(' ').any(|k| k == *it));
        let ty = field(schema, "type").unwrap_or_default();
        let branches = match keywords[..] {
            [] => return self.any().map(Some),
            ["$ref"] => return self.reference(schema, depth),
            ["anyOf"] => whole_list(schema, "anyOf"),
            _ if ty.kind() == ValueKind::Seq && has_only(BY_TYPE) => {
                let of_type = |ty| with_field(schema, "type", ty);
                whole_list(schema, "type").map(|types| types.into_iter().map(of_type).collect())
            }
            _ if ty == "object".into()
                && has_only("additionalProperties properties required type") =>
            {
                let Ok(parameters) = self.writer.parameters(schema) else { return Ok(None) };
                return Ok(Some(format!("\"{{\" {} \"}}\"", self.members(parameters, depth)?)));
            }
            _ if ty == "array".into() && has_only("items maxItems minItems type") => {
                return self.list(schema, depth);
            }
            _ => return self.string(schema),
        };
        let Some(branches) = branches.filter(|it| !it.is_empty()) else { return Ok(None) };
        let each = branches.iter().map(|branch| self.value(branch, depth + 1));
        Ok(Some(any_of(each.collect::<Result<Vec<_>, _>>()?)))
    }

    /// A schema is in the model's syntax down to where it refers to itself.
    fn reference(&mut self, schema: &Json, depth: usize) -> Result<Option<String>, Error> {
        let pointer = field(schema, "$ref").unwrap_or_default().to_string();
        if let Some(known) = self.references.get(&pointer) {
            return Ok(known.clone());
        }
        let Some(target) = referent(&self.writer.root, schema) else { return Ok(None) };
        self.references.insert(pointer.clone(), None);
        let rule = self.value(&target, depth + 1)?;
        self.references.insert(pointer, Some(rule.clone()));
        Ok(Some(rule))
    }

    fn list(&mut self, schema: &Json, depth: usize) -> Result<Option<String>, Error> {
        let count = |keyword| field(schema, keyword).map(|it| it.as_usize().ok_or(())).transpose();
        let (Ok(min), Ok(max)) = (count("minItems"), count("maxItems")) else { return Ok(None) };
        let min = min.unwrap_or(0);
        let items = field(schema, "items").unwrap_or_else(any_value);
        if items.kind() != ValueKind::Map || max.is_some_and(|max| max < min.max(1)) {
            return Ok(None);
        }
        let item = self.value(&items, depth + 1)?;
        let more = match max {
            Some(1) => String::new(),
            Some(max) => format!("(\",\" {item}){{{},{}}}", min.saturating_sub(1), max - 1),
            None => format!("(\",\" {item}){{{},}}", min.saturating_sub(1)),
        };
        let mark = if min == 0 { "?" } else { "" };
        Ok(Some(format!("\"[\" ({item} {more}){mark} \"]\"")))
    }

    fn string(&mut self, schema: &Json) -> Result<Option<String>, Error> {
        let is_quotable = |(bare, _): &(Bare, bool)| match bare {
            Bare::Choices(choices) => !choices.iter().any(|it| it.contains(QUOTE)),
            _ => true,
        };
        let bare = Bare::of(&self.writer.root, schema).filter(is_quotable);
        let Some((bare, has_null)) = bare else { return Ok(None) };
        let text = self.quoted(bare)?;
        Ok(Some(any_of([text].into_iter().chain(has_null.then(|| literal("null"))))))
    }

    fn quoted(&mut self, bare: Bare) -> Result<String, Error> {
        let closed = self.writer.bare(bare, "", QUOTE)?;
        Ok(format!("{} {}", self.writer.lark.text(QUOTE), any_of(closed)))
    }

    fn any(&mut self) -> Result<String, Error> {
        if let Some(rule) = &self.any {
            return Ok(rule.clone());
        }
        let text = self.quoted(Bare::Any)?;
        let types = Json::from(["number", "boolean", "null"].map(Json::from).to_vec());
        let scalar = self.writer.json(&Json::from_pairs([("type", types)]), false)?;
        let rule = self.writer.lark.recursive_rule(|any| {
            let member = format!("{ANY_NAME} \":\" {any}");
            let list = format!("\"[\" ({any} (\",\" {any})*)? \"]\"");
            let object = format!("\"{{\" ({member} (\",\" {member})*)? \"}}\"");
            any_of([text, scalar, list, object])
        })?;
        Ok(self.any.insert(rule).clone())
    }
}
