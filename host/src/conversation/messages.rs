//! A conversation's messages and tools as OpenAI's API gives them, and as a chat template takes
//! them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::json::{Json, json_text};
use super::tool_calls::ToolCall;
use crate::error::Error;

/// For a template that knows nothing of tools. Most models have seen this form of call.
const TOOL_INSTRUCTIONS: &str = "To use one of these functions, answer with\n<tool_call>\n\
    {\"name\": \"its name\", \"arguments\": {\"a parameter\": \"its value\"}}\n</tool_call>\n\
    and wait for its result. If none of them is needed, answer in words.";

/// One message, with the fields of OpenAI's API.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct ChatMessage {
    pub role: String,
    #[serde(default, deserialize_with = "text_of_parts")]
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing)]
    tool_calls: Option<Vec<PastToolCall>>,
    #[serde(skip_serializing)]
    tool_call_id: Option<String>,
    #[serde(skip_serializing)]
    name: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
struct PastToolCall {
    id: Option<String>,
    function: ToolCall,
}

fn text_of_parts<'de, D: serde::Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    use serde_json::Value;
    let text = match Value::deserialize(from)? {
        Value::Null => Some(String::new()),
        Value::String(text) => Some(text),
        Value::Array(parts) => {
            let texts = parts.iter().map(|part| part["text"].as_str().or(part["refusal"].as_str()));
            let texts: Option<Vec<_>> = texts.collect();
            texts.map(|texts| texts.join("\n"))
        }
        _ => None,
    };
    text.ok_or_else(|| serde::de::Error::custom("content must be a string, or parts of type text"))
}

impl ChatMessage {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.to_owned(), content: content.into(), ..Self::default() }
    }

    /// As templates expect it.
    pub(super) fn to_json(&self) -> Json {
        let mut fields = vec![("role", self.role.as_str().into())];
        fields.push(("content", self.content.as_str().into()));
        let texts = [
            ("reasoning_content", self.reasoning_content.as_deref()),
            ("tool_call_id", self.tool_call_id.as_deref()),
            ("name", self.name.as_deref()),
        ];
        fields.extend(texts.into_iter().filter_map(|(key, text)| Some((key, Json::from(text?)))));
        let calls = self.tool_calls.iter().flatten().map(|PastToolCall { id, function }| {
            let id = Json::from(id.as_deref().unwrap_or_default());
            Json::from_pairs([
                ("id", id),
                ("type", "function".into()),
                ("function", function.to_json()),
            ])
        });
        let calls: Vec<_> = calls.collect();
        fields.extend((!calls.is_empty()).then(|| ("tool_calls", calls.into())));
        Json::from_pairs(fields)
    }

    /// With its tool calls and their results written into its content.
    fn with_tools_inlined(&self) -> Self {
        if self.role == "tool" {
            return Self::new(
                "user",
                format!("<tool_response>\n{}\n</tool_response>", self.content),
            );
        }
        let calls = self.tool_calls.iter().flatten();
        let calls = calls.map(|call| {
            format!("<tool_call>\n{}\n</tool_call>", json_text(&call.function.to_json()))
        });
        let parts = [self.content.clone()].into_iter().chain(calls).filter(|part| !part.is_empty());
        Self { content: parts.collect::<Vec<_>>().join("\n"), tool_calls: None, ..self.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum ToolChoice {
    #[default]
    Auto,
    /// The answer starts as a tool call, of this function if one is named.
    Required(Option<String>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Conversation {
    pub messages: Vec<ChatMessage>,
    pub tools: Vec<Json>,
    pub tool_choice: ToolChoice,
    pub one_call_at_most: bool,
    /// `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// For the template.
    pub variables: BTreeMap<String, Json>,
}

impl Conversation {
    /// For a template that knows no tools, they and their calls are written into the messages' text.
    pub(super) fn messages_for(&self, knows_tools: bool) -> Result<Vec<ChatMessage>, Error> {
        let convert = |turn: &ChatMessage| match turn.role.as_str() {
            "developer" => Ok(ChatMessage::new("system", turn.content.clone())),
            "system" | "user" | "assistant" | "tool" if knows_tools => Ok(turn.clone()),
            "system" | "user" | "assistant" | "tool" => Ok(turn.with_tools_inlined()),
            role => Err(Error::usage(format!(
                "a message has the role `{role}`\nuse system, developer, user, assistant or tool"
            ))),
        };
        let mut messages = self.messages.iter().map(convert).collect::<Result<Vec<_>, _>>()?;
        let Some(first) = messages.first_mut() else {
            return Err(Error::usage("there are no messages\ngive one at least"));
        };
        if !knows_tools && !self.tools.is_empty() {
            let functions = self.tools.iter().filter_map(|tool| tool.get_attr("function").ok());
            let list: String = functions.map(|function| json_text(&function) + "\n").collect();
            let offer = format!("You can use these functions:\n{list}\n{TOOL_INSTRUCTIONS}");
            match first.role.as_str() {
                "system" => first.content += &format!("\n\n{offer}"),
                _ => messages.insert(0, ChatMessage::new("system", offer)),
            }
        }
        Ok(messages)
    }
}
