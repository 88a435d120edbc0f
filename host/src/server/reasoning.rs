//! Reads what a request says of reasoning, in the forms that the dialects share.

use serde_json::Value;

use super::api_error::ApiError;
use super::fields::{Fields, invalid, whole_number};
use super::object::Object;
use crate::chat::Conversation;

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// The `effort` of a request's `reasoning`.
pub(super) fn effort(reasoning: Object<'_>) -> Result<Option<&str>, ApiError> {
    match reasoning.optional_text("effort")? {
        Some(effort) if !EFFORTS.contains(&effort) => {
            Err(reasoning.needs("effort", &format!("one of {}", EFFORTS.join(", "))))
        }
        effort => Ok(effort),
    }
}

/// Gives the conversation its effort, and returns whether that is one of reasoning at all.
pub(super) fn set_effort(conversation: &mut Conversation, effort: Option<&str>) -> Option<bool> {
    conversation.reasoning_effort = effort.filter(|&it| it != "none").map(String::from);
    effort.map(|it| it != "none")
}

/// The `type` of a request's `thinking`.
pub(super) fn switch(thinking: Object<'_>) -> Result<Option<bool>, ApiError> {
    match thinking.kind() {
        _ if thinking.is_absent() => Ok(None),
        Some("enabled" | "adaptive") => Ok(Some(true)),
        Some("disabled") => Ok(Some(false)),
        _ => Err(thinking.unsupported("enabled, adaptive or disabled")),
    }
}

/// The most tokens of reasoning, which `object` has under `key`.
pub(super) fn budget(object: Object<'_>, key: &str) -> Result<Option<usize>, ApiError> {
    let budget = Some(&object.value[key]).filter(|budget| !budget.is_null());
    let read = |budget| whole_number(budget).and_then(|tokens| tokens.try_into().ok());
    let refused = || object.needs(key, "a number of tokens");
    budget.map(|budget| read(budget).ok_or_else(refused)).transpose()
}

/// Passes `chat_template_kwargs` on, and returns what those or `enable_thinking` say of thinking.
pub(super) fn set_variables(
    fields: &Fields,
    conversation: &mut Conversation,
) -> Result<Option<bool>, ApiError> {
    let variables = &fields["chat_template_kwargs"];
    if !variables.is_null() && !variables.is_object() {
        return Err(invalid("chat_template_kwargs", "give an object"));
    }
    for (name, value) in variables.as_object().into_iter().flatten() {
        conversation.set_variable(name, value);
    }
    let in_template = ["enable_thinking", "thinking"].iter().find_map(|key| variables.get(key));
    Ok(in_template.map(is_truthy).or(fields.get("enable_thinking")?))
}

/// As a template's `if` takes it.
fn is_truthy(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(value) => *value,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}
