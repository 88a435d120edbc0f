//! Reads the body of a Responses request. A field that would change the answer is obeyed or refused.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::input;
use super::response::Writer;
use super::tools::Toolbox;
use crate::Grammar;
use crate::chat::Conversation;
use crate::server::api_error::ApiError;
use crate::server::completion::{Completion, Defaults, Parsed, Prompt, Task, random_id};
use crate::server::fields::{Fields, invalid};
use crate::server::object::Object;
use crate::server::settings::Settings;
use crate::server::shared::unix_seconds;
use crate::server::{openai, reasoning};

/// They name something that a server has stored.
const STATEFUL: [&str; 3] = ["previous_response_id", "conversation", "prompt"];
const UNSUPPORTED: &[(&str, &str)] = &[
    ("background", "false"),
    ("truncation", r#""disabled""#),
    ("context_management", "[]"),
    ("max_tokens", "null"),
    ("messages", "null"),
];
/// The API's limits on `metadata`, which every response object repeats.
const MAX_METADATA_PAIRS: usize = 16;
const MAX_METADATA_BYTES: usize = 16 << 10;

pub(super) fn parse(body: &[u8], settings: &Settings) -> Parsed {
    let defaults = &settings.defaults;
    let fields = Fields::parse(body)?;
    let (conversation, toolbox) = conversation(&fields, defaults)?;
    let included = fields.get::<Vec<&str>>("include")?.unwrap_or_default();
    if included.contains(&"message.output_text.logprobs") {
        return Err(invalid("include", "only /v1/chat/completions gives logprobs"));
    }
    let envelope = envelope(&fields, &conversation, &toolbox, &settings.model_name)?;
    let grammar_field = Some(if conversation.format.is_some() { "text" } else { "tools" });
    let base = Completion::new(Prompt::Chat(conversation), defaults);
    let completion = Completion {
        sampling: fields.sampling(defaults.sampling)?,
        max_tokens: fields.max_tokens(&["max_output_tokens"], defaults)?.unwrap_or(base.max_tokens),
        grammar_field,
        ..base
    };
    let writer = Writer::new(envelope, toolbox, fields.flag("stream")?);
    Ok(Task::Generate(completion, Box::new(writer)))
}

pub(super) fn parse_count(body: &[u8], settings: &Settings) -> Parsed {
    let (conversation, _) = conversation(&Fields::parse(body)?, &settings.defaults)?;
    let respond = |tokens| json!({"object": "response.input_tokens", "input_tokens": tokens});
    Ok(Task::Count(Prompt::Chat(conversation), respond))
}

fn conversation(fields: &Fields, defaults: &Defaults) -> Result<(Conversation, Toolbox), ApiError> {
    if let Some(name) = STATEFUL.into_iter().find(|name| !fields[name].is_null()) {
        return Err(invalid(
            name,
            "this server stores nothing; send the whole conversation in `input`",
        ));
    }
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    openai::refuse_own_fields(fields)?;
    let input = input::read(fields)?;
    let mut conversation = Conversation::new(input.messages);
    let toolbox = Toolbox::offer(fields, input.tools, &mut conversation)?;
    conversation.one_call_at_most = fields.get("parallel_tool_calls")? == Some(false);

    let text = Object::of(fields, "text")?;
    let format = text.object("format")?;
    conversation.format = match format.kind() {
        _ if format.is_absent() => None,
        Some("text") => None,
        Some("json_object") => Some(Grammar::json_object()),
        Some("json_schema") => Some(Grammar::json_schema(&format.json("schema")?)),
        _ => return Err(format.unsupported("text, json_object or json_schema")),
    };
    if let Some(verbosity) = text.optional_text("verbosity")? {
        conversation.set_variable("verbosity", &verbosity);
    }

    let settings = Object::of(fields, "reasoning")?;
    if settings.optional_text("mode")?.is_some_and(|mode| mode != "standard") {
        return Err(settings.needs("mode", "standard"));
    }
    let by_effort = reasoning::set_effort(&mut conversation, reasoning::effort(settings)?);
    let asked = reasoning::set_variables(fields, &mut conversation)?.or(by_effort);
    conversation.thinking = asked.or(defaults.thinking);
    Ok((conversation, toolbox))
}

/// The fields that a response object has from its start. It repeats nothing long of the request.
fn envelope(
    fields: &Fields,
    conversation: &Conversation,
    toolbox: &Toolbox,
    model: &str,
) -> Result<Value, ApiError> {
    let metadata = fields.get::<BTreeMap<&str, &str>>("metadata")?.unwrap_or_default();
    let bytes: usize = metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
    if metadata.len() > MAX_METADATA_PAIRS || bytes > MAX_METADATA_BYTES {
        let advice = format_args!(
            "give at most {MAX_METADATA_PAIRS} pairs, of {MAX_METADATA_BYTES} bytes in all"
        );
        return Err(invalid("metadata", advice));
    }
    Ok(json!({
        "id": format!("resp_{:016x}", random_id()),
        "object": "response",
        "created_at": unix_seconds(),
        "model": model,
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "output": [],
        "usage": null,
        "store": false,
        "metadata": metadata,
        "temperature": fields["temperature"].as_f64(),
        "top_p": fields["top_p"].as_f64(),
        "max_output_tokens": fields.integer("max_output_tokens")?,
        "parallel_tool_calls": !conversation.one_call_at_most,
        "tool_choice": toolbox.choice_json(&conversation.tool_choice),
        "tools": toolbox.list_json(),
    }))
}
