//! Writes a conversation out as a prompt, and sets up the reading of its answer.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Json;
use super::reply::{self, Part, ReplyParser, Syntax};
use super::tool_calls::{self, ToolCall};
use crate::error::Error;
use crate::tokenizer::Tokenizer;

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

    /// With its calls and results written into its content.
    fn spelled_out(&self) -> Self {
        if self.role == "tool" {
            return Self::new(
                "user",
                format!("<tool_response>\n{}\n</tool_response>", self.content),
            );
        }
        let calls = self.tool_calls.iter().flatten();
        let calls = calls
            .map(|call| format!("<tool_call>\n{}\n</tool_call>", text(&call.function.to_json())));
        let parts = [self.content.clone()].into_iter().chain(calls).filter(|part| !part.is_empty());
        Self { content: parts.collect::<Vec<_>>().join("\n"), tool_calls: None, ..self.clone() }
    }
}

fn text(json: &Json) -> String {
    serde_json::to_string(json).unwrap_or_default()
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum ToolChoice {
    #[default]
    Auto,
    /// The answer starts as a call, of this function if one is named.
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

/// A tokenizer, with what it takes to read answers.
pub(crate) struct ChatCodec {
    tokenizer: Tokenizer,
    /// The markers that are special tokens, and so print nothing.
    silent: Vec<(u32, &'static str)>,
    pub stop_tokens: Vec<u32>,
}

impl ChatCodec {
    /// `stop_tokens` are the model's. The tokenizer may know more.
    pub fn new(tokenizer: Tokenizer, stop_tokens: &[u32]) -> Self {
        let vocabulary = tokenizer.vocabulary();
        let silent = reply::MARKERS.into_iter().chain(tool_calls::markers()).filter_map(|marker| {
            let [token] = tokenizer.0.encode_bare(marker).ok()?[..] else { return None };
            vocabulary.printed(token).is_empty().then_some((token, marker))
        });
        let stop_tokens = [stop_tokens, tokenizer.0.stop_tokens()].concat();
        Self { silent: silent.collect(), stop_tokens, tokenizer }
    }

    pub fn has_chat_template(&self) -> bool {
        self.tokenizer.has_chat_template()
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.tokenizer.encode(text)
    }

    /// For an answer that goes on from a raw prompt, and has no parts.
    pub fn raw_reply(&self) -> ReplyParser {
        let decoder = self.tokenizer.vocabulary().continuing_decoder();
        ReplyParser::new(decoder, Syntax::default(), Part::Content, "")
    }

    /// The prompt after which the model writes the assistant's next turn, and that turn's reader.
    pub fn encode(&self, conversation: &Conversation) -> Result<(Vec<u32>, ReplyParser), Error> {
        let template = self.tokenizer.0.chat_template()?;
        let knows_tools = template.text().contains("tools");
        let opening = match &conversation.tool_choice {
            ToolChoice::Auto => String::new(),
            ToolChoice::Required(name) => {
                tool_calls::opening(knows_tools.then(|| template.text()), name.as_deref())
                    .ok_or_else(|| {
                        Error::usage(
                            "this model cannot be made to call a tool\ngive tool_choice auto",
                        )
                    })?
            }
        };

        let mut variables = conversation.variables.clone();
        if let Some(thinking) = if opening.is_empty() { conversation.thinking } else { Some(false) }
        {
            variables
                .extend(["enable_thinking", "thinking"].map(|key| (key.into(), thinking.into())));
        }
        if knows_tools && !conversation.tools.is_empty() {
            variables.insert("tools".into(), conversation.tools.clone().into());
        }
        let messages = conversation.messages_for(knows_tools)?;
        let mut prompt =
            template.render_with(messages.iter().map(ChatMessage::to_json).collect(), variables)?;

        let mut first = Part::after(&prompt);
        if !opening.is_empty() {
            prompt += if first == Part::Reasoning { "\n</think>\n\n" } else { "" };
            (prompt, first) = (prompt + &opening, Part::Content);
        }
        let has_tools = !conversation.tools.is_empty();
        let is_spelled = |marker: &str| has_tools || !tool_calls::markers().any(|it| it == marker);
        let syntax = Syntax {
            silent: self.silent.iter().copied().filter(|(_, marker)| is_spelled(marker)).collect(),
            tools: conversation.tools.clone(),
            is_one_call: conversation.one_call_at_most
                || matches!(conversation.tool_choice, ToolChoice::Required(Some(_))),
            has_bare_calls: has_tools && knows_tools && !tool_calls::is_marked_in(template.text()),
        };
        let reply =
            ReplyParser::new(self.tokenizer.vocabulary().decoder(), syntax, first, &opening);
        Ok((self.tokenizer.0.encode_bare(&prompt)?, reply))
    }
}

impl Conversation {
    fn messages_for(&self, knows_tools: bool) -> Result<Vec<ChatMessage>, Error> {
        let convert = |turn: &ChatMessage| match turn.role.as_str() {
            "developer" => Ok(ChatMessage::new("system", turn.content.clone())),
            "system" | "user" | "assistant" | "tool" if knows_tools => Ok(turn.clone()),
            "system" | "user" | "assistant" | "tool" => Ok(turn.spelled_out()),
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
            let list: String = functions.map(|function| text(&function) + "\n").collect();
            let offer = format!("You can use these functions:\n{list}\n{TOOL_INSTRUCTIONS}");
            match first.role.as_str() {
                "system" => first.content += &format!("\n\n{offer}"),
                _ => messages.insert(0, ChatMessage::new("system", offer)),
            }
        }
        Ok(messages)
    }
}
