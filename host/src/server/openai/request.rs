//! Reads the body of OpenAI's completion requests, with the fields that llama.cpp's server and
//! vLLM's add. A field that would change the answer is obeyed or refused.

use serde::Deserialize;
use serde_json::Value;

use super::response::{ResponseFormat, Writer};
use super::{Endpoint, chat, format, unsupported};
use crate::server::api_error::ApiError;
use crate::server::completion::{Biased, Completion, Parsed, Prompt, Task};
use crate::server::fields::{Fields, invalid};
use crate::server::settings::Settings;

/// The API's default for `/v1/completions`, whose models may never stop by themselves.
const DEFAULT_TEXT_TOKENS: usize = 16;
const TOKEN_LIMITS: [&str; 3] = ["n_predict", "max_completion_tokens", "max_tokens"];
const MAX_CHOICES: usize = 128;
const MAX_PROMPTS: usize = 2048;
const MAX_TOP_LOGPROBS: usize = 20;

pub(super) fn parse(endpoint: Endpoint, body: &[u8], settings: &Settings) -> Parsed {
    let defaults = &settings.defaults;
    let fields = Fields::parse(body)?;
    fields.refuse_unless_neutral(unsupported::EVERYWHERE)?;
    let (grammar_field, mut grammar) = format::read(&fields)?.unzip();
    let (prompts, default_tokens) = match endpoint {
        Endpoint::Chat => {
            fields.refuse_unless_neutral(unsupported::IN_A_CHAT)?;
            let mut conversation = chat::conversation(&fields, defaults)?;
            conversation.format = grammar.take();
            (vec![Prompt::Chat(conversation)], usize::MAX)
        }
        Endpoint::Text => {
            fields.refuse_unless_neutral(unsupported::IN_A_TEXT)?;
            (text_prompts(&fields["prompt"])?, DEFAULT_TEXT_TOKENS)
        }
    };
    let completion = Completion {
        prompts,
        choices: choices(&fields)?,
        sampling: fields.sampling(defaults.sampling)?,
        max_tokens: fields.max_tokens(&TOKEN_LIMITS, defaults)?.unwrap_or(default_tokens),
        ignores_eos: fields.flag("ignore_eos")?,
        stop_tokens: fields.get("stop_token_ids")?.unwrap_or_default(),
        stops: fields.stops("stop")?,
        logit_bias: logit_bias(&fields["logit_bias"])?,
        logprobs: logprobs(endpoint, &fields)?,
        echoes: fields.flag("echo")?,
        grammar,
        grammar_field,
        thinking_budget: match endpoint {
            Endpoint::Chat => chat::thinking_budget(&fields)?,
            Endpoint::Text => None,
        },
    };
    let format = ResponseFormat {
        endpoint,
        is_streamed: fields.flag("stream")?,
        streams_usage: fields["stream_options"]["include_usage"] == true,
        has_logprobs: completion.logprobs.is_some(),
        echoes: completion.echoes,
    };
    Ok(Task::Generate(completion, Box::new(Writer::new(format, &settings.model_name))))
}

fn text_prompts(prompt: &Value) -> Result<Vec<Prompt>, ApiError> {
    let list = match prompt.as_array() {
        Some(list) if list.first().is_some_and(|first| !first.is_number()) => list,
        _ => std::slice::from_ref(prompt),
    };
    if list.len() > MAX_PROMPTS {
        return Err(invalid("prompt", format_args!("give at most {MAX_PROMPTS} prompts")));
    }
    let read = |prompt: &Value| match prompt.as_str() {
        Some(text) => Ok(Prompt::Text(text.to_owned())),
        None => Vec::deserialize(prompt).map(Prompt::Tokens).map_err(|_| {
            invalid("prompt", "give a string or a list of token ids, or a list of those")
        }),
    };
    list.iter().map(read).collect()
}

fn choices(fields: &Fields) -> Result<usize, ApiError> {
    let count = |name| fields.count(name, 1..=MAX_CHOICES);
    let choices = count("n_cmpl")?.or(count("n")?).unwrap_or(1);
    // Clients send a `best_of` of 1 by default, whatever `n` is.
    match count("best_of")? {
        Some(best_of) if best_of > choices => {
            Err(invalid("best_of", "it is not supported; leave it out, or give the value of `n`"))
        }
        _ => Ok(choices),
    }
}

/// The number of alternatives for each token, if there are logprobs.
fn logprobs(endpoint: Endpoint, fields: &Fields) -> Result<Option<usize>, ApiError> {
    let count = |name| fields.count(name, 0..=MAX_TOP_LOGPROBS);
    let top = count("top_logprobs")?;
    if endpoint == Endpoint::Text && fields["logprobs"].is_number() {
        return Ok(count("logprobs")?.max(top));
    }
    match (fields.flag("logprobs")?, top.unwrap_or(0)) {
        (true, top) => Ok(Some(top)),
        (false, 0) => Ok(None),
        (false, _) => Err(invalid("top_logprobs", "it needs `logprobs` to be true")),
    }
}

/// OpenAI's form is `{"ID": bias}`. llama.cpp's also has pairs, texts for ids, and `false` for a ban.
fn logit_bias(given: &Value) -> Result<Vec<(Biased, f32)>, ApiError> {
    let bias = |bias: &Value| match bias {
        Value::Bool(false) => Some(f32::NEG_INFINITY),
        _ => bias.as_f64().map(|bias| bias as f32).filter(|bias| bias.is_finite()),
    };
    let of_key = |(key, value): (&String, &Value)| {
        let biased = match key.parse::<i128>() {
            Ok(id) => Biased::Token(id.try_into().ok()?),
            Err(_) => Biased::Text(key.clone()),
        };
        Some((biased, bias(value)?))
    };
    let of_pair = |pair: &Value| match &pair.as_array()?[..] {
        [Value::String(text), value] => Some((Biased::Text(text.clone()), bias(value)?)),
        [id, value] => Some((Biased::Token(u32::deserialize(id).ok()?), bias(value)?)),
        _ => None,
    };
    let entries = match given {
        Value::Null => Some(Vec::new()),
        Value::Object(entries) => entries.iter().map(of_key).collect(),
        Value::Array(pairs) => pairs.iter().map(of_pair).collect(),
        _ => None,
    };
    let advice = "give each token id or text a number, or false to ban it";
    entries.ok_or_else(|| invalid("logit_bias", advice))
}
