//! Parses and tokenizes the body of a completion request into the scheduler's [`Request`]. A field
//! that would change the answer is obeyed or refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::api_error::ApiError;
use crate::Sampling;
use crate::conversation::{ChatCodec, ChatMessage, Conversation, Json, ReplyParser, ToolChoice};
use crate::scheduler::{ModelLimits, Request};

/// The API's default for `/v1/completions`, whose models may never stop by themselves.
const DEFAULT_TEXT_TOKENS: usize = 16;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Text,
}

/// For the fields that a request leaves out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Defaults {
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    pub thinking: Option<bool>,
}

/// How the answer is to be written.
#[derive(Clone, Copy, Debug)]
pub(super) struct ResponseFormat {
    pub endpoint: Endpoint,
    pub is_streamed: bool,
    pub streams_usage: bool,
}

pub(super) struct Prepared {
    pub request: Request,
    pub reply: ReplyParser,
    pub format: ResponseFormat,
}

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

pub(super) struct RequestParser {
    pub codec: ChatCodec,
    pub limits: ModelLimits,
    pub defaults: Defaults,
}

impl RequestParser {
    pub fn parse(&self, endpoint: Endpoint, body: &[u8]) -> Result<Prepared, ApiError> {
        let not_json =
            |error| ApiError::invalid(None, format_args!("the body is not a JSON object: {error}"));
        let fields = Fields(Value::Object(serde_json::from_slice(body).map_err(not_json)?));
        refuse_unsupported(&fields)?;
        let (prompt, reply) = match endpoint {
            Endpoint::Chat => {
                let conversation = self.conversation(&fields, body)?;
                self.codec.encode(&conversation).map_err(ApiError::refused)?
            }
            Endpoint::Text => (self.text_prompt(&fields)?, self.codec.raw_reply()),
        };

        let asked = fields.get("max_completion_tokens")?.or(fields.get("max_tokens")?);
        let default = if endpoint == Endpoint::Text { DEFAULT_TEXT_TOKENS } else { usize::MAX };
        let ignores_eos = fields.get("ignore_eos")? == Some(true);
        let request = Request {
            prompt,
            sampling: self.sampling(&fields)?,
            stop_tokens: if ignores_eos { Vec::new() } else { self.codec.stop_tokens.clone() },
            max_tokens: asked.or(self.defaults.max_tokens).unwrap_or(default),
        };
        request.check(self.limits).map_err(ApiError::refused)?;
        let format = ResponseFormat {
            endpoint,
            is_streamed: fields.get("stream")? == Some(true),
            streams_usage: fields.0["stream_options"]["include_usage"] == true,
        };
        Ok(Prepared { request, reply: reply.stop_at(stops(&fields)?), format })
    }

    fn sampling(&self, fields: &Fields) -> Result<Sampling, ApiError> {
        let mut sampling = self.defaults.sampling;
        sampling = fields.get("temperature")?.map_or(sampling, |it| sampling.temperature(it));
        sampling = fields.get("top_p")?.map_or(sampling, |it| sampling.top_p(it));
        // Other servers take -1 for no limit.
        let top_k = fields.get::<i64>("top_k")?;
        sampling = top_k.map_or(sampling, |it| sampling.top_k(it.try_into().unwrap_or(0)));
        Ok(fields.get::<i128>("seed")?.map_or(sampling, |it| sampling.seed(it as u64)))
    }

    fn text_prompt(&self, fields: &Fields) -> Result<Vec<u32>, ApiError> {
        let prompt = match &fields.0["prompt"] {
            Value::Array(list) if list.len() == 1 && !list[0].is_number() => &list[0],
            prompt => prompt,
        };
        match prompt.as_str() {
            Some(text) => self.codec.encode_raw(text).map_err(ApiError::refused),
            None => Vec::deserialize(prompt)
                .map_err(|_| invalid("prompt", "give one string, or one list of token ids")),
        }
    }

    fn conversation(&self, fields: &Fields, body: &[u8]) -> Result<Conversation, ApiError> {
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
        let in_template =
            ["enable_thinking", "thinking"].iter().find_map(|&key| variables.get(key));
        let thinking = [
            in_template.map(Json::is_true),
            fields.get("enable_thinking")?,
            effort.map(|_| level.is_some()),
            self.defaults.thinking,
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
