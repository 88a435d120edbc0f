//! Builds a chat's messages from the blocks or items of a dialect. Those are finer than a chat
//! template's turns, and many templates want the roles to alternate, so neighbours of one role merge.

use crate::chat::{ChatMessage, Role, ToolCall};

#[derive(Default)]
pub(super) struct Transcript {
    pub messages: Vec<ChatMessage>,
}

/// Adds a paragraph.
pub(super) fn append(text: &mut String, more: &str) {
    let gap = if text.is_empty() || more.is_empty() { "" } else { "\n\n" };
    text.extend([gap, more]);
}

impl Transcript {
    pub fn text(&mut self, role: Role, text: &str) {
        append(&mut self.turn(role).content, text);
    }

    pub fn reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            append(self.turn(Role::Assistant).reasoning.get_or_insert_default(), text);
        }
    }

    pub fn call(&mut self, call: ToolCall) {
        self.turn(Role::Assistant).tool_calls.push(call);
    }

    pub fn result(&mut self, call_id: &str, text: String) {
        self.messages.push(ChatMessage::tool(call_id, text));
    }

    fn turn(&mut self, role: Role) -> &mut ChatMessage {
        if self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(ChatMessage::new(role, ""));
        }
        self.messages.last_mut().expect("there is a turn")
    }
}
