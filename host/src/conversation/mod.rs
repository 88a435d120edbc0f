//! Conversations as chat APIs have them: turns and tools in; content, reasoning and calls out.

mod prompt;
mod reply;
#[cfg(test)]
mod tests;
mod tool_calls;

pub(crate) use self::prompt::{ChatCodec, ChatMessage, Conversation, ToolChoice};
pub(crate) use self::reply::{ReplyDelta, ReplyParser};

/// JSON whose keys keep their order, as a model was trained to see them.
pub(crate) type Json = minijinja::Value;
