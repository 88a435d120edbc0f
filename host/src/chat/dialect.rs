//! What a chat template expects of its messages. Some of that shows in its source. The rest is found
//! by rendering a short probe, and only for a conversation that depends on it.

use std::collections::BTreeMap;

use forebay_text::{ChatTemplate, Limits, TextError};

use super::conversation::Conversation;
use super::family::{Family, GEMMA, HARMONY, HERMES, LFM2};
use super::history;
use super::message::{ChatMessage, Role, ToolCall};
use super::tool::Tool;
use crate::error::Error;

/// Beside `reasoning_content`, which every template gets.
const REASONING_NAMES: [&str; 4] = ["reasoning", "thinking", "thought", "tool_plan"];
const FIRST: &str = "probe_start";
const PROBE: &str = "probe_value";
const PROBE_ARGUMENTS: &str = r#"{"probe_key": "probe_value"}"#;
const PROBE_PARAMETERS: &str = r#"{"type": "object", "required": ["probe_key"],
    "properties": {"probe_key": {"type": "string", "description": "A key"}}}"#;
/// The probe's values.
const PROBE_BYTES: usize = 16 << 10;

/// How past calls reach the prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PastCalls {
    /// As `tool_calls`, with objects for arguments.
    Objects,
    /// As `tool_calls`, with JSON text for arguments.
    Texts,
    /// In the content, as the family writes them.
    Written,
    /// In the content, and their results as the user's: the template knows nothing of either.
    Inlined,
}

#[derive(Clone, Debug)]
pub(super) struct Dialect {
    pub family: &'static Family,
    /// If it does not, the tools are described in the system message.
    pub reads_tools: bool,
    pub past_calls: PastCalls,
    /// Whether arguments that are no object can be passed as they are.
    pub takes_any_arguments: bool,
    /// Whether a system message may follow another role's.
    pub takes_late_system: bool,
    /// gpt-oss's template shows one call of a message, and either its content or its reasoning.
    pub has_channels: bool,
    pub reasoning_names: Vec<&'static str>,
    /// Mistral's reasoning is a part of the content.
    pub has_thinking_parts: bool,
}

impl Dialect {
    /// `is_harmony` says whether the vocabulary has gpt-oss's channels.
    pub fn of(
        template: &ChatTemplate,
        is_harmony: bool,
        messages: &[ChatMessage],
        limits: Limits,
    ) -> Result<Self, Error> {
        let mut dialect = Self::read(template.text(), is_harmony);
        let leading = messages.iter().take_while(|it| it.role == Role::System).count();
        let turns = &messages[leading..];
        if turns.iter().any(|it| it.role == Role::System) {
            let mut probe = vec![ChatMessage::system(FIRST), ChatMessage::user("?")];
            // A template that counts turns may take one in the assistant's place, and nowhere else.
            if turns.split_last().is_some_and(|(_, it)| it.iter().any(|it| it.role != Role::User)) {
                probe.push(ChatMessage::assistant("?"));
                probe.extend([ChatMessage::system(PROBE), ChatMessage::user("?")]);
            } else {
                probe.push(ChatMessage::system(PROBE));
            }
            let prompt = dialect.probe(template, Conversation::new(probe), limits)?;
            dialect.takes_late_system = prompt.contains(FIRST) && prompt.contains(PROBE);
        }
        let has_calls = messages.iter().any(|message| !message.tool_calls.is_empty());
        if has_calls && dialect.past_calls == PastCalls::Objects {
            dialect.probe_calls(template, limits)?;
        }
        Ok(dialect)
    }

    fn read(source: &str, is_harmony: bool) -> Self {
        let reads_tools = source.contains("tools");
        let family = if is_harmony { &HARMONY } else { Family::of(source).unwrap_or(&HERMES) };
        let has_own_markers = family.openers[0] != HERMES.openers[0];
        let past_calls = if !reads_tools && !has_own_markers {
            PastCalls::Inlined
        } else if *family == LFM2 && !source.contains("tool_calls") {
            PastCalls::Written
        } else {
            PastCalls::Objects
        };
        let is_read = |name: &&str| {
            source.match_indices(name).any(|(at, _)| {
                let goes_on = |letter: char| letter.is_alphanumeric() || letter == '_';
                source[..at].ends_with(['.', '\'', '"'])
                    && !source[at + name.len()..].starts_with(goes_on)
            })
        };
        let compares_type =
            ["== 'thinking'", "== \"thinking\""].iter().any(|it| source.contains(it));
        Self {
            family: if past_calls == PastCalls::Inlined && !is_harmony { &HERMES } else { family },
            reads_tools,
            past_calls,
            takes_any_arguments: true,
            takes_late_system: true,
            has_channels: source.contains("<|channel|>"),
            reasoning_names: REASONING_NAMES.into_iter().filter(is_read).collect(),
            has_thinking_parts: source.contains("[THINK]") && compares_type,
        }
    }

    fn probe_calls(&mut self, template: &ChatTemplate, limits: Limits) -> Result<(), Error> {
        let call = ToolCall::new("a1b2c3d4e", "probe", PROBE_ARGUMENTS);
        let mut probe = Conversation::new(vec![
            ChatMessage::user("?"),
            ChatMessage::assistant("").with_tool_calls(vec![call.clone()]),
            ChatMessage::tool(call.id, "?"),
        ]);
        probe.tools.push(Tool::new("probe", "A probe", PROBE_PARAMETERS)?);
        let with =
            |past_calls| Self { past_calls, ..self.clone() }.probe(template, probe.clone(), limits);
        let of_object = with(PastCalls::Objects)?;
        let of_text = with(PastCalls::Texts)?;

        // A template that prints the object itself gives Python's form, which is not JSON.
        let takes_objects = of_object.contains(PROBE) && !of_object.contains("{'probe_key'");
        // Gemma 4's shows a text, but drops a list or a number.
        self.takes_any_arguments = of_text.contains(PROBE) && *self.family != GEMMA;
        if !takes_objects && of_text.contains(PROBE_ARGUMENTS) {
            self.past_calls = PastCalls::Texts;
        } else if !self.reads_tools && !of_object.contains(PROBE) {
            self.past_calls = PastCalls::Written;
        }
        Ok(())
    }

    /// The prompt, which is empty if the template refuses.
    fn probe(
        &self,
        template: &ChatTemplate,
        probe: Conversation,
        limits: Limits,
    ) -> Result<String, Error> {
        let limits = limits.less(PROBE_BYTES, "the conversation")?;
        let tools: Vec<_> = probe.tools.iter().map(|tool| tool.definition.clone()).collect();
        let variables = (!tools.is_empty()).then(|| ("tools".to_owned(), tools.into()));
        match template.render_with(
            history::values(&probe, self),
            BTreeMap::from_iter(variables),
            limits,
        ) {
            Err(TextError::Template { .. }) => Ok(String::new()),
            prompt => Ok(prompt?),
        }
    }
}
