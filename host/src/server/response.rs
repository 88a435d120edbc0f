//! Writes an answer as OpenAI's objects: one completion, or a stream of chunks.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use serde_json::{Value, json};

use super::request::{Endpoint, ResponseFormat};
use super::submission::Outcome;
use crate::conversation::ReplyDelta;

/// Seconds since 1970.
pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

pub(super) struct Response {
    format: ResponseFormat,
    /// The fields that every object has.
    envelope: Value,
    calls: usize,
}

impl Response {
    pub fn new(format: ResponseFormat, model: &str) -> Self {
        let (prefix, object) = match format.endpoint {
            Endpoint::Chat if format.is_streamed => ("chatcmpl", "chat.completion.chunk"),
            Endpoint::Chat => ("chatcmpl", "chat.completion"),
            Endpoint::Text => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{:016x}", random());
        let mut envelope = json!({"id": id, "object": object, "created": now(), "model": model});
        if format.streams_usage {
            envelope["usage"] = Value::Null;
        }
        Self { format, envelope, calls: 0 }
    }

    pub fn opening(&self) -> Option<Value> {
        let role = json!({"role": "assistant", "content": ""});
        (self.format.endpoint == Endpoint::Chat).then(|| self.object(role, None))
    }

    pub fn chunk(&mut self, delta: ReplyDelta) -> Value {
        let delta = self.delta(delta);
        self.object(delta, None)
    }

    pub fn closing(&self, outcome: &Outcome) -> Vec<Value> {
        let mut usage_chunk = self.envelope.clone();
        usage_chunk["choices"] = json!([]);
        usage_chunk["usage"] = usage(outcome);
        let last = self.object(json!({}), Some(outcome));
        [last].into_iter().chain(self.format.streams_usage.then_some(usage_chunk)).collect()
    }

    pub fn whole(mut self, deltas: Vec<ReplyDelta>, outcome: &Outcome) -> Value {
        let mut content = String::new();
        let mut reasoning = String::new();
        let mut calls = Vec::new();
        for delta in deltas {
            match delta {
                ReplyDelta::Content(text) => content += &text,
                ReplyDelta::Reasoning(text) => reasoning += &text,
                call => calls.push(self.delta(call)["tool_calls"][0].take()),
            }
        }
        let content = (calls.is_empty() || !content.is_empty()).then_some(content);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let mut object = self.object(message, Some(outcome));
        object["usage"] = usage(outcome);
        object
    }

    fn delta(&mut self, delta: ReplyDelta) -> Value {
        match delta {
            ReplyDelta::Content(text) => json!({"content": text}),
            ReplyDelta::Reasoning(text) => json!({"reasoning_content": text}),
            ReplyDelta::ToolCall(call) => {
                self.calls += 1;
                // Mistral's template takes only ids of nine letters and digits.
                let id = format!("{:09x}", random() >> 28);
                let function = json!({"name": call.name, "arguments": call.arguments()});
                json!({"tool_calls": [{"index": self.calls - 1, "id": id, "type": "function", "function": function}]})
            }
        }
    }

    fn object(&self, message: Value, outcome: Option<&Outcome>) -> Value {
        let reason = outcome.map(|outcome| match self.calls {
            _ if outcome.is_truncated => "length",
            0 => "stop",
            _ => "tool_calls",
        });
        let mut choice = json!({"index": 0, "logprobs": null, "finish_reason": reason});
        match self.format.endpoint {
            Endpoint::Text => choice["text"] = message["content"].as_str().unwrap_or("").into(),
            Endpoint::Chat if self.format.is_streamed => choice["delta"] = message,
            Endpoint::Chat => choice["message"] = message,
        }
        let mut object = self.envelope.clone();
        object["choices"] = json!([choice]);
        object
    }
}

fn usage(outcome: &Outcome) -> Value {
    json!({
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": outcome.completion_tokens,
        "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": outcome.cached_tokens},
    })
}
