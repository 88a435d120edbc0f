//! All that a prompt is made from, and what is asked of its answer.

use std::collections::BTreeMap;

use minijinja::value::Serde;
use serde::Serialize;

use super::json::Json;
use super::message::ChatMessage;
use super::tool::{Tool, ToolChoice};
use crate::error::Error;
use crate::grammar::Grammar;

/// What follows the last message in the prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The start of the assistant's next turn.
    #[default]
    NewTurn,
    /// Nothing, so that the model goes on with its text: assistant prefill, or
    /// `continue_final_message`.
    Continue,
    /// Only its end: `add_generation_prompt` is false.
    Closed,
}

/// The input of [`ChatCodec::encode`](super::ChatCodec::encode).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Conversation {
    /// One at least.
    pub messages: Vec<ChatMessage>,
    /// With none, nothing in the answer is a call.
    pub tools: Vec<Tool>,
    /// Whether the answer is a call.
    pub tool_choice: ToolChoice,
    /// The answer ends with its first call.
    pub one_call_at_most: bool,
    /// Whether the model reasons first. `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// How much it reasons, from `minimal` to `max`. The template gets the nearest level that it knows.
    pub reasoning_effort: Option<String>,
    /// Where the prompt ends.
    pub ending: Ending,
    /// What the content must be. Reasoning before it is free, and tools may be called instead.
    pub format: Option<Grammar>,
    /// As in release 0.1.0, on whose prompts the keys of stored batch results depend.
    pub(crate) keeps_system_messages_apart: bool,
    pub(super) variables: BTreeMap<String, Json>,
}

impl Conversation {
    /// With no tools.
    pub fn new(messages: Vec<ChatMessage>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Gives the chat template a variable, such as `clear_thinking`.
    pub fn set_variable(&mut self, name: impl Into<String>, value: &(impl Serialize + ?Sized)) {
        self.variables.insert(name.into(), Serde(value).into());
    }

    /// The tools that the model is shown.
    pub(super) fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    /// The start of the answer, if the model continues the last message.
    pub(super) fn prefill(&self) -> Result<Option<&str>, Error> {
        let Some(last) = self.messages.last() else {
            return Err(Error::usage("there are no messages\ngive one at least"));
        };
        let prefill = (self.ending == Ending::Continue).then_some(last.content.as_str());
        if self.format.is_some() && prefill.is_some_and(|start| !start.is_empty()) {
            return Err(Error::usage(
                "a response format holds a whole answer, so it cannot continue the last message\n\
                 leave out the format, or `continue_final_message`",
            ));
        }
        Ok(prefill)
    }

    /// The tools of which one must be called, if any must.
    pub(super) fn required_tools(&self) -> Result<Option<&[Tool]>, Error> {
        match &self.tool_choice {
            ToolChoice::Auto | ToolChoice::None => Ok(None),
            ToolChoice::Required if self.tools.is_empty() => {
                Err(Error::usage("`tool_choice` requires a call, but there are no tools"))
            }
            ToolChoice::Required => Ok(Some(&self.tools)),
            ToolChoice::Function(name) => match self.tools.iter().find(|it| it.name() == name) {
                Some(tool) => Ok(Some(std::slice::from_ref(tool))),
                None => Err(Error::usage(format!("`tool_choice` names no tool: `{name:.64}`"))),
            },
        }
    }
}
