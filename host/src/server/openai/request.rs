//! Reads the body of OpenAI's completion requests. A field that would change the answer is obeyed
//! or refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::Endpoint;
use super::response::{self, ResponseFormat};
use crate::chat::{ChatMessage, Conversation, Tool, ToolChoice};
use crate::server::api_error::ApiError;
use crate::server::completion::{Completion, Defaults, Parsed, Prompt, Task};
use crate::server::fields::{Fields, invalid};
use crate::server::settings::Settings;

/// The API's default for `/v1/completions`, whose models may never stop by themselves.
const DEFAULT_TEXT_TOKENS: usize = 16;

/// The fields whose keys must keep their order, or that have a structure of their own.
#[derive(Deserialize)]
struct Chat {
    messages: Vec<ChatMessage>,
    tools: Option<Vec<Tool>>,
    chat_template_kwargs: Option<BTreeMap<String, Value>>,
}

pub(super) fn parse(endpoint: Endpoint, body: &[u8], settings: &Settings) -> Parsed {
    let defaults = &settings.defaults;
    let fields = Fields::parse(body)?;
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    let (prompt, default_tokens) = match endpoint {
        Endpoint::Chat => (Prompt::Chat(conversation(&fields, body, defaults)?), usize::MAX),
        Endpoint::Text => (text_prompt(&fields)?, DEFAULT_TEXT_TOKENS),
    };
    let asked_tokens = fields.token_limit("max_completion_tokens")?;
    let asked_tokens = asked_tokens.or(fields.token_limit("max_tokens")?);
    let completion = Completion {
        sampling: fields.sampling(defaults.sampling)?,
        max_tokens: asked_tokens.or(defaults.max_tokens).unwrap_or(default_tokens),
        ignores_eos: fields.flag("ignore_eos")?,
        stops: fields.stops("stop")?,
        ..Completion::new(prompt, defaults)
    };
    let format = ResponseFormat {
        endpoint,
        is_streamed: fields.get("stream")? == Some(true),
        streams_usage: fields["stream_options"]["include_usage"] == true,
    };
    Ok(Task::Generate(completion, response::writer(format, &settings.model_name)))
}

fn text_prompt(fields: &Fields) -> Result<Prompt, ApiError> {
    let prompt = match &fields["prompt"] {
        Value::Array(list) if list.len() == 1 && !list[0].is_number() => &list[0],
        prompt => prompt,
    };
    match prompt.as_str() {
        Some(text) => Ok(Prompt::Text(text.to_owned())),
        None => Vec::deserialize(prompt)
            .map(Prompt::Tokens)
            .map_err(|_| invalid("prompt", "give one string, or one list of token ids")),
    }
}

fn conversation(
    fields: &Fields,
    body: &[u8],
    defaults: &Defaults,
) -> Result<Conversation, ApiError> {
    let chat: Chat =
        serde_json::from_slice(body).map_err(|error| ApiError::invalid(None, error))?;
    let tools = fields["tools"].as_array().into_iter().flatten();
    let names: Option<Vec<_>> = tools.map(|tool| tool["function"]["name"].as_str()).collect();
    let names = names.ok_or_else(|| invalid("tools", "each must be a function with a name"))?;

    let choice = &fields["tool_choice"];
    let required = |name: &str| ToolChoice::Function(name.to_owned());
    let tool_choice = match (choice.as_str(), choice["function"]["name"].as_str(), &names[..]) {
        _ if choice.is_null() => ToolChoice::Auto,
        (Some("auto"), ..) => ToolChoice::Auto,
        (Some("none"), ..) => ToolChoice::None,
        (Some("required"), _, [only]) => required(only),
        (Some("required"), _, [_, ..]) => ToolChoice::Required,
        (_, Some(name), _) if names.contains(&name) => required(name),
        _ => return Err(invalid("tool_choice", "give auto, none, required or one of `tools`")),
    };

    let mut variables = chat.chat_template_kwargs.unwrap_or_default();
    let effort: Option<&str> = fields.get("reasoning_effort")?;
    let level = effort.filter(|&effort| effort != "none");
    variables.extend(level.map(|level| ("reasoning_effort".to_owned(), level.into())));
    let in_template = ["enable_thinking", "thinking"].iter().find_map(|&key| variables.get(key));
    let thinking = [
        in_template.map(|it| *it == true),
        fields.get("enable_thinking")?,
        effort.map(|_| level.is_some()),
        defaults.thinking,
    ];
    let mut conversation = Conversation::new(chat.messages);
    conversation.tools = chat.tools.unwrap_or_default();
    conversation.tool_choice = tool_choice;
    conversation.one_call_at_most = fields.get("parallel_tool_calls")? == Some(false);
    conversation.thinking = thinking.into_iter().flatten().next();
    variables.iter().for_each(|(name, value)| conversation.set_variable(name, value));
    Ok(conversation)
}

const UNSUPPORTED: &[(&str, &str)] = &[
    ("n", "1"),
    ("best_of", "1"),
    ("echo", "false"),
    ("suffix", r#""""#),
    ("logprobs", "false"),
    ("logit_bias", "{}"),
    ("presence_penalty", "0"),
    ("frequency_penalty", "0"),
    ("repetition_penalty", "1"),
    ("min_p", "0"),
    ("response_format", r#"{"type": "text"}"#),
    ("functions", "[]"),
];
