//! Renders a conversation through its chat template, up to where the model takes over.

use forebay_text::{ChatTemplate, Limits, TextError};

use super::conversation::{Conversation, Ending};
use super::dialect::Dialect;
use super::effort;
use super::family::GEMMA;
use super::history::{self, CONTINUE_TAG};
use super::json::Json;
use super::tool::Tool;
use crate::error::Error;

pub(super) fn render(
    template: &ChatTemplate,
    dialect: &Dialect,
    conversation: &Conversation,
    thinking: Option<bool>,
    limits: Limits,
) -> Result<String, Error> {
    let limits = limits.less(history::values_bytes(conversation, dialect), "the conversation")?;
    let tools = if dialect.reads_tools { conversation.offered_tools() } else { &[] };
    let attempt = |definition: fn(&Tool) -> Json, limits| {
        let mut variables = conversation.variables.clone();
        let mut set = |name: &str, value: Json| variables.insert(name.to_owned(), value);
        if let Some(level) = &conversation.reasoning_effort {
            set(effort::VARIABLE, effort::for_template(level, template.text()).into());
        }
        if let Some(thinking) = thinking {
            set("enable_thinking", thinking.into());
            set("thinking", thinking.into());
        }
        if !tools.is_empty() {
            set("tools", tools.iter().map(definition).collect::<Vec<_>>().into());
        }
        if conversation.ending != Ending::NewTurn {
            set("add_generation_prompt", false.into());
        }
        template.render_with(history::values(conversation, dialect), variables, limits)
    };
    let mut prompt = match attempt(|tool| tool.definition.clone(), limits) {
        Err(refusal @ TextError::Template { .. }) if !tools.is_empty() => {
            let limits = limits.less(tools.iter().map(Tool::completed_bytes).sum(), "the tools")?;
            attempt(Tool::completed, limits).map_err(|_| refusal)?
        }
        prompt => prompt?,
    };
    // Gemma 4's template closes a turn that has calls, their results and content, and opens no other.
    let is_closed = *dialect.family == GEMMA && prompt.ends_with("<turn|>\n");
    if is_closed && conversation.ending == Ending::NewTurn {
        const NEW_TURN: &str = "<|turn>model\n";
        prompt.reserve_exact(NEW_TURN.len());
        prompt.push_str(NEW_TURN);
    }
    if conversation.ending == Ending::Continue {
        let end = prompt.rfind(CONTINUE_TAG.trim_end()).ok_or_else(|| {
            Error::usage(
                "the chat template does not show the last message, so it cannot be continued",
            )
        })?;
        // A template that trims a message would have trimmed this one.
        let is_trimmed = !prompt[end..].starts_with(CONTINUE_TAG);
        prompt.truncate(if is_trimmed { prompt[..end].trim_end().len() } else { end });
    }
    Ok(prompt)
}
