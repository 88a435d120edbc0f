//! Conversations with tools: messages go into a prompt, and the answer's tokens come out as content,
//! reasoning and tool calls (function calling).
//!
//! ```no_run
//! use forebay::chat::{ChatCodec, ChatMessage, Conversation, Limits, Tool, ToolChoice};
//!
//! # fn main() -> Result<(), forebay::Error> {
//! let model = forebay::Model::open("model.gguf")?;
//! let codec = ChatCodec::new(model.tokenizer()?, &[]);
//!
//! let town = r#"{"properties": {"town": {"type": "string"}}, "required": ["town"]}"#;
//! let mut conversation = Conversation::new(vec![ChatMessage::user("Is it raining in Oslo?")]);
//! conversation.tools.push(Tool::new("weather", "The weather in a town", town)?.strict(true));
//! conversation.tool_choice = ToolChoice::Required;
//! let encoded = codec.encode(&conversation, Limits::NONE)?;
//! # Ok(()) }
//! ```

mod codec;
mod constraint;
mod conversation;
mod dialect;
mod effort;
mod family;
#[cfg(feature = "cli")]
pub(crate) mod fuzzing;
mod gemma;
mod history;
mod invoke;
mod json;
mod literal;
mod message;
mod pending;
mod render;
mod reply;
mod signatures;
#[cfg(test)]
mod tests;
mod tool;
mod tool_calls;

pub use forebay_text::Limits;

pub use self::codec::{ChatCodec, Encoded, encoding_bytes};
pub use self::conversation::{Conversation, Ending};
pub use self::json::parsed_bytes;
pub use self::message::{ChatMessage, Role, ToolCall};
pub use self::reply::{ReplyDelta, ReplyParser};
pub use self::tool::{Tool, ToolChoice};
