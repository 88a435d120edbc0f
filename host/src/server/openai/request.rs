//! Reads the body of OpenAI's completion requests. A field that would change the answer is obeyed
//! or refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Endpoint;
use super::response::{self, ResponseFormat};
use crate::Sampling;
use crate::conversation::{ChatMessage, Conversation, Json, ToolChoice};
use crate::server::api_error::ApiError;
use crate::server::completion::{Completion, Defaults, Parsed, Prompt};
use crate::server::settings::Settings;

/// The API's default for `/v1/completions`, whose models may never stop by themselves.
const DEFAULT_TEXT_TOKENS: usize = 16;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;

/// The fields whose keys must keep their order, or that have a structure of their own.
#[derive(Deserialize)]
struct Chat {
    messages: Vec<ChatMessage>,
    tools: Option<Vec<Json>>,
    chat_template_kwargs: Option<BTreeMap<String, Json>>,
}

struct Fields(Value);

impl Fields {
    /// `null` is the same as no field.
    fn get<'a, T: Deserialize<'a>>(&'a self, name: &'static str) -> Result<Option<T>, ApiError> {
        Option::deserialize(&self.0[name]).map_err(|error| invalid(name, error))
    }
}

fn invalid(name: &'static str, cause: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(Some(name), format_args!("`{name}`: {cause}"))
}

pub(super) fn parse(endpoint: Endpoint, body: &[u8], settings: &Settings) -> Parsed {
    let defaults = &settings.defaults;
    let not_json =
        |error| ApiError::invalid(None, format_args!("the body is not a JSON object: {error}"));
    let fields = Fields(Value::Object(serde_json::from_slice(body).map_err(not_json)?));
    refuse_unsupported(&fields)?;
    let (prompt, default_tokens) = match endpoint {
        Endpoint::Chat => (Prompt::Chat(conversation(&fields, body, defaults)?), usize::MAX),
        Endpoint::Text => (text_prompt(&fields)?, DEFAULT_TEXT_TOKENS),
    };
    let asked_tokens = fields.get("max_completion_tokens")?.or(fields.get("max_tokens")?);
    let completion = Completion {
        prompt,
        sampling: sampling(&fields, defaults)?,
        max_tokens: asked_tokens.or(defaults.max_tokens).unwrap_or(default_tokens),
        ignores_eos: fields.get("ignore_eos")? == Some(true),
        stops: stops(&fields)?,
    };
    let format = ResponseFormat {
        endpoint,
        is_streamed: fields.get("stream")? == Some(true),
        streams_usage: fields.0["stream_options"]["include_usage"] == true,
    };
    Ok((completion, response::writer(format, &settings.model_name)))
}

fn sampling(fields: &Fields, defaults: &Defaults) -> Result<Sampling, ApiError> {
    let mut sampling = defaults.sampling;
    sampling = fields.get("temperature")?.map_or(sampling, |it| sampling.temperature(it));
    sampling = fields.get("top_p")?.map_or(sampling, |it| sampling.top_p(it));
    // Other servers take -1 for no limit.
    let top_k = fields.get::<i64>("top_k")?;
    sampling = top_k.map_or(sampling, |it| sampling.top_k(it.try_into().unwrap_or(0)));
    Ok(fields.get::<i128>("seed")?.map_or(sampling, |it| sampling.seed(it as u64)))
}

fn text_prompt(fields: &Fields) -> Result<Prompt, ApiError> {
    let prompt = match &fields.0["prompt"] {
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
    let tools = fields.0["tools"].as_array().into_iter().flatten();
    let names: Option<Vec<_>> = tools.map(|tool| tool["function"]["name"].as_str()).collect();
    let names = names.ok_or_else(|| invalid("tools", "each must be a function with a name"))?;

    let choice = &fields.0["tool_choice"];
    let required = |name: &str| ToolChoice::Required(Some(name.to_owned()));
    let tool_choice = match (choice.as_str(), choice["function"]["name"].as_str(), &names[..]) {
        _ if choice.is_null() => ToolChoice::Auto,
        (Some("auto" | "none"), ..) => ToolChoice::Auto,
        (Some("required"), _, [only]) => required(only),
        (Some("required"), _, [_, ..]) => ToolChoice::Required(None),
        (_, Some(name), _) if names.contains(&name) => required(name),
        _ => return Err(invalid("tool_choice", "give auto, none, required or one of `tools`")),
    };

    let mut variables = chat.chat_template_kwargs.unwrap_or_default();
    let effort: Option<&str> = fields.get("reasoning_effort")?;
    let level = effort.filter(|&effort| effort != "none");
    variables.extend(level.map(|level| ("reasoning_effort".to_owned(), level.into())));
    let in_template = ["enable_thinking", "thinking"].iter().find_map(|&key| variables.get(key));
    let thinking = [
        in_template.map(Json::is_true),
        fields.get("enable_thinking")?,
        effort.map(|_| level.is_some()),
        defaults.thinking,
    ];
    Ok(Conversation {
        messages: chat.messages,
        tools: chat.tools.filter(|_| choice != "none").unwrap_or_default(),
        tool_choice,
        one_call_at_most: fields.get("parallel_tool_calls")? == Some(false),
        thinking: thinking.into_iter().flatten().next(),
        variables,
    })
}

fn stops(fields: &Fields) -> Result<Vec<String>, ApiError> {
    let stops = match fields.0["stop"].as_str() {
        Some(stop) => vec![stop.to_owned()],
        None => fields.get("stop")?.unwrap_or_default(),
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(invalid(
            "stop",
            format_args!("give at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes"),
        ));
    }
    Ok(stops)
}

/// Clients often send these fields with the value that asks for nothing.
fn refuse_unsupported(fields: &Fields) -> Result<(), ApiError> {
    let neutral = [
        ("n", json!(1)),
        ("best_of", json!(1)),
        ("echo", json!(false)),
        ("suffix", json!("")),
        ("logprobs", json!(false)),
        ("logit_bias", json!({})),
        ("presence_penalty", json!(0)),
        ("frequency_penalty", json!(0)),
        ("repetition_penalty", json!(1)),
        ("min_p", json!(0)),
        ("response_format", json!({"type": "text"})),
        ("functions", json!([])),
    ];
    for (name, neutral) in neutral {
        let given = &fields.0[name];
        let is_same_number = given.is_number() && given.as_f64() == neutral.as_f64();
        if !(given.is_null() || *given == neutral || is_same_number) {
            return Err(invalid(
                name,
                format_args!("it is not supported; leave it out, or give {neutral}"),
            ));
        }
    }
    Ok(())
}
