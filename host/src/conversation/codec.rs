//! The chat codec: renders a conversation through the chat template into a prompt, and sets up the
//! parser of its answer.

use forebay_text::{Limits, UNLIMITED_BYTES_PER_BYTE};

use super::messages::{Conversation, ToolChoice};
use super::reply::{self, Part, ReplyParser, Syntax};
use super::tool_calls;
use crate::error::Error;
use crate::tokenizer::Tokenizer;

/// The [`Limits::bytes`] within which a request of this size is encoded, unless it is made to be
/// costly. The constant part is for the compiled template and its fuel.
pub(crate) fn encoding_bytes(request_bytes: usize) -> usize {
    request_bytes.saturating_mul(UNLIMITED_BYTES_PER_BYTE).saturating_add(1 << 20)
}

/// A tokenizer, with what it takes to parse answers.
pub(crate) struct ChatCodec {
    tokenizer: Tokenizer,
    /// The markers that are special tokens, and so print nothing.
    special_markers: Vec<(u32, &'static str)>,
    pub stop_tokens: Vec<u32>,
}

impl ChatCodec {
    /// `stop_tokens` are the model's. The tokenizer may know more.
    pub fn new(tokenizer: Tokenizer, stop_tokens: &[u32]) -> Self {
        let vocabulary = tokenizer.vocabulary();
        let special_markers =
            reply::MARKERS.into_iter().chain(tool_calls::markers()).filter_map(|marker| {
                let [token] = tokenizer.0.encode_bare(marker, Limits::NONE).ok()?[..] else {
                    return None;
                };
                vocabulary.printed(token).is_empty().then_some((token, marker))
            });
        let stop_tokens = [stop_tokens, tokenizer.0.stop_tokens()].concat();
        Self { special_markers: special_markers.collect(), stop_tokens, tokenizer }
    }

    pub fn has_chat_template(&self) -> bool {
        self.tokenizer.has_chat_template()
    }

    /// What the compiled chat template takes of each encoding's limits.
    pub fn template_bytes(&self) -> usize {
        self.tokenizer.0.chat_template().map_or(0, |template| template.compiled_bytes())
    }

    pub fn encode_raw(&self, text: &str, limits: Limits) -> Result<Vec<u32>, Error> {
        Ok(self.tokenizer.0.encode_within(text, limits)?)
    }

    /// For an answer that continues a raw prompt, and is all content.
    pub fn raw_reply(&self) -> ReplyParser {
        let decoder = self.tokenizer.vocabulary().continuing_decoder();
        ReplyParser::new(decoder, Syntax::default(), Part::Content, "")
    }

    /// The prompt after which the model writes the assistant's next turn, and that turn's parser.
    pub fn encode(
        &self,
        conversation: &Conversation,
        limits: Limits,
    ) -> Result<(Vec<u32>, ReplyParser), Error> {
        let template = self.tokenizer.0.chat_template()?;
        let knows_tools = template.text().contains("tools");
        let forced_prefix = match &conversation.tool_choice {
            ToolChoice::Auto => String::new(),
            ToolChoice::Required(name) => {
                tool_calls::forced_prefix(knows_tools.then(|| template.text()), name.as_deref())
                    .ok_or_else(|| {
                        Error::usage(
                            "this model cannot be made to call a tool\ngive tool_choice auto",
                        )
                    })?
            }
        };

        let beside_values =
            limits.less(conversation.values_bytes(knows_tools), "the conversation")?;
        let mut variables = conversation.variables.clone();
        if let Some(thinking) =
            if forced_prefix.is_empty() { conversation.thinking } else { Some(false) }
        {
            variables
                .extend(["enable_thinking", "thinking"].map(|key| (key.into(), thinking.into())));
        }
        if knows_tools && !conversation.tools.is_empty() {
            variables.insert("tools".into(), conversation.tools.clone().into());
        }
        let messages = conversation.messages_for(knows_tools)?;
        let mut prompt = template.render_with(messages, variables, beside_values)?;

        let mut first = Part::after(&prompt);
        if !forced_prefix.is_empty() {
            let closing = if first == Part::Reasoning { "\n</think>\n\n" } else { "" };
            prompt.reserve_exact(closing.len() + forced_prefix.len());
            prompt.extend([closing, &forced_prefix]);
            first = Part::Content;
        }
        let has_tools = !conversation.tools.is_empty();
        let is_parsed = |marker: &str| has_tools || !tool_calls::markers().any(|it| it == marker);
        let syntax = Syntax {
            special_markers: self
                .special_markers
                .iter()
                .copied()
                .filter(|(_, marker)| is_parsed(marker))
                .collect(),
            tools: conversation.tools.clone(),
            is_one_call: conversation.one_call_at_most
                || matches!(conversation.tool_choice, ToolChoice::Required(Some(_))),
            has_bare_calls: has_tools && knows_tools && !tool_calls::is_marked_in(template.text()),
        };
        let reply =
            ReplyParser::new(self.tokenizer.vocabulary().decoder(), syntax, first, &forced_prefix);
        let held = prompt.capacity() + size_of_val(conversation.tools.as_slice());
        let limits = limits.less(held, "the prompt")?;
        Ok((self.tokenizer.0.encode_bare(&prompt, limits)?, reply))
    }
}
