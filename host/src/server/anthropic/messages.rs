//! Turns `system` and `messages`, with their content blocks, into a chat's messages.

use super::tools::Toolbox;
use crate::chat::{ChatMessage, Role, ToolCall};
use crate::server::api_error::ApiError;
use crate::server::fields::{Fields, invalid};
use crate::server::object::Object;
use crate::server::transcript::{Transcript, append};

const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub(super) struct History<'a> {
    pub messages: Vec<ChatMessage>,
    /// That of the last system message which sets one.
    pub effort: Option<&'a str>,
}

pub(super) fn read<'a>(
    fields: &'a Fields,
    toolbox: &mut Toolbox<'a>,
) -> Result<History<'a>, ApiError> {
    let mut transcript = Transcript::default();
    let system = match fields["system"].as_str() {
        Some(text) => vec![text],
        None => {
            let blocks = Object::list_of(fields, "system")?;
            blocks.into_iter().map(|block| block.text("text")).collect::<Result<_, _>>()?
        }
    };
    for text in system.into_iter().map(without_billing_header).filter(|text| !text.is_empty()) {
        transcript.text(Role::System, text);
    }

    let messages = Object::list_of(fields, "messages")?;
    if messages.is_empty() {
        return Err(invalid("messages", "give one message at least"));
    }
    let last_user = messages.iter().rposition(|message| message.value["role"] == "user");
    let mut effort = None;
    for (index, message) in messages.into_iter().enumerate() {
        let role = match message.text("role")? {
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "system" => Role::System,
            _ => return Err(message.needs("role", "user, assistant or system")),
        };
        effort = message.object("output_config")?.optional_text("effort")?.or(effort);
        if message.value["clear_at"] == "next_user_message" && last_user > Some(index) {
            continue;
        }
        match message.value["content"].as_str() {
            Some(text) => transcript.text(role, text),
            None if role != Role::System && message.value["content"].is_null() => {
                return Err(message.needs("content", "a string or a list of blocks"));
            }
            None => read_blocks(role, &message.list("content")?, &mut transcript, toolbox)?,
        }
    }
    Ok(History { messages: transcript.messages, effort })
}

/// Claude Code opens the system prompt with `key=value;` pairs that differ between requests. They
/// mean nothing to a model, and would keep all that follows out of the prefix cache.
fn without_billing_header(text: &str) -> &str {
    let Some(mut rest) = text.strip_prefix(BILLING_HEADER) else { return text };
    while let Some((pair, after)) = rest.trim_start().split_once(';')
        && pair.contains('=')
        && !pair.contains(char::is_whitespace)
    {
        rest = after;
    }
    rest.trim_start()
}

fn read_blocks<'a>(
    role: Role,
    blocks: &[Object<'a>],
    transcript: &mut Transcript,
    toolbox: &mut Toolbox<'a>,
) -> Result<(), ApiError> {
    // A template wants results right after their calls.
    let is_result = |block: &&Object<'_>| block.kind() == Some("tool_result");
    let results = blocks.iter().filter(is_result);
    for &block in results.chain(blocks.iter().filter(|block| !is_result(block))) {
        match (role, block.kind().unwrap_or_default()) {
            (_, "text") => transcript.text(role, block.text("text")?),
            (Role::User, "document") => transcript.text(role, &document(block)?),
            (Role::User, "tool_result") => {
                transcript.result(block.text("tool_use_id")?, result(block, toolbox)?);
            }
            (Role::User, _) => return Err(block.unsupported("text, document or tool_result")),
            (Role::System, "tool_addition") => toolbox.change(block.object("tool")?, true)?,
            (Role::System, "tool_removal") => toolbox.change(block.object("tool")?, false)?,
            (Role::System, _) => {
                return Err(block.unsupported("text, tool_addition or tool_removal"));
            }
            (_, "thinking") => transcript.reasoning(block.text("thinking")?),
            // Only the model that wrote it can read it.
            (_, "redacted_thinking") => {}
            (_, "tool_use") => {
                let call =
                    ToolCall::new(block.text("id")?, block.text("name")?, block.json("input")?);
                transcript.call(call);
            }
            _ => return Err(block.unsupported("text, thinking or tool_use")),
        }
    }
    Ok(())
}

fn result<'a>(block: Object<'a>, toolbox: &mut Toolbox<'a>) -> Result<String, ApiError> {
    let mut text = String::new();
    match block.value["content"].as_str() {
        Some(content) => text += content,
        None => {
            for part in block.list("content")? {
                match part.kind() {
                    Some("text") => append(&mut text, part.text("text")?),
                    Some("document") => append(&mut text, &document(part)?),
                    Some("tool_reference") => {
                        let name = part.text("tool_name")?;
                        toolbox.set_loaded(name, true);
                        append(&mut text, &format!("The tool {name} is loaded."));
                    }
                    _ => return Err(part.unsupported("text, document or tool_reference")),
                }
            }
        }
    }
    // Templates have no field for it.
    Ok(if block.flag("is_error")? { format!("Error: {text}") } else { text })
}

fn document(block: Object<'_>) -> Result<String, ApiError> {
    if block.object("citations")?.flag("enabled")? {
        return Err(block.error("`citations` are not supported; leave them out"));
    }
    let source = block.object("source")?;
    if source.kind() != Some("text") {
        return Err(source.unsupported("a document of type text"));
    }
    let mut text = String::new();
    for part in [block.optional_text("title")?, block.optional_text("context")?] {
        append(&mut text, part.unwrap_or_default());
    }
    append(&mut text, source.text("data")?);
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_billing_header_is_dropped() {
        let header =
            "x-anthropic-billing-header: cc_version=2.1.1.e51; cc_entrypoint=cli; cch=a51;";
        assert_eq!(without_billing_header(header), "");
        assert_eq!(without_billing_header(&format!("{header}\nSet a=1; go.")), "Set a=1; go.");
        assert_eq!(without_billing_header(" a=1; b"), " a=1; b");
    }
}
