//! The messages of a conversation, and their form in OpenAI's API.

use serde::{Deserialize, Serialize};

use super::json::{Json, field, json_text};

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[non_exhaustive]
pub enum Role {
    /// Instructions. OpenAI's `developer` is read as this.
    System,
    /// The model's partner.
    User,
    /// The model.
    Assistant,
    /// The result of a call.
    Tool,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl TryFrom<String> for Role {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.as_str() {
            "system" | "developer" => Ok(Self::System),
            "user" => Ok(Self::User),
            "assistant" => Ok(Self::Assistant),
            "tool" => Ok(Self::Tool),
            _ => Err(format!(
                "a message has the role `{name:.64}`; use system, developer, user, assistant or tool"
            )),
        }
    }
}

/// One message. It deserializes from OpenAI's form, and serializes its role, content and reasoning.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "ApiMessage")]
#[non_exhaustive]
pub struct ChatMessage {
    /// Who wrote it.
    pub role: Role,
    /// Its text.
    pub content: String,
    /// What the assistant thought first. The template decides whether the model sees it again.
    #[serde(rename = "reasoning_content", skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// The calls that the assistant made.
    #[serde(skip_serializing)]
    pub tool_calls: Vec<ToolCall>,
    /// The call whose result this is.
    #[serde(skip_serializing)]
    pub tool_call_id: Option<String>,
    /// The name of the speaker or the tool, which some templates show.
    #[serde(skip_serializing)]
    pub name: Option<String>,
}

impl ChatMessage {
    /// A message that is only text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            name: None,
        }
    }

    /// Instructions.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// The result of the call with this id.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, content) }
    }

    /// With the reasoning that came before it.
    #[must_use]
    pub fn with_reasoning(self, reasoning: impl Into<String>) -> Self {
        Self { reasoning: Some(reasoning.into()), ..self }
    }

    /// With the calls that came after it.
    #[must_use]
    pub fn with_tool_calls(self, tool_calls: Vec<ToolCall>) -> Self {
        Self { tool_calls, ..self }
    }

    /// An upper bound on its heap, with its slot in a list that doubles.
    #[cfg(feature = "cli")]
    pub(crate) fn held_bytes(&self) -> usize {
        let calls = self.tool_calls.iter().map(|call| size_of_val(call) + call.text_bytes());
        3 * size_of::<Self>() + self.content.capacity() + self.other_bytes() + calls.sum::<usize>()
    }

    /// Its texts beside the content and the calls.
    pub(super) fn other_bytes(&self) -> usize {
        let texts = [&self.reasoning, &self.tool_call_id, &self.name];
        texts.into_iter().flatten().map(String::len).sum()
    }
}

/// A call of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// What its result names it by. A past call's id may have any form.
    pub id: String,
    /// The function.
    pub name: String,
    /// A JSON object. In a past call, empty text stands for `{}`.
    pub arguments: String,
}

impl ToolCall {
    /// A past call.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<String>,
    ) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    pub(super) fn text_bytes(&self) -> usize {
        self.id.len() + self.name.len() + self.arguments.len()
    }
}

#[derive(Deserialize)]
struct ApiMessage {
    role: Role,
    content: Option<Json>,
    reasoning_content: Option<String>,
    reasoning: Option<Json>,
    thinking: Option<Json>,
    tool_calls: Option<Vec<ApiCall>>,
    tool_call_id: Option<String>,
    name: Option<String>,
}

#[derive(Deserialize)]
struct ApiCall {
    id: Option<String>,
    function: ApiFunction,
}

#[derive(Deserialize)]
struct ApiFunction {
    name: String,
    #[serde(alias = "parameters")]
    arguments: Option<Json>,
}

impl From<ApiCall> for ToolCall {
    fn from(ApiCall { id, function }: ApiCall) -> Self {
        let text = |it: Json| it.as_str().map_or_else(|| json_text(&it), str::to_owned);
        let arguments = function.arguments.map(text).unwrap_or_default();
        Self::new(id.unwrap_or_default(), function.name, arguments)
    }
}

impl TryFrom<ApiMessage> for ChatMessage {
    type Error = &'static str;

    fn try_from(message: ApiMessage) -> Result<Self, Self::Error> {
        let content = message.content.as_ref().map_or(Some(String::new()), text_of_parts);
        let mut others = [&message.reasoning, &message.thinking].into_iter().flatten();
        let reasoning = match message.reasoning_content {
            Some(text) if !text.is_empty() => Some(text),
            none => others.find_map(|it| text_of_parts(it).filter(|it| !it.is_empty())).or(none),
        };
        Ok(Self {
            role: message.role,
            content: content.ok_or("content must be a string, or parts of type text")?,
            reasoning,
            tool_calls: message.tool_calls.into_iter().flatten().map(ToolCall::from).collect(),
            tool_call_id: message.tool_call_id,
            name: message.name,
        })
    }
}

fn text_of_parts(content: &Json) -> Option<String> {
    if let Some(text) = content.as_str() {
        return Some(text.to_owned());
    }
    let text = |part: &Json| field(part, "text").or_else(|| field(part, "refusal"))?.to_str();
    let texts: Option<Vec<_>> =
        content.downcast_object_ref::<Vec<Json>>()?.iter().map(text).collect();
    Some(texts?.join("\n"))
}
