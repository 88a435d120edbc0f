//! The grammar of one tool's arguments, as an object, in tags or as Python's keywords.

use std::collections::BTreeSet;
use std::sync::Arc;

use minijinja::value::ValueKind;

use super::bare::{Bare, resolved, restrictions};
use super::gemma;
use super::lark::{Lark, any_of, literal, without};
use crate::chat::family::{Arguments, Tags};
use crate::chat::json::{Json, entries, field, json_text, text_bytes, with_field};
use crate::chat::signatures::items;
use crate::chat::tool::Tool;
use crate::error::Error;
use crate::grammar::Grammar;

/// The name of a parameter that no schema lists.
pub(super) const ANY_NAME: &str = "/[A-Za-z_][A-Za-z0-9_]{0,63}/";
/// These would end a parameter's name.
const NOT_IN_NAMES: &str = "<>=,()[]{}\"'\n";

/// Without `is_held`, any arguments will do.
pub(super) fn arguments(
    lark: &mut Lark,
    form: Arguments,
    tool: &Tool,
    is_held: bool,
) -> Result<String, Error> {
    let none = || Json::from_pairs([("additionalProperties", false)]);
    let root = if is_held { tool.parameters().unwrap_or_else(none) } else { any_value() };
    if root.kind() != ValueKind::Map {
        return Err(refusal("`parameters` must be a schema"));
    }
    if items(&root, "type").is_some_and(|types| !types.contains(&"object".into())) {
        return Err(refusal("`type` must be `object`"));
    }
    let mut writer = Writer { lark, root, is_strict: tool.is_strict };
    match form {
        Arguments::Json => writer.json(&with_field(&writer.root, "type", "object".into()), false),
        Arguments::Tagged(tags) => writer.tagged(tags),
        Arguments::Python => writer.python(),
        Arguments::Gemma => gemma::arguments(writer),
    }
}

fn refusal(reason: impl std::fmt::Display) -> Error {
    Error::usage(format!("the JSON schema cannot be enforced: {reason}"))
}

pub(super) fn any_value() -> Json {
    Json::from_pairs::<_, &str, Json>([])
}

pub(super) struct Parameter {
    /// `None` stands for any number of them, with any names.
    pub name: Option<String>,
    pub schema: Json,
    is_required: bool,
}

pub(super) struct Writer<'a, 'b> {
    pub lark: &'a mut Lark<'b>,
    pub root: Json,
    is_strict: bool,
}

impl Writer<'_, '_> {
    /// A schema that `is_inner` takes the whole along if it refers to it.
    pub fn json(&mut self, schema: &Json, is_inner: bool) -> Result<String, Error> {
        self.lark.charge(text_bytes(schema))?;
        let mut text = json_text(schema);
        if is_inner && text.contains("\"$ref\":") {
            self.lark.charge(text.len() + 2 * text_bytes(&self.root))?;
            let whole =
                with_field(schema, "$defs", Json::from_pairs([("tool", self.root.clone())]));
            text = json_text(&whole).replace("\"$ref\":\"#", "\"$ref\":\"#/$defs/tool");
        }
        let grammar =
            if self.is_strict { Grammar::json_schema } else { Grammar::lenient_json_schema };
        Ok(self.lark.part(grammar(&text)))
    }

    /// In the schema's order. Keywords that relate them to each other cannot be enforced here.
    pub fn parameters(&self, schema: &Json) -> Result<Vec<Parameter>, Error> {
        const ENFORCED: [&str; 4] = ["type", "properties", "required", "additionalProperties"];
        let object = resolved(&self.root, schema);
        let mut others = restrictions(&object).into_iter().filter(|it| !ENFORCED.contains(it));
        if let Some(keyword) = others.next().filter(|_| self.is_strict) {
            return Err(refusal(format_args!(
                "`{keyword}` is not supported at its top, since this model writes each parameter apart"
            )));
        }
        let properties = field(&object, "properties");
        let other = field(&object, "additionalProperties").unwrap_or_else(any_value);
        let required = field(&object, "required").filter(|it| it.kind() == ValueKind::Seq);
        let required = required.iter().flat_map(Json::try_iter).flatten();
        let required: BTreeSet<_> = required.filter_map(|name| name.to_str()).collect();
        let listed = properties.clone().unwrap_or_else(any_value);
        let is_unlisted =
            |name: &&Arc<str>| listed.get_attr(name).is_ok_and(|it| it.is_undefined());
        let unlisted =
            required.iter().filter(is_unlisted).map(|name| (name.clone().into(), other.clone()));

        let mut parameters = Vec::new();
        for (name, schema) in entries(&listed).chain(unlisted) {
            let name = name.to_string();
            let is_required = required.contains(name.as_str());
            if name.trim() != name || name.contains(|it| NOT_IN_NAMES.contains(it)) {
                return Err(refusal(format_args!(
                    "this model cannot write {name:.64?} of `properties`"
                )));
            }
            if is_required || schema != false.into() {
                parameters.push(Parameter { name: Some(name), schema, is_required });
            }
        }
        if properties.is_none() && parameters.is_empty() && other != false.into() {
            parameters.push(Parameter { name: None, schema: other, is_required: false });
        }
        Ok(parameters)
    }

    fn tagged(&mut self, tags: &Tags) -> Result<String, Error> {
        let mut sequence = String::new();
        let parameters = self.parameters(&self.root)?;
        let may_be_empty = parameters.iter().all(|it| !it.is_required);
        for Parameter { name, schema, is_required } in parameters {
            let key = match &name {
                Some(name) => self.lark.text(&[tags.before_key, name, tags.after_key].concat()),
                None => [
                    self.lark.text(tags.before_key),
                    ANY_NAME.into(),
                    self.lark.text(tags.after_key),
                ]
                .join(" "),
            };
            let value = self.tagged_value(tags, &schema)?;
            let after = self.lark.text(tags.after_close);
            sequence += &self.lark.rule(&format!("{key} {value} {after}"))?;
            sequence += match (name, is_required) {
                (None, _) => "* ",
                (_, false) => "? ",
                (_, true) => " ",
            };
        }
        // DSML has an empty line in a call without arguments.
        Ok(match tags.type_marks.is_some() && may_be_empty {
            true if sequence.is_empty() => literal("\n") + "?",
            true => any_of([sequence, literal("\n")]),
            false => sequence,
        })
    }

    /// With its closing tag.
    fn tagged_value(&mut self, tags: &Tags, schema: &Json) -> Result<String, Error> {
        let closed =
            |lark: &Lark, text: &str| lark.text(&[text, tags.padding, tags.close].concat());
        let [string_mark, json_mark] = match &tags.type_marks {
            Some(marks) => [marks.string, marks.json].map(literal),
            None => Default::default(),
        };
        let as_json = |writer: &mut Self| {
            let value = writer.json(schema, true)?;
            Ok(format!("{json_mark} {value} {}", closed(writer.lark, "")))
        };
        let Some((bare, has_null)) = Bare::of(&self.root, schema) else { return as_json(self) };
        // Without marks, the parser reads any text as another of the schema's types where it can.
        let has_other_types = tags.type_marks.is_some()
            && matches!(bare, Bare::Any)
            && field(&resolved(&self.root, schema), "type") != Some("string".into());
        let strings = any_of(self.bare(bare, tags.padding, tags.close)?);
        let mut options = vec![format!("{string_mark} {strings}")];
        options.extend(has_null.then(|| format!("{json_mark} {}", closed(self.lark, "null"))));
        options.extend(has_other_types.then(|| as_json(self)).transpose()?);
        Ok(any_of(options))
    }

    /// The ways to write a string without escapes, each with the `padding` and `close` that end it.
    pub fn bare(&mut self, bare: Bare, padding: &str, close: &str) -> Result<Vec<String>, Error> {
        let closed = |lark: &Lark, text: &str| lark.text(&[text, padding, close].concat());
        Ok(match bare {
            Bare::Any => vec![self.lark.through(close)?],
            Bare::Choices(choices) => choices.iter().map(|it| closed(self.lark, it)).collect(),
            Bare::Lengths { min, max } => {
                let max = max.map(|max| max.to_string()).unwrap_or_default();
                let text = without(&format!("/(?s:.{{{},{max}}})/", min.max(1)), close);
                let end = [padding, close].concat();
                // The lexer is greedy, so the end is part of the string's lexeme as far as it is text.
                let (start, rest) = self.lark.split_at_token(&end).unwrap_or((&end, String::new()));
                let text =
                    if start.is_empty() { text } else { format!("({text}) {}", literal(start)) };
                let text = format!("{} {rest}", self.lark.terminal(&text)?);
                [text].into_iter().chain((min == 0).then(|| closed(self.lark, ""))).collect()
            }
        })
    }

    fn python(&mut self) -> Result<String, Error> {
        let parameters = self.parameters(&self.root)?;
        let mut pairs = Vec::with_capacity(parameters.len());
        for Parameter { name, schema, .. } in &parameters {
            let mut value = self.json(schema, true)?;
            if restrictions(schema) == ["type"] && field(schema, "type") == Some("boolean".into()) {
                value = any_of([value, literal("True"), literal("False")]);
            }
            let key = match name {
                Some(name) => literal(&format!("{name}=")),
                None => format!("{ANY_NAME} \"=\""),
            };
            pairs.push(self.lark.rule(&format!("{key} {value}"))?);
        }
        self.separated(parameters.iter().zip(pairs), ", ")
    }

    /// The parameters in their order, each as its rule, with `separator` between those written.
    pub fn separated<'p>(
        &mut self,
        pairs: impl DoubleEndedIterator<Item = (&'p Parameter, String)>,
        separator: &str,
    ) -> Result<String, Error> {
        let separator = literal(separator);
        // The parameters from one on: at the start of the list, and after another.
        let mut at_start = String::new();
        let mut after_another = String::new();
        for (Parameter { name, is_required, .. }, pair) in pairs.rev() {
            if name.is_none() {
                return Ok(format!("({pair} ({separator} {pair})*)?"));
            }
            let first = format!("{pair} {after_another}");
            at_start = self.lark.rule(&match (is_required, at_start.is_empty()) {
                (true, _) => first,
                (false, true) => format!("({first})?"),
                (false, false) => format!("{first} | {at_start}"),
            })?;
            let mark = if *is_required { "" } else { "?" };
            after_another =
                self.lark.rule(&format!("({separator} {pair}){mark} {after_another}"))?;
        }
        Ok(at_start)
    }
}
