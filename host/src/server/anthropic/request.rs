//! Reads the body of a Messages request. A field that would change the answer is obeyed or refused.

use serde_json::json;

use super::messages;
use super::response::Writer;
use super::tools::Toolbox;
use crate::Grammar;
use crate::chat::{ChatMessage, Conversation, Ending, Role};
use crate::server::api_error::ApiError;
use crate::server::completion::{Completion, Defaults, Parsed, Prompt, Task};
use crate::server::fields::Fields;
use crate::server::object::Object;
use crate::server::settings::Settings;
use crate::server::{openai, reasoning};

/// What needs a server that keeps conversations or runs tools, and a field of OpenAI's APIs.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("mcp_servers", "[]"),
    ("container", "null"),
    ("compaction", "null"),
    ("thread", "null"),
    ("resumption", "null"),
    ("parallel_tool_calls", "true"),
];

pub(super) fn parse(body: &[u8], settings: &Settings) -> Parsed {
    let defaults = &settings.defaults;
    let fields = Fields::parse(body)?;
    let conversation = conversation(&fields, defaults)?;
    let grammar_field = Some(if conversation.format.is_some() { "output_config" } else { "tools" });
    let base = Completion::new(Prompt::Chat(conversation), defaults);
    let completion = Completion {
        sampling: fields.sampling(defaults.sampling)?,
        max_tokens: fields.max_tokens(&["max_tokens"], defaults)?.unwrap_or(base.max_tokens),
        stops: fields.stops("stop_sequences")?,
        thinking_budget: reasoning::budget(Object::of(&fields, "thinking")?, "budget_tokens")?,
        grammar_field,
        ..base
    };
    let writer = Writer::new(&settings.model_name, fields.flag("stream")?, completion.max_tokens);
    Ok(Task::Generate(completion, Box::new(writer)))
}

pub(super) fn parse_count(body: &[u8], settings: &Settings) -> Parsed {
    let conversation = conversation(&Fields::parse(body)?, &settings.defaults)?;
    Ok(Task::Count(Prompt::Chat(conversation), |tokens| json!({"input_tokens": tokens})))
}

fn conversation(fields: &Fields, defaults: &Defaults) -> Result<Conversation, ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    openai::refuse_own_fields(fields)?;
    let config = Object::of(fields, "output_config")?;
    if !config.object("task_budget")?.is_absent() {
        return Err(config.error("`task_budget` is not supported; leave it out"));
    }
    let mut toolbox = Toolbox::read(fields)?;
    let history = messages::read(fields, &mut toolbox)?;
    let mut conversation = Conversation::new(history.messages);
    toolbox.offer(fields, &mut conversation)?;
    edit_context(fields, &mut conversation.messages)?;

    let last = conversation.messages.last();
    if last.is_some_and(|last| last.role == Role::Assistant) {
        conversation.ending = Ending::Continue;
    }
    conversation.format =
        format(config.object("format")?)?.or(format(Object::of(fields, "output_format")?)?);
    conversation.reasoning_effort = match history.effort.or(config.optional_text("effort")?) {
        None => None,
        Some(level @ ("low" | "medium" | "high" | "xhigh" | "max")) => Some(level.to_owned()),
        Some(_) => return Err(config.needs("effort", "low, medium, high, xhigh or max")),
    };
    let switch = reasoning::switch(Object::of(fields, "thinking")?)?;
    let asked = reasoning::set_variables(fields, &mut conversation)?.or(switch);
    // The API's default is no thinking, and its clients then take the first block for text.
    conversation.thinking = asked.or(defaults.thinking).or(Some(false));
    Ok(conversation)
}

fn format(format: Object<'_>) -> Result<Option<Grammar>, ApiError> {
    match format.kind() {
        _ if format.is_absent() => Ok(None),
        Some("json_schema") => Ok(Some(Grammar::json_schema(&format.json("schema")?))),
        _ => Err(format.unsupported("json_schema")),
    }
}

/// Of the edits in `context_management`, only that of thinking needs no count of tokens.
fn edit_context(fields: &Fields, messages: &mut [ChatMessage]) -> Result<(), ApiError> {
    for edit in Object::of(fields, "context_management")?.list("edits")? {
        if !edit.kind().is_some_and(|kind| kind.starts_with("clear_thinking_")) {
            return Err(edit.unsupported("clear_thinking_20251015"));
        }
        let keep = &edit.value["keep"];
        let turns = match keep["value"].as_u64() {
            _ if keep == "all" || keep["type"] == "all" => continue,
            _ if keep.is_null() => 1,
            Some(turns) => turns as usize,
            None => return Err(edit.needs("keep", "all, or a number of thinking turns")),
        };
        let thoughts = messages.iter_mut().rev().filter(|turn| turn.reasoning.is_some());
        thoughts.skip(turns).for_each(|turn| turn.reasoning = None);
    }
    Ok(())
}
