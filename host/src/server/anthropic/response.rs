//! Writes an answer as a message of content blocks: whole, or as the events that build it.

use std::mem::{discriminant, take};

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::chat::{ReplyDelta, ToolCall};
use crate::server::api_error::ApiError;
use crate::server::completion::{ResponseWriter, random_id, write_json, write_named_event};
use crate::server::events::Outcome;

/// Clients keep only thinking that has a signature. The server reads the text, and checks none.
const SIGNATURE: &str = "unsigned";

enum Block {
    Text(String),
    Thinking(String),
    ToolUse(ToolCall),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum BlockJson<'a> {
    Text { text: &'a str },
    Thinking { thinking: &'a str, signature: &'a str },
    ToolUse { id: &'a str, name: &'a str, input: Value },
}

/// A call's arguments are a tree only while they are written, since a tree is far larger.
impl Serialize for Block {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let json = match self {
            Self::Text(text) => BlockJson::Text { text },
            Self::Thinking(thinking) => BlockJson::Thinking { thinking, signature: SIGNATURE },
            Self::ToolUse(ToolCall { id, name, arguments, .. }) => {
                let input = serde_json::from_str(arguments);
                BlockJson::ToolUse { id, name, input: input.unwrap_or_else(|_| json!(arguments)) }
            }
        };
        json.serialize(to)
    }
}

#[derive(Serialize)]
struct Message<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    content: &'a [Block],
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
    usage: Value,
}

pub(super) struct Writer {
    id: String,
    model: String,
    is_streamed: bool,
    max_tokens: usize,
    /// Of a stream only the open one, with no text.
    blocks: Vec<Block>,
    /// The blocks of a stream that have ended.
    closed: usize,
    has_call: bool,
}

impl Writer {
    pub fn new(model: &str, is_streamed: bool, max_tokens: usize) -> Self {
        Self {
            id: format!("msg_{:016x}", random_id()),
            model: model.to_owned(),
            is_streamed,
            max_tokens,
            blocks: Vec::new(),
            closed: 0,
            has_call: false,
        }
    }

    fn message(&self, usage: Value) -> Message<'_> {
        Message {
            id: &self.id,
            r#type: "message",
            role: "assistant",
            model: &self.model,
            content: &self.blocks,
            stop_reason: None,
            stop_sequence: None,
            usage,
        }
    }

    fn stop_reason(&self, outcome: &Outcome) -> &'static str {
        match outcome.is_truncated {
            true if outcome.completion_tokens < self.max_tokens => "model_context_window_exceeded",
            true => "max_tokens",
            false if self.has_call => "tool_use",
            false if outcome.stop_string.is_some() => "stop_sequence",
            false => "end_turn",
        }
    }

    fn keep(&mut self, block: Block) {
        match (self.blocks.last_mut(), block) {
            (Some(Block::Text(text)), Block::Text(more))
            | (Some(Block::Thinking(text)), Block::Thinking(more)) => *text += &more,
            (_, block) => self.blocks.push(block),
        }
    }

    fn stream(&mut self, mut block: Block, body: &mut Vec<u8>) {
        let (empty, delta) = match &mut block {
            Block::Text(text) => (
                json!({"type": "text", "text": ""}),
                json!({"type": "text_delta", "text": take(text)}),
            ),
            Block::Thinking(text) => (
                json!({"type": "thinking", "thinking": "", "signature": ""}),
                json!({"type": "thinking_delta", "thinking": take(text)}),
            ),
            Block::ToolUse(call) => (
                json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}),
                json!({"type": "input_json_delta", "partial_json": take(&mut call.arguments)}),
            ),
        };
        let is_call = matches!(block, Block::ToolUse(_));
        if self.blocks.last().map(discriminant) != Some(discriminant(&block)) {
            self.close_block(body);
            self.blocks.push(block);
            let start = json!({"index": self.closed, "content_block": empty});
            write_named_event(body, "content_block_start", start);
        }
        self.write_delta(delta, body);
        if is_call {
            self.close_block(body);
        }
    }

    fn write_delta(&self, delta: Value, body: &mut Vec<u8>) {
        write_named_event(
            body,
            "content_block_delta",
            json!({"index": self.closed, "delta": delta}),
        );
    }

    fn close_block(&mut self, body: &mut Vec<u8>) {
        let Some(block) = self.blocks.pop() else { return };
        if let Block::Thinking(_) = block {
            self.write_delta(json!({"type": "signature_delta", "signature": SIGNATURE}), body);
        }
        write_named_event(body, "content_block_stop", json!({"index": self.closed}));
        self.closed += 1;
    }
}

impl ResponseWriter for Writer {
    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    /// What the prefix cache holds is not known yet. `message_delta` corrects the count.
    fn begin(&mut self, prompt_tokens: usize, body: &mut Vec<u8>) {
        if self.is_streamed {
            let message = self.message(usage(prompt_tokens, 0, 0));
            write_named_event(body, "message_start", json!({"message": message}));
        }
    }

    fn delta(&mut self, _choice: usize, delta: ReplyDelta, body: &mut Vec<u8>) {
        let block = match delta {
            ReplyDelta::Content(text) => Block::Text(text),
            ReplyDelta::Reasoning(text) => Block::Thinking(text),
            ReplyDelta::ToolCall(call) => Block::ToolUse(call),
            _ => return,
        };
        self.has_call |= matches!(block, Block::ToolUse(_));
        if self.is_streamed { self.stream(block, body) } else { self.keep(block) }
    }

    fn finish(&mut self, outcome: &Outcome, body: &mut Vec<u8>) {
        let reason = self.stop_reason(outcome);
        let stop_sequence = outcome.stop_string.as_deref().filter(|_| reason == "stop_sequence");
        let usage = usage(outcome.prompt_tokens, outcome.cached_tokens, outcome.completion_tokens);
        if self.is_streamed {
            self.close_block(body);
            let delta = json!({"stop_reason": reason, "stop_sequence": stop_sequence});
            write_named_event(body, "message_delta", json!({"delta": delta, "usage": usage}));
            write_named_event(body, "message_stop", json!({}));
        } else {
            write_json(
                body,
                &Message { stop_reason: Some(reason), stop_sequence, ..self.message(usage) },
            );
        }
    }

    fn keep_alive(&mut self, body: &mut Vec<u8>) {
        write_named_event(body, "ping", json!({}));
    }

    fn fail(&mut self, error: &ApiError, body: &mut Vec<u8>) {
        write_named_event(body, "error", super::error(error));
    }
}

/// Unlike OpenAI's count, `input_tokens` leaves the cached ones out.
fn usage(prompt_tokens: usize, cached_tokens: usize, output_tokens: usize) -> Value {
    json!({
        "input_tokens": prompt_tokens.saturating_sub(cached_tokens),
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    })
}
