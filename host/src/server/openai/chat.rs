//! Reads a chat request's conversation: its messages, its tools, and what it tells the template.

use serde_json::Value;

use crate::chat::{Conversation, Ending, ToolChoice};
use crate::server::api_error::ApiError;
use crate::server::completion::Defaults;
use crate::server::fields::{Fields, invalid};
use crate::server::object::Object;
use crate::server::reasoning;

pub(super) fn conversation(fields: &Fields, defaults: &Defaults) -> Result<Conversation, ApiError> {
    let messages = fields.get("messages")?;
    let mut conversation =
        Conversation::new(messages.ok_or_else(|| invalid("messages", "it is required"))?);
    conversation.tools = fields.get("tools")?.unwrap_or_default();
    conversation.tool_choice = tool_choice(&fields["tool_choice"], &conversation)?;
    conversation.one_call_at_most = fields.get("parallel_tool_calls")? == Some(false);
    conversation.ending = ending(fields)?;
    conversation.thinking = thinking(fields, &mut conversation)?.or(defaults.thinking);
    Ok(conversation)
}

/// Whether the model reasons. `reasoning` is OpenRouter's field, and `thinking` DeepSeek's and Z.ai's.
fn thinking(fields: &Fields, conversation: &mut Conversation) -> Result<Option<bool>, ApiError> {
    let settings = Object::of(fields, "reasoning")?;
    if settings.flag("exclude")? {
        return Err(settings.error("`exclude` is not supported; leave it out, or give false"));
    }
    let effort = fields.get("reasoning_effort")?.or(reasoning::effort(settings)?);
    let wishes = [
        reasoning::set_variables(fields, conversation)?,
        match fields["thinking"] {
            Value::Bool(is_on) => Some(is_on),
            _ => reasoning::switch(Object::of(fields, "thinking")?)?,
        },
        settings.optional_flag("enabled")?,
        reasoning::set_effort(conversation, effort),
        thinking_budget(fields)?.map(|tokens| tokens > 0),
    ];
    Ok(wishes.into_iter().flatten().next())
}

pub(super) fn thinking_budget(fields: &Fields) -> Result<Option<usize>, ApiError> {
    let budget = |field, key| match fields[field].is_object() {
        true => reasoning::budget(Object::of(fields, field)?, key),
        false => Ok(None),
    };
    Ok(budget("reasoning", "max_tokens")?.or(budget("thinking", "budget_tokens")?))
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
