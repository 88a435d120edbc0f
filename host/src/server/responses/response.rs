//! Writes an answer as a response object of output items: whole, or as the events that build it.
//!
//! A stream repeats each item's text when the item ends, and all of them in its last event. So it
//! keeps the text as a whole answer does.

use std::mem::take;

use serde_json::{Value, json};

use super::tools::{Call, Toolbox};
use crate::chat::ReplyDelta;
use crate::server::api_error::{ApiError, Detail};
use crate::server::completion::{ResponseWriter, random_id, write_json, write_named_event};
use crate::server::events::Outcome;
use crate::server::openai;

/// A stream may end with the text in four events at once, and with a copy for the one in hand.
const STREAM_TEXT_COPIES: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
enum TextKind {
    Message,
    Reasoning,
}

impl TextKind {
    /// The type of its content, which also names its events.
    fn part_type(self) -> &'static str {
        match self {
            Self::Message => "output_text",
            Self::Reasoning => "reasoning_text",
        }
    }

    fn part(self, text: String) -> Value {
        let mut part = json!({"type": self.part_type()});
        part["text"] = text.into();
        if self == Self::Message {
            part["annotations"] = json!([]);
        }
        part
    }

    fn empty_item(self) -> Value {
        let mut item = match self {
            Self::Message => json!({"id": id("msg"), "type": "message", "role": "assistant"}),
            Self::Reasoning => json!({"id": id("rs"), "type": "reasoning", "summary": []}),
        };
        item["content"] = json!([]);
        item["status"] = "in_progress".into();
        item
    }
}

/// The item whose text is still growing.
struct OpenItem {
    kind: TextKind,
    item: Value,
    text: String,
}

pub(super) struct Writer {
    /// The response object while it is in progress.
    envelope: Value,
    toolbox: Toolbox,
    is_streamed: bool,
    events: usize,
    output: Vec<Value>,
    open: Option<OpenItem>,
}

fn id(prefix: &str) -> String {
    format!("{prefix}_{:016x}", random_id())
}

impl Writer {
    pub fn new(envelope: Value, toolbox: Toolbox, is_streamed: bool) -> Self {
        Self { envelope, toolbox, is_streamed, events: 0, output: Vec::new(), open: None }
    }

    /// A whole answer has no events, and does not make their fields.
    fn emit(&mut self, body: &mut Vec<u8>, name: &str, fields: impl FnOnce(&Self) -> Value) {
        if self.is_streamed {
            let mut event = fields(self);
            event["sequence_number"] = self.events.into();
            self.events += 1;
            write_named_event(body, name, event);
        }
    }

    fn emit_item(&mut self, body: &mut Vec<u8>, name: &str, item: &Value) {
        self.emit(body, name, |this| json!({"output_index": this.output.len(), "item": item}));
    }

    /// An event about a piece of `item`, which is the next in the output.
    fn emit_piece(
        &mut self,
        body: &mut Vec<u8>,
        name: &str,
        item: &Value,
        (key, piece): (&str, &impl serde::Serialize),
    ) {
        self.emit(body, name, |this| {
            let mut event =
                json!({"item_id": item["id"], "output_index": this.output.len(), key: piece});
            if item["content"].is_array() {
                event["content_index"] = 0.into();
            }
            if name.starts_with("response.output_text.") {
                event["logprobs"] = json!([]);
            }
            event
        });
    }

    fn add_text(&mut self, kind: TextKind, text: &str, body: &mut Vec<u8>) {
        let mut open = match self.open.take_if(|open| open.kind == kind) {
            Some(open) => open,
            None => {
                self.close_item("completed", body);
                let item = kind.empty_item();
                self.emit_item(body, "response.output_item.added", &item);
                let part = kind.part(String::new());
                self.emit_piece(body, "response.content_part.added", &item, ("part", &part));
                OpenItem { kind, item, text: String::new() }
            }
        };
        let name = format!("response.{}.delta", kind.part_type());
        self.emit_piece(body, &name, &open.item, ("delta", &text));
        open.text += text;
        self.open = Some(open);
    }

    fn close_item(&mut self, status: &str, body: &mut Vec<u8>) {
        let Some(OpenItem { kind, mut item, text }) = self.open.take() else { return };
        let name = format!("response.{}.done", kind.part_type());
        self.emit_piece(body, &name, &item, ("text", &text));
        let part = kind.part(text);
        self.emit_piece(body, "response.content_part.done", &item, ("part", &part));
        item["content"] = vec![part].into();
        self.push_item(item, status, body);
    }

    fn add_call(&mut self, call: Call, body: &mut Vec<u8>) {
        self.close_item("completed", body);
        let (prefix, kind, key) = match call.is_custom {
            true => ("ctc", "custom_tool_call", "input"),
            false => ("fc", "function_call", "arguments"),
        };
        let mut item =
            json!({"id": id(prefix), "type": kind, "call_id": call.id, "name": call.name});
        if let Some(namespace) = call.namespace {
            item["namespace"] = namespace.into();
        }
        item[key] = "".into();
        item["status"] = "in_progress".into();
        self.emit_item(body, "response.output_item.added", &item);
        self.emit_piece(
            body,
            &format!("response.{kind}_{key}.delta"),
            &item,
            ("delta", &call.payload),
        );
        self.emit_piece(body, &format!("response.{kind}_{key}.done"), &item, (key, &call.payload));
        item[key] = call.payload.into();
        self.push_item(item, "completed", body);
    }

    fn push_item(&mut self, mut item: Value, status: &str, body: &mut Vec<u8>) {
        item["status"] = status.into();
        self.emit_item(body, "response.output_item.done", &item);
        self.output.push(item);
    }

    fn end(&mut self, status: &str, body: &mut Vec<u8>) {
        let mut response = take(&mut self.envelope);
        response["status"] = status.into();
        response["output"] = take(&mut self.output).into();
        if !self.is_streamed {
            return write_json(body, &response);
        }
        let event = |_: &Self| Value::from_iter([("response", response)]);
        self.emit(body, &format!("response.{status}"), event);
    }
}

impl ResponseWriter for Writer {
    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn text_copies(&self) -> usize {
        if self.is_streamed { STREAM_TEXT_COPIES } else { 1 }
    }

    fn begin(&mut self, _prompt_tokens: usize, body: &mut Vec<u8>) {
        self.emit(body, "response.created", |this| json!({"response": this.envelope}));
        self.keep_alive(body);
    }

    fn delta(&mut self, _choice: usize, delta: ReplyDelta, body: &mut Vec<u8>) {
        match delta {
            ReplyDelta::Content(text) => self.add_text(TextKind::Message, &text, body),
            ReplyDelta::Reasoning(text) => self.add_text(TextKind::Reasoning, &text, body),
            ReplyDelta::ToolCall(call) => self.add_call(self.toolbox.call(call), body),
            _ => {}
        }
    }

    fn finish(&mut self, outcome: &Outcome, body: &mut Vec<u8>) {
        let status = if outcome.is_truncated { "incomplete" } else { "completed" };
        self.close_item(status, body);
        if outcome.is_truncated {
            self.envelope["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        self.envelope["usage"] = json!({
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": outcome.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        });
        self.end(status, body);
    }

    /// Codex gives up on a stream without events, however many comments it has. OpenAI's clients
    /// replace all that they have gathered with an event's response, so that must hold every item.
    fn keep_alive(&mut self, body: &mut Vec<u8>) {
        if let Some(open) = &self.open {
            return self.add_text(open.kind, "", body);
        }
        self.emit(body, "response.in_progress", |this| {
            let mut response = this.envelope.clone();
            response["output"] = this.output.clone().into();
            Value::from_iter([("response", response)])
        });
    }

    /// The `openai` package raises on the first event, and Codex reads the second.
    fn fail(&mut self, error: &ApiError, body: &mut Vec<u8>) {
        let code = match error.detail {
            Detail::Overflow(_) => error.code,
            _ if error.status < 500 => Some("invalid_prompt"),
            _ => Some("server_error"),
        };
        let mut event = openai::error(error);
        event["code"] = code.into();
        event["message"] = error.message.as_str().into();
        self.emit(body, "error", |_| event);
        self.envelope["error"] = json!({"code": code, "message": error.message});
        self.end("failed", body);
    }

    /// Codex knows a full context only as a failed response in a stream.
    fn refuse(&mut self, mut error: ApiError) -> ApiError {
        if self.is_streamed && matches!(error.detail, Detail::Overflow(_)) {
            let mut body = Vec::new();
            self.begin(0, &mut body);
            self.fail(&error, &mut body);
            error.detail = Detail::Stream(body);
        }
        error
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::ToolCall;

    #[test]
    fn a_keep_alive_takes_no_item_from_the_client() {
        let mut writer = Writer::new(json!({"output": []}), Toolbox::default(), true);
        let mut keep_alive_after = |delta| {
            writer.delta(0, delta, &mut Vec::new());
            let mut body = Vec::new();
            writer.keep_alive(&mut body);
            let (_, data) = str::from_utf8(&body).unwrap().split_once("data: ").unwrap();
            serde_json::from_str::<Value>(data).unwrap()
        };
        let event = keep_alive_after(ReplyDelta::Content("So".into()));
        assert_eq!([&event["type"], &event["delta"]], ["response.output_text.delta", ""]);

        let event = keep_alive_after(ReplyDelta::ToolCall(ToolCall::new("c", "f", "{}")));
        let output = &event["response"]["output"];
        assert_eq!(event["type"], "response.in_progress");
        assert_eq!([&output[0]["content"][0]["text"], &output[1]["name"]], ["So", "f"]);
    }
}
