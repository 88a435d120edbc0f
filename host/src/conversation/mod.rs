//! Chat for `serve`, `chat` and batches: messages and tools go into a prompt, and an answer's tokens
//! come out as content, reasoning and tool calls (function calling).

mod codec;
pub(crate) mod fuzzing;
mod json;
mod messages;
mod reply;
#[cfg(test)]
mod tests;
mod tool_calls;

pub(crate) use forebay_text::Limits;

pub(crate) use self::codec::{ChatCodec, encoding_bytes};
pub(crate) use self::json::{Json, parsed_bytes};
pub(crate) use self::messages::{ChatMessage, Conversation, ToolChoice};
pub(crate) use self::reply::{ReplyDelta, ReplyParser};
pub(crate) use self::tool_calls::ToolCall;
