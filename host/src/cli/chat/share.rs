//! The part of the memory budget that a chat keeps for text, and how it is divided.
//!
//! It is sized for ordinary text that fills the context. Any text is held to it: old turns make room,
//! and a message that needs more even alone is refused. While an answer runs, the counts of its
//! penalties take the room in which its prompt was encoded.

use std::ops::Range;

use super::json_report;
use super::keyboard::HISTORY_BYTES;
use crate::Model;
use crate::chat::{ChatMessage, Limits};
use crate::cli::flags::longest_default_context;

/// For the compiled template and its fuel.
const BASE_BYTES: usize = 3 << 19;
/// The part of that for the template. A larger one adds the rest.
const USUAL_TEMPLATE_BYTES: usize = 3 << 18;
/// Ordinary text has under 5 bytes a token. It is held as history, as the template's values, in the
/// template's joined strings and as the prompt, beside its ids.
const BYTES_PER_TOKEN: usize = 80;
/// A message or an answer may be one part in this many, since its buffer doubles as it grows.
const TURN_SHARE: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct TextShare {
    /// The longest that the context may turn out to be.
    tokens: usize,
    bytes: usize,
    template_excess: usize,
}

impl TextShare {
    pub fn new(model: &Model, context: Option<u32>, template_bytes: usize) -> Self {
        let tokens = context.map_or_else(|| longest_default_context(model), |it| it as usize);
        Self {
            tokens,
            bytes: BYTES_PER_TOKEN.saturating_mul(tokens).saturating_add(BASE_BYTES),
            template_excess: template_bytes.saturating_sub(USUAL_TEMPLATE_BYTES),
        }
    }

    pub fn tokens(self) -> usize {
        self.tokens
    }

    pub fn reserved_bytes(self) -> u64 {
        let others = self.template_excess + json_report::BUFFER_BYTES + HISTORY_BYTES;
        self.bytes.saturating_add(others) as u64
    }

    /// The longest message, and the longest answer.
    pub fn turn_bytes(self) -> usize {
        self.bytes / TURN_SHARE
    }

    /// Whether a history leaves room to read one more message and write its answer.
    pub fn holds(self, messages: &[ChatMessage]) -> bool {
        held_bytes(messages) <= self.bytes / 2
    }

    /// Whether a history without `dropped` can grow for long before it is too large.
    pub fn is_roomy(self, messages: &[ChatMessage], dropped: Range<usize>) -> bool {
        held_bytes(messages) - held_bytes(&messages[dropped]) <= self.bytes / 4
    }

    /// Whether a history, before its last message, takes more than ordinary text that fills the
    /// context.
    pub fn is_crowded(self, messages: &[ChatMessage]) -> bool {
        held_bytes(&messages[..messages.len().saturating_sub(1)]) > self.turn_bytes()
    }

    /// Whether a saved history, which ends with an answer, fits at all.
    pub fn can_resume(self, messages: &[ChatMessage]) -> bool {
        held_bytes(messages) <= self.bytes / 4 * 3
    }

    /// For encoding `messages` into at most `tokens`.
    pub fn limits(self, messages: &[ChatMessage], tokens: usize) -> Limits {
        let left = self.bytes.saturating_sub(held_bytes(messages));
        Limits::new(tokens, left.saturating_add(self.template_excess))
    }
}

fn held_bytes(messages: &[ChatMessage]) -> usize {
    messages.iter().map(ChatMessage::held_bytes).sum()
}
