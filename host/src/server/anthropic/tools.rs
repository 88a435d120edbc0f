//! The tools of a Messages request, and which of them the model sees. One with `defer_loading` stays
//! out of the prompt until the conversation names it.

use crate::chat::{Conversation, Tool, ToolChoice};
use crate::server::api_error::ApiError;
use crate::server::fields::Fields;
use crate::server::object::Object;
use crate::server::transcript::append;

pub(super) struct Toolbox<'a>(Vec<Entry<'a>>);

struct Entry<'a> {
    name: &'a str,
    definition: Object<'a>,
    is_loaded: bool,
}

impl<'a> Toolbox<'a> {
    pub fn read(fields: &'a Fields) -> Result<Self, ApiError> {
        let entries = Object::list_of(fields, "tools")?.into_iter().map(Entry::new);
        entries.collect::<Result<_, _>>().map(Self)
    }

    pub fn set_loaded(&mut self, name: &str, is_loaded: bool) {
        let named = self.0.iter_mut().filter(|entry| entry.name == name);
        named.for_each(|entry| entry.is_loaded = is_loaded);
    }

    /// Adds or removes the tool that a system message names or defines.
    pub fn change(&mut self, tool: Object<'a>, is_added: bool) -> Result<(), ApiError> {
        match tool.kind() {
            Some("tool_reference") => self.set_loaded(tool.text("name")?, is_added),
            Some("tool_definition") => {
                let entry =
                    Entry { is_loaded: is_added, ..Entry::new(tool.object("definition")?)? };
                self.0.retain(|old| old.name != entry.name);
                self.0.push(entry);
            }
            _ => return Err(tool.unsupported("tool_reference or tool_definition")),
        }
        Ok(())
    }

    /// Gives the conversation its tools and its tool choice.
    pub fn offer(
        mut self,
        fields: &Fields,
        conversation: &mut Conversation,
    ) -> Result<(), ApiError> {
        let choice = Object::of(fields, "tool_choice")?;
        conversation.one_call_at_most = choice.flag("disable_parallel_tool_use")?;
        conversation.tool_choice = match choice.kind() {
            _ if choice.is_absent() => ToolChoice::Auto,
            Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("any") => ToolChoice::Required,
            Some("tool") => {
                self.set_loaded(choice.text("name")?, true);
                ToolChoice::Function(choice.text("name")?.to_owned())
            }
            _ => return Err(choice.unsupported("auto, any, tool or none")),
        };
        let loaded = self.0.iter().filter(|entry| entry.is_loaded);
        conversation.tools = loaded.map(Entry::tool).collect::<Result<_, _>>()?;
        Ok(())
    }
}

impl<'a> Entry<'a> {
    fn new(definition: Object<'a>) -> Result<Self, ApiError> {
        // The other types run on Anthropic's servers, or have schemas that only its models know.
        if definition.kind().is_some_and(|kind| kind != "custom") {
            return Err(definition.unsupported("tools with an `input_schema`"));
        }
        let is_loaded = !definition.flag("defer_loading")?;
        Ok(Self { name: definition.text("name")?, definition, is_loaded })
    }

    fn tool(&self) -> Result<Tool, ApiError> {
        let definition = self.definition;
        let mut description =
            definition.optional_text("description")?.unwrap_or_default().to_owned();
        for example in definition.list("input_examples")? {
            append(&mut description, &format!("Example: {}", example.value));
        }
        let tool = Tool::new(self.name, &description, &definition.json("input_schema")?);
        let tool = tool.map_err(|error| definition.error(error.public_message()))?;
        Ok(tool.strict(definition.flag("strict")?))
    }
}
