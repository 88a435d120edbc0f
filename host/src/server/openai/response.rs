//! Writes the choices as OpenAI's objects: one completion, or a stream of chunks.
//!
//! A completion is written piece by piece too, so it holds one choice's text at a time.

use std::collections::BTreeMap;
use std::mem::take;

use serde_json::{Value, json};

use super::Endpoint;
use super::logprobs::LogprobsWriter;
use super::offsets::Offsets;
use crate::chat::{ReplyDelta, ToolCall};
use crate::server::api_error::ApiError;
use crate::server::completion::{ResponseWriter, random_id, write_json};
use crate::server::encoded::EncodedPrompt;
use crate::server::events::Outcome;
use crate::server::shared::unix_seconds;
use crate::{Token, TokenKind, Vocabulary};

/// Logprobs go out with the next delta, or in a chunk of their own once they are this long.
const MAX_PENDING_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct ResponseFormat {
    pub endpoint: Endpoint,
    pub is_streamed: bool,
    pub streams_usage: bool,
    pub has_logprobs: bool,
    pub echoes: bool,
}

pub(super) struct Writer {
    format: ResponseFormat,
    /// The start of every object, up to its first choice.
    envelope: Vec<u8>,
    open: BTreeMap<usize, Choice>,
}

#[derive(Default)]
struct Choice {
    logprobs: Option<LogprobsWriter>,
    /// In a stream, the logprobs that wait for a chunk.
    pending: Vec<u8>,
    call_count: usize,
    /// The message so far, which a stream does not keep.
    content: String,
    reasoning: String,
    calls: Vec<Value>,
}

impl Writer {
    pub fn new(format: ResponseFormat, model: &str) -> Self {
        let (prefix, object) = match format.endpoint {
            Endpoint::Chat if format.is_streamed => ("chatcmpl", "chat.completion.chunk"),
            Endpoint::Chat => ("chatcmpl", "chat.completion"),
            Endpoint::Text => ("cmpl", "text_completion"),
        };
        let envelope = format!(
            r#"{{"id":"{prefix}-{:016x}","object":"{object}","created":{},"model":{},"choices":["#,
            random_id(),
            unix_seconds(),
            json!(model),
        );
        Self { format, envelope: envelope.into(), open: BTreeMap::new() }
    }

    fn choice(&mut self, index: usize) -> &mut Choice {
        self.open.entry(index).or_default()
    }

    fn write_chunk(
        &mut self,
        index: usize,
        delta: Value,
        reason: Option<&str>,
        body: &mut Vec<u8>,
    ) {
        body.extend(b"data: ");
        body.extend(&self.envelope);
        write_choice_start(index, body);
        let Choice { logprobs, pending, .. } = self.choice(index);
        match logprobs.as_mut().filter(|logprobs| !logprobs.is_empty()) {
            Some(logprobs) => {
                logprobs.open(body);
                body.append(pending);
                logprobs.close(body);
            }
            None => body.extend(b"null"),
        }
        self.write_choice_end(&delta, reason, body);
        body.extend(if self.format.streams_usage { r#"],"usage":null}"# } else { "]}" }.bytes());
        body.extend(b"\n\n");
    }

    fn write_choice_end(&self, message: &Value, reason: Option<&str>, body: &mut Vec<u8>) {
        let no_text = json!("");
        let (key, value) = match self.format.endpoint {
            Endpoint::Text => ("text", message.get("content").unwrap_or(&no_text)),
            Endpoint::Chat if self.format.is_streamed => ("delta", message),
            Endpoint::Chat => ("message", message),
        };
        body.extend(format!(r#","finish_reason":{},"{key}":"#, json!(reason)).bytes());
        write_json(body, value);
        body.push(b'}');
    }
}

impl ResponseWriter for Writer {
    fn is_streamed(&self) -> bool {
        self.format.is_streamed
    }

    fn begin_choice(
        &mut self,
        index: usize,
        prompt: &EncodedPrompt,
        vocabulary: &Vocabulary,
        body: &mut Vec<u8>,
    ) {
        let ResponseFormat { endpoint, is_streamed, has_logprobs, echoes, .. } = self.format;
        let echo = if echoes { prompt.echo(vocabulary) } else { "".into() };
        let logprobs = has_logprobs.then(|| {
            let offsets = Offsets::new(vocabulary.clone(), echo.clone());
            LogprobsWriter::new(endpoint, vocabulary.clone(), offsets)
        });
        let mut choice = Choice { logprobs, ..Choice::default() };
        if !is_streamed {
            body.extend(if index == 0 { &self.envelope[..] } else { b"," });
            write_choice_start(index, body);
            match &choice.logprobs {
                Some(logprobs) => logprobs.open(body),
                None => body.extend(b"null"),
            }
            choice.content += &echo;
        }
        if let Some(logprobs) = choice.logprobs.as_mut().filter(|_| echoes) {
            let entries = if is_streamed { &mut choice.pending } else { &mut *body };
            logprobs.push_first(prompt.tokens[0], entries);
        }
        self.open.insert(index, choice);
        if is_streamed && (endpoint == Endpoint::Chat || echoes) {
            self.write_chunk(index, json!({"role": "assistant", "content": *echo}), None, body);
        }
    }

    fn logprobs(&mut self, index: usize, token: &Token, body: &mut Vec<u8>) {
        let ResponseFormat { is_streamed, echoes, .. } = self.format;
        // Those who score with `max_tokens: 1` drop the last entry, even if it is a stop token.
        if token.kind == TokenKind::Stop && !echoes {
            return;
        }
        let Choice { logprobs: Some(logprobs), pending, .. } = self.choice(index) else { return };
        logprobs.push(token, if is_streamed { &mut *pending } else { &mut *body });
        if pending.len() > MAX_PENDING_BYTES {
            self.write_chunk(index, json!({}), None, body);
        }
    }

    fn delta(&mut self, index: usize, delta: ReplyDelta, body: &mut Vec<u8>) {
        let is_streamed = self.format.is_streamed;
        let choice = self.choice(index);
        if !is_streamed {
            return choice.keep(delta);
        }
        let delta = match delta {
            ReplyDelta::Content(text) => json!({"content": text}),
            ReplyDelta::Reasoning(text) => json!({"reasoning_content": text}),
            ReplyDelta::ToolCall(call) => json!({"tool_calls": [choice.tool_call(call)]}),
            _ => return,
        };
        self.write_chunk(index, delta, None, body);
    }

    fn end_choice(&mut self, index: usize, outcome: &Outcome, body: &mut Vec<u8>) {
        let reason = match self.choice(index).call_count {
            _ if outcome.is_truncated => "length",
            0 => "stop",
            _ => "tool_calls",
        };
        if self.format.is_streamed {
            self.write_chunk(index, json!({}), Some(reason), body);
        } else {
            let mut choice = take(self.choice(index));
            choice.logprobs.iter_mut().for_each(|logprobs| logprobs.close(body));
            self.write_choice_end(&choice.into_message(), Some(reason), body);
        }
        self.open.remove(&index);
    }

    fn finish(&mut self, outcome: &Outcome, body: &mut Vec<u8>) {
        if !self.format.is_streamed {
            return write_usage(outcome, body);
        }
        if self.format.streams_usage {
            body.extend(b"data: ");
            body.extend(&self.envelope);
            write_usage(outcome, body);
            body.extend(b"\n\n");
        }
        body.extend(b"data: [DONE]\n\n");
    }

    fn fail(&mut self, error: &ApiError, body: &mut Vec<u8>) {
        body.extend(b"data: ");
        write_json(body, &super::error(error));
        body.extend(b"\n\n");
    }
}

impl Choice {
    fn keep(&mut self, delta: ReplyDelta) {
        match delta {
            ReplyDelta::Content(text) => self.content += &text,
            ReplyDelta::Reasoning(text) => self.reasoning += &text,
            ReplyDelta::ToolCall(call) => {
                let call = self.tool_call(call);
                self.calls.push(call);
            }
            _ => {}
        }
    }

    fn tool_call(&mut self, ToolCall { id, name, arguments, .. }: ToolCall) -> Value {
        self.call_count += 1;
        let function = json!({"name": name, "arguments": arguments});
        json!({"index": self.call_count - 1, "id": id, "type": "function", "function": function})
    }

    /// It moves the text and never copies it, since that may be long.
    fn into_message(self) -> Value {
        let mut message = json!({"role": "assistant", "content": null, "refusal": null});
        if self.calls.is_empty() || !self.content.is_empty() {
            message["content"] = self.content.into();
        }
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.into();
        }
        message
    }
}

fn write_choice_start(index: usize, body: &mut Vec<u8>) {
    body.extend(format!(r#"{{"index":{index},"logprobs":"#).bytes());
}

/// Ends an object, after its last choice.
fn write_usage(outcome: &Outcome, body: &mut Vec<u8>) {
    let usage = json!({
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": outcome.completion_tokens,
        "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": outcome.cached_tokens},
    });
    body.extend(format!(r#"],"usage":{usage}}}"#).bytes());
}
