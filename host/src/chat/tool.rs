//! The functions that a model may call.

use forebay_text::map_bytes;
use serde::Deserialize;

use super::json::{Json, entries, field, with_field};
use crate::error::Error;

/// A function that the model may call. It deserializes from OpenAI's form.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Json")]
pub struct Tool {
    name: String,
    pub(super) is_strict: bool,
    /// What a template gets: `{"type": "function", "function": {..}}`, with the client's keys in the
    /// client's order.
    pub(super) definition: Json,
}

impl Tool {
    /// `parameters` is the JSON schema of its arguments.
    pub fn new(name: &str, description: &str, parameters: &str) -> Result<Self, Error> {
        let parameters: Json = serde_json::from_str(parameters).map_err(|cause| {
            Error::usage(format!("the parameters of the tool `{name}` are not JSON: {cause}"))
        })?;
        let function = Json::from_pairs([
            ("name", name.into()),
            ("description", description.into()),
            ("parameters", parameters),
        ]);
        let definition = Json::from_pairs([("type", "function".into()), ("function", function)]);
        Ok(Self { name: name.to_owned(), is_strict: false, definition })
    }

    /// Every call of a strict tool is held to its schema, and a schema that cannot be enforced is
    /// refused.
    #[must_use]
    pub fn strict(self, is_strict: bool) -> Self {
        Self { is_strict, ..self }
    }

    /// The name that its calls have.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn function(&self) -> Json {
        field(&self.definition, "function").unwrap_or_default()
    }

    pub(super) fn parameters(&self) -> Option<Json> {
        field(&self.function(), "parameters")
    }

    /// An upper bound on the heap of [`completed`](Self::completed), which copies the outer maps.
    pub(super) fn completed_bytes(&self) -> usize {
        let parameters = self.parameters().unwrap_or_default();
        let properties = field(&parameters, "properties").unwrap_or_default();
        let schemas = entries(&properties).map(|(_, schema)| schema);
        let outer = [self.definition.clone(), self.function(), parameters, properties];
        schemas.chain(outer).map(|map| map_bytes(map.len().unwrap_or(0) + 2, 0)).sum()
    }

    /// The definition with all that the API lets a client leave out, and some templates need.
    pub(super) fn completed(&self) -> Json {
        let described = |it: &Json| or_field(it, "description", "".into());
        let empty = || Json::from_pairs::<_, &str, Json>([]);
        let parameters =
            or_field(&self.parameters().unwrap_or_else(empty), "type", "object".into());
        let properties = field(&parameters, "properties").unwrap_or_else(empty);
        let properties = entries(&properties).map(|(name, schema)| (name, described(&schema)));
        let parameters = with_field(&parameters, "properties", Json::from_pairs(properties));
        let function = with_field(&described(&self.function()), "parameters", parameters);
        or_field(&with_field(&self.definition, "function", function), "type", "function".into())
    }
}

fn or_field(object: &Json, key: &str, default: Json) -> Json {
    match field(object, key) {
        Some(_) => object.clone(),
        None => with_field(object, key, default),
    }
}

#[doc(hidden)]
impl TryFrom<Json> for Tool {
    type Error = &'static str;

    fn try_from(definition: Json) -> Result<Self, Self::Error> {
        let function = field(&definition, "function").unwrap_or_default();
        let name = field(&function, "name").and_then(|name| name.as_str().map(str::to_owned));
        Ok(Self {
            name: name.ok_or("each of `tools` must be a function with a name")?,
            is_strict: field(&function, "strict") == Some(true.into()),
            definition,
        })
    }
}

/// Whether the answer is a tool call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is shown no tools.
    None,
    /// It calls some tool.
    Required,
    /// It calls this one, once.
    Function(String),
}
