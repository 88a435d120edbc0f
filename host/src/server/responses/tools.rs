//! The tools of a Responses request. A chat template knows only a flat list of functions, so a custom
//! tool becomes a function of one string, and a namespace becomes a prefix of its tools' names.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::chat::{Conversation, Tool, ToolCall, ToolChoice};
use crate::server::api_error::ApiError;
use crate::server::fields::{Fields, invalid};
use crate::server::object::Object;
use crate::server::transcript::append;

/// The parameter that holds a custom tool's text.
pub(super) const CUSTOM_ARGUMENT: &str = "input";

/// The types of the tools that run on OpenAI's servers, or whose schemas only its models know. Codex
/// lists some in every request. A date may follow each.
const BUILT_IN: [&str; 15] = [
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "computer_use_preview",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video_read",
    "web_search",
    "web_search_preview",
];

/// The tools that the model sees, by which its calls are mapped back.
#[derive(Default)]
pub(super) struct Toolbox(Vec<Entry>);

struct Entry {
    flat_name: String,
    name: String,
    namespace: Option<String>,
    is_custom: bool,
}

/// A call as the client's tool takes it.
pub(super) struct Call {
    pub id: String,
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
    /// A function's arguments, or a custom tool's text.
    pub payload: String,
}

pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.to_owned(),
    }
}

impl Toolbox {
    /// Gives the conversation its tools and its tool choice.
    pub fn offer(
        fields: &Fields,
        added: Vec<Object<'_>>,
        conversation: &mut Conversation,
    ) -> Result<Self, ApiError> {
        let (choice, allowed) = choice(fields)?;
        conversation.tool_choice = choice;
        let mut toolbox = Self::default();
        for outer in Object::list_of(fields, "tools")?.into_iter().chain(added) {
            let (namespace, members) = match outer.text("type")? {
                "namespace" => (Some(outer.text("name")?), outer.list("tools")?),
                _ => (None, vec![outer]),
            };
            for tool in callable(members)? {
                let entry = Entry::new(tool, namespace)?;
                if allowed.as_ref().is_none_or(|names| names.contains(&entry.flat_name)) {
                    conversation.tools.push(entry.function(tool)?);
                    toolbox.0.push(entry);
                }
            }
        }
        let offered: BTreeSet<_> = toolbox.0.iter().map(|entry| &entry.flat_name).collect();
        match allowed.iter().flatten().find(|name| !offered.contains(name)) {
            Some(name) => {
                Err(invalid("tool_choice", format_args!("no tool is named `{name:.64}`")))
            }
            None => Ok(toolbox),
        }
    }

    pub fn call(&self, call: ToolCall) -> Call {
        let entry = self.find(&call.name);
        let is_custom = entry.is_some_and(|entry| entry.is_custom);
        let text = || {
            let arguments = serde_json::from_str::<Value>(&call.arguments).ok()?;
            Some(arguments[CUSTOM_ARGUMENT].as_str()?.to_owned())
        };
        Call {
            // A tool that gets the wrong arguments tells the model so.
            payload: is_custom.then(text).flatten().unwrap_or(call.arguments),
            id: call.id,
            name: entry.map_or(call.name, |entry| entry.name.clone()),
            namespace: entry.and_then(|entry| entry.namespace.clone()),
            is_custom,
        }
    }

    /// A response's `tools`: those that the model was offered, without their schemas.
    pub fn list_json(&self) -> Vec<Value> {
        self.0.iter().map(Entry::json).collect()
    }

    pub fn choice_json(&self, choice: &ToolChoice) -> Value {
        match choice {
            ToolChoice::None => "none".into(),
            ToolChoice::Required => "required".into(),
            ToolChoice::Function(name) => self.find(name).map(Entry::json).into(),
            _ => "auto".into(),
        }
    }

    fn find(&self, flat_name: &str) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.flat_name == flat_name)
    }
}

/// `tools`, without the [`BUILT_IN`] ones.
fn callable(tools: Vec<Object<'_>>) -> Result<Vec<Object<'_>>, ApiError> {
    let mut callable = Vec::new();
    for tool in tools {
        let is_built_in = |kind: &str| {
            BUILT_IN.contains(&kind.trim_end_matches(|it: char| it == '_' || it.is_ascii_digit()))
        };
        match tool.kind() {
            Some("function" | "custom") => callable.push(tool),
            Some(kind) if is_built_in(kind) => {}
            _ => return Err(tool.unsupported("function or custom")),
        }
    }
    Ok(callable)
}

impl Entry {
    fn new(tool: Object<'_>, namespace: Option<&str>) -> Result<Self, ApiError> {
        /// The API's limit. Each tool has a copy of its namespace's name.
        const MAX_NAMESPACE_BYTES: usize = 128;
        if namespace.is_some_and(|namespace| namespace.len() > MAX_NAMESPACE_BYTES) {
            return Err(
                tool.error(format_args!("a namespace's name may have {MAX_NAMESPACE_BYTES} bytes"))
            );
        }
        let name = tool.text("name")?;
        Ok(Self {
            flat_name: flat_name(namespace, name),
            name: name.to_owned(),
            namespace: namespace.map(String::from),
            is_custom: tool.kind() == Some("custom"),
        })
    }

    fn function(&self, tool: Object<'_>) -> Result<Tool, ApiError> {
        let mut description = tool.optional_text("description")?.unwrap_or_default().to_owned();
        let parameters = if self.is_custom {
            let format = tool.object("format")?;
            if format.kind() == Some("grammar") {
                let syntax = format.text("syntax")?;
                append(
                    &mut description,
                    &format!("`{CUSTOM_ARGUMENT}` must match this {syntax} grammar:"),
                );
                append(&mut description, format.text("definition")?);
            } else if !format.is_absent() && format.kind() != Some("text") {
                return Err(format.unsupported("text or grammar"));
            }
            let properties = json!({CUSTOM_ARGUMENT: {"type": "string"}});
            json!({"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]})
                .to_string()
        } else if tool.value["parameters"].is_null() {
            json!({"type": "object", "properties": {}}).to_string()
        } else {
            tool.json("parameters")?
        };
        let function = Tool::new(&self.flat_name, &description, &parameters);
        let function = function.map_err(|error| tool.error(error.public_message()))?;
        Ok(function.strict(tool.flag("strict")?))
    }

    fn json(&self) -> Value {
        json!({"type": if self.is_custom { "custom" } else { "function" }, "name": self.flat_name})
    }
}

/// The choice, and the names to which it narrows the tools if it does.
fn choice(fields: &Fields) -> Result<(ToolChoice, Option<BTreeSet<String>>), ApiError> {
    let mode = |mode| match mode {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" => Ok(ToolChoice::Required),
        _ => Err(invalid("tool_choice", "give auto, none, required or one of `tools`")),
    };
    if let Some(name) = fields["tool_choice"].as_str() {
        return Ok((mode(name)?, None));
    }
    let choice = Object::of(fields, "tool_choice")?;
    let name =
        |tool: Object<'_>| Ok(flat_name(tool.optional_text("namespace")?, tool.text("name")?));
    match choice.kind() {
        _ if choice.is_absent() => Ok((ToolChoice::Auto, None)),
        Some("function" | "custom") => Ok((ToolChoice::Function(name(choice)?), None)),
        Some("allowed_tools") => {
            let names = callable(choice.list("tools")?)?.into_iter().map(name);
            Ok((mode(choice.text("mode")?)?, Some(names.collect::<Result<_, _>>()?)))
        }
        _ => Err(choice.unsupported("function, custom or allowed_tools")),
    }
}
