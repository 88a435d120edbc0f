//! Writes an answer as OpenAI's objects: one completion, or a stream of chunks.

use std::mem::take;

use serde_json::{Value, json};

use super::Endpoint;
use crate::chat::{ReplyDelta, ToolCall};
use crate::server::api_error::ApiError;
use crate::server::completion::{ResponseWriter, random_id, write_json};
use crate::server::events::Outcome;
use crate::server::shared::unix_seconds;

#[derive(Clone, Copy, Debug)]
pub(super) struct ResponseFormat {
    pub endpoint: Endpoint,
    pub is_streamed: bool,
    pub streams_usage: bool,
}

pub(super) fn writer(format: ResponseFormat, model: &str) -> Box<dyn ResponseWriter> {
    let objects = Objects::new(format, model);
    match format.is_streamed {
        true => Box::new(StreamWriter(objects)),
        false => Box::new(WholeWriter {
            objects,
            content: String::new(),
            reasoning: String::new(),
            calls: Vec::new(),
        }),
    }
}

struct StreamWriter(Objects);

impl ResponseWriter for StreamWriter {
    fn is_streamed(&self) -> bool {
        true
    }

    fn begin(&mut self, _: usize, body: &mut Vec<u8>) {
        if self.0.format.endpoint == Endpoint::Chat {
            write_event(body, &self.0.object(json!({"role": "assistant", "content": ""}), None));
        }
    }

    fn delta(&mut self, _: usize, delta: ReplyDelta, body: &mut Vec<u8>) {
        let delta = match delta {
            ReplyDelta::Content(text) => json!({"content": text}),
            ReplyDelta::Reasoning(text) => json!({"reasoning_content": text}),
            ReplyDelta::ToolCall(call) => json!({"tool_calls": [self.0.tool_call(&call)]}),
        };
        write_event(body, &self.0.object(delta, None));
    }

    fn finish(&mut self, outcome: &Outcome, body: &mut Vec<u8>) {
        write_event(body, &self.0.object(json!({}), Some(outcome)));
        if self.0.format.streams_usage {
            let mut chunk = self.0.envelope.clone();
            chunk["choices"] = json!([]);
            chunk["usage"] = usage(outcome);
            write_event(body, &chunk);
        }
        body.extend(b"data: [DONE]\n\n");
    }

    fn fail(&mut self, error: &ApiError, body: &mut Vec<u8>) {
        write_event(body, &super::error(error));
    }
}

/// It moves the answer's text and never copies it, since that may be long.
struct WholeWriter {
    objects: Objects,
    content: String,
    reasoning: String,
    calls: Vec<Value>,
}

impl ResponseWriter for WholeWriter {
    fn is_streamed(&self) -> bool {
        false
    }

    fn delta(&mut self, _: usize, delta: ReplyDelta, _: &mut Vec<u8>) {
        match delta {
            ReplyDelta::Content(text) => self.content += &text,
            ReplyDelta::Reasoning(text) => self.reasoning += &text,
            ReplyDelta::ToolCall(call) => self.calls.push(self.objects.tool_call(&call)),
        }
    }

    fn finish(&mut self, outcome: &Outcome, body: &mut Vec<u8>) {
        let mut message = json!({"role": "assistant", "content": null, "refusal": null});
        if self.calls.is_empty() || !self.content.is_empty() {
            message["content"] = take(&mut self.content).into();
        }
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = take(&mut self.reasoning).into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = take(&mut self.calls).into();
        }
        let mut object = self.objects.object(message, Some(outcome));
        object["usage"] = usage(outcome);
        write_json(body, &object);
    }
}

/// Makes the objects of one answer.
struct Objects {
    format: ResponseFormat,
    /// The fields that every object has.
    envelope: Value,
    calls: usize,
}

impl Objects {
    fn new(format: ResponseFormat, model: &str) -> Self {
        let (prefix, object) = match format.endpoint {
            Endpoint::Chat if format.is_streamed => ("chatcmpl", "chat.completion.chunk"),
            Endpoint::Chat => ("chatcmpl", "chat.completion"),
            Endpoint::Text => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{:016x}", random_id());
        let mut envelope =
            json!({"id": id, "object": object, "created": unix_seconds(), "model": model});
        if format.streams_usage {
            envelope["usage"] = Value::Null;
        }
        Self { format, envelope, calls: 0 }
    }

    fn tool_call(&mut self, call: &ToolCall) -> Value {
        self.calls += 1;
        let function = json!({"name": call.name, "arguments": call.arguments});
        json!({"index": self.calls - 1, "id": call.id, "type": "function", "function": function})
    }

    fn object(&self, mut message: Value, outcome: Option<&Outcome>) -> Value {
        let reason = outcome.map(|outcome| match self.calls {
            _ if outcome.is_truncated => "length",
            0 => "stop",
            _ => "tool_calls",
        });
        let mut choice = json!({"index": 0, "logprobs": null, "finish_reason": reason});
        match self.format.endpoint {
            Endpoint::Text if message["content"].is_string() => {
                choice["text"] = message["content"].take()
            }
            Endpoint::Text => choice["text"] = "".into(),
            Endpoint::Chat if self.format.is_streamed => choice["delta"] = message,
            Endpoint::Chat => choice["message"] = message,
        }
        let mut object = self.envelope.clone();
        object["choices"] = vec![choice].into();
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

fn write_event(body: &mut Vec<u8>, data: &Value) {
    body.extend(b"data: ");
    write_json(body, data);
    body.extend(b"\n\n");
}
