//! Conversations as chat APIs have them: turns and tools in; content, reasoning and calls out.

mod calls;
mod prompt;
mod reply;
#[cfg(test)]
mod tests;

pub(crate) use self::prompt::{Conversation, Scribe, ToolChoice, Turn};
pub(crate) use self::reply::{Piece, Reply};

/// JSON whose keys keep their order, as a model was trained to see them.
pub(crate) type Json = minijinja::Value;
