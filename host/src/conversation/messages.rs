//! A conversation's messages and tools as OpenAI's API gives them, and as a chat template takes
//! them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use forebay_text::map_bytes;
use serde::{Deserialize, Serialize};

use super::json::{Json, json_text, text_bytes};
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

    /// An upper bound on its heap, with its slot in a list that doubles.
    pub fn held_bytes(&self) -> usize {
        3 * size_of::<Self>()
            + self.content.capacity()
            + self.other_text_bytes()
            + self.calls_bytes()
    }

    fn other_text_bytes(&self) -> usize {
        let texts = [&self.reasoning_content, &self.tool_call_id, &self.name];
        self.role.len() + texts.into_iter().flatten().map(String::len).sum::<usize>()
    }

    /// What its tool calls take as a template's values, or as text.
    fn calls_bytes(&self) -> usize {
        let each = |PastToolCall { id, function }: &PastToolCall| {
            map_bytes(4, id.as_deref().map_or(0, str::len)) + function.value_bytes()
        };
        self.tool_calls.iter().flatten().map(each).sum()
    }

    /// An upper bound on the heap of [`to_json`](Self::to_json).
    fn value_bytes(&self) -> usize {
        let texts = [&self.reasoning_content, &self.tool_call_id, &self.name];
        let fields = 2 + texts.into_iter().flatten().count();
        map_bytes(fields, self.content.len() + self.other_text_bytes()) + self.calls_bytes()
    }

    /// As templates expect it.
    fn to_json(&self) -> Json {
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

    /// Whether a template gets a changed copy of it.
    fn is_rewritten(&self, knows_tools: bool) -> bool {
        let is_about_tools = self.role == "tool" || self.tool_calls.is_some();
        self.role == "developer" || (is_about_tools && !knows_tools)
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
    /// An upper bound on the heap that it takes as a template's values, and on the way there.
    pub(super) fn values_bytes(&self, knows_tools: bool) -> usize {
        /// A text that is joined is held as its parts, in a buffer that doubles, and as a value.
        const COPIES: usize = 4;
        let each = self.messages.iter().map(ChatMessage::value_bytes);
        let offer = match knows_tools {
            true => 2 * size_of_val(self.tools.as_slice()),
            false => COPIES * self.tools.iter().map(text_bytes).sum::<usize>(),
        };
        let names = self.variables.keys().map(String::len).sum::<usize>();
        let variables = 2 * map_bytes(self.variables.len(), names);
        let is_rewritten = |(index, turn): &(usize, &ChatMessage)| {
            turn.is_rewritten(knows_tools) || (*index == 0 && self.offers_tools(knows_tools))
        };
        let rewritten = self.messages.iter().enumerate().filter(is_rewritten);
        let largest = rewritten.map(|(_, turn)| turn.value_bytes()).max().unwrap_or(0);
        each.sum::<usize>() + COPIES * largest + offer + variables
    }

    fn offers_tools(&self, knows_tools: bool) -> bool {
        !knows_tools && !self.tools.is_empty()
    }

    /// For a template that knows no tools, they and their calls are written into the messages' text.
    pub(super) fn messages_for(&self, knows_tools: bool) -> Result<Vec<Json>, Error> {
        if self.messages.is_empty() {
            return Err(Error::usage("there are no messages\ngive one at least"));
        }
        let mut offer = self.offers_tools(knows_tools).then(|| {
            let functions = self.tools.iter().filter_map(|tool| tool.get_attr("function").ok());
            let list: String = functions.map(|function| json_text(&function) + "\n").collect();
            format!("You can use these functions:\n{list}\n{TOOL_INSTRUCTIONS}")
        });
        let mut values = Vec::with_capacity(self.messages.len() + 1);
        for turn in &self.messages {
            let mut turn = match turn.role.as_str() {
                "developer" => Cow::Owned(ChatMessage::new("system", turn.content.clone())),
                "system" | "user" | "assistant" | "tool" if turn.is_rewritten(knows_tools) => {
                    Cow::Owned(turn.with_tools_inlined())
                }
                "system" | "user" | "assistant" | "tool" => Cow::Borrowed(turn),
                role => {
                    let advice = "use system, developer, user, assistant or tool";
                    return Err(Error::usage(format!("a message has the role `{role}`\n{advice}")));
                }
            };
            match offer.take() {
                Some(offer) if turn.role == "system" => {
                    turn.to_mut().content.extend(["\n\n", &offer]);
                }
                Some(offer) => values.push(ChatMessage::new("system", offer).to_json()),
                None => {}
            }
            values.push(turn.to_json());
        }
        Ok(values)
    }
}
