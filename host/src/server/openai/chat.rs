//! Reads a chat request's conversation: its messages, its tools, and what it tells the template.

use serde_json::Value;

use crate::chat::{Conversation, Ending, ToolChoice};
use crate::server::api_error::ApiError;
use crate::server::completion::Defaults;
use crate::server::fields::{Fields, invalid};

pub(super) fn conversation(fields: &Fields, defaults: &Defaults) -> Result<Conversation, ApiError> {
    let messages = fields.get("messages")?;
    let mut conversation =
        Conversation::new(messages.ok_or_else(|| invalid("messages", "it is required"))?);
    conversation.tools = fields.get("tools")?.unwrap_or_default();
    conversation.tool_choice = tool_choice(&fields["tool_choice"], &conversation)?;
    conversation.one_call_at_most = fields.get("parallel_tool_calls")? == Some(false);
    conversation.ending = ending(fields)?;

    let asked_thinking = set_variables(fields, &mut conversation)?;
    let effort: Option<&str> = fields.get("reasoning_effort")?;
    let level = effort.filter(|&effort| effort != "none");
    if let Some(level) = level {
        conversation.set_variable("reasoning_effort", &level);
    }
    let thinking = [asked_thinking, effort.map(|_| level.is_some()), defaults.thinking];
    conversation.thinking = thinking.into_iter().flatten().next();
    Ok(conversation)
}

/// Passes `chat_template_kwargs` on, and returns what those or `enable_thinking` say of thinking.
pub(in crate::server) fn set_variables(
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

fn tool_choice(choice: &Value, conversation: &Conversation) -> Result<ToolChoice, ApiError> {
    let tools = &conversation.tools;
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) if !tools.is_empty() => Ok(ToolChoice::Required),
        (_, Some(name)) if tools.iter().any(|tool| tool.name() == name) => {
            Ok(ToolChoice::Function(name.to_owned()))
        }
        _ => Err(invalid("tool_choice", "give auto, none, required or one of `tools`")),
    }
}

fn ending(fields: &Fields) -> Result<Ending, ApiError> {
    match (fields.flag("continue_final_message")?, fields.get("add_generation_prompt")?) {
        (true, Some(true)) => {
            Err(invalid("continue_final_message", "it needs `add_generation_prompt` to be false"))
        }
        (true, _) => Ok(Ending::Continue),
        (false, Some(false)) => Ok(Ending::Closed),
        (false, _) => Ok(Ending::NewTurn),
    }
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
