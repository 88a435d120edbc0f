//! Turns `instructions` and the items of `input` into a chat's messages.

use serde_json::json;

use super::tools::{CUSTOM_ARGUMENT, flat_name};
use crate::chat::{ChatMessage, Role, ToolCall};
use crate::server::api_error::ApiError;
use crate::server::fields::{Fields, invalid};
use crate::server::object::Object;
use crate::server::transcript::{Transcript, append};

pub(super) struct Input<'a> {
    pub messages: Vec<ChatMessage>,
    /// Those that items add to the request's.
    pub tools: Vec<Object<'a>>,
}

pub(super) fn read(fields: &Fields) -> Result<Input<'_>, ApiError> {
    let mut transcript = Transcript::default();
    let mut tools = Vec::new();
    if let Some(instructions) = fields.get::<&str>("instructions")?.filter(|it| !it.is_empty()) {
        transcript.text(Role::System, instructions);
    }
    match fields["input"].as_str() {
        Some(text) => transcript.text(Role::User, text),
        None => {
            for item in Object::list_of(fields, "input")? {
                match item.kind() {
                    Some("additional_tools") => tools.extend(item.list("tools")?),
                    _ => read_item(item, &mut transcript)?,
                }
            }
        }
    }
    if transcript.messages.is_empty() {
        return Err(invalid("input", "give a string, or a list of items"));
    }
    Ok(Input { messages: transcript.messages, tools })
}

fn read_item(item: Object<'_>, transcript: &mut Transcript) -> Result<(), ApiError> {
    let call = |arguments: String| {
        let name = flat_name(item.optional_text("namespace")?, item.text("name")?);
        Ok(ToolCall::new(item.text("call_id")?, name, arguments))
    };
    match item.kind() {
        None | Some("message") => {
            let role = match item.text("role")? {
                "user" => Role::User,
                "assistant" => Role::Assistant,
                "system" | "developer" => Role::System,
                _ => return Err(item.needs("role", "user, assistant, system or developer")),
            };
            transcript.text(role, &text(item, "content")?);
        }
        // `encrypted_content` can be read only by the model that wrote it.
        Some("reasoning") => match text(item, "content")? {
            content if content.is_empty() => transcript.reasoning(&text(item, "summary")?),
            content => transcript.reasoning(&content),
        },
        Some("function_call") => transcript.call(call(item.text("arguments")?.to_owned())?),
        Some("custom_tool_call") => {
            transcript.call(call(json!({CUSTOM_ARGUMENT: item.text("input")?}).to_string())?);
        }
        Some("function_call_output" | "custom_tool_call_output") => {
            transcript.result(item.text("call_id")?, text(item, "output")?);
        }
        _ => {
            let known =
                "messages, reasoning, and the calls and outputs of function and custom tools";
            return Err(item.unsupported(known));
        }
    }
    Ok(())
}

/// A string, or a list of parts.
fn text(item: Object<'_>, key: &str) -> Result<String, ApiError> {
    if let Some(text) = item.value[key].as_str() {
        return Ok(text.to_owned());
    }
    let mut text = String::new();
    for part in item.list(key)? {
        let key = match part.kind() {
            Some("input_text" | "output_text" | "reasoning_text" | "summary_text" | "text") => {
                "text"
            }
            Some("refusal") => "refusal",
            _ => return Err(part.unsupported("parts of text")),
        };
        append(&mut text, part.text(key)?);
    }
    Ok(text)
}
