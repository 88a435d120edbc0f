//! Renders a conversation with the model's Jinja template, in the dialect that transformers uses.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};

use super::TextError;
use super::tojson::tojson;

/// The instructions that a template may run: real ones take some hundreds for each message.
const BASE_FUEL: u64 = 1_000_000;
const FUEL_PER_MESSAGE: u64 = 20_000;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    role: &'static str,
    content: String,
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system", content: content.into() }
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user", content: content.into() }
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant", content: content.into() }
    }
}

/// Kept as text and compiled for each use, so a broken template does not stop a raw prompt.
pub(crate) struct ChatTemplate {
    path: PathBuf,
    text: String,
    special_tokens: BTreeMap<&'static str, String>,
}

impl ChatTemplate {
    pub(super) fn new(
        path: PathBuf,
        text: &str,
        special_tokens: BTreeMap<&'static str, String>,
    ) -> Self {
        // Jinja reads every line ending as a line feed.
        Self {
            path,
            text: without_generation_tags(&text.replace("\r\n", "\n").replace('\r', "\n")),
            special_tokens,
        }
    }

    /// The prompt after which the model writes the assistant's next turn.
    pub fn render(&self, messages: &[Message]) -> Result<String, TextError> {
        let turns = messages.iter().map(|Message { role, content }| {
            Value::from_pairs([("role", *role), ("content", content.as_str())])
        });
        self.render_with(turns.collect(), BTreeMap::new())
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The same for messages of any shape, and with more variables, such as `tools`.
    pub fn render_with(
        &self,
        messages: Vec<Value>,
        more: BTreeMap<String, Value>,
    ) -> Result<String, TextError> {
        let tools = more.get("tools").and_then(Value::len).unwrap_or(0);
        let fuel = BASE_FUEL + FUEL_PER_MESSAGE * (messages.len() + tools) as u64;
        let variables = [
            ("messages", Value::from(messages)),
            ("add_generation_prompt", true.into()),
            ("tools", ().into()),
            ("documents", ().into()),
        ];
        let tokens = self.special_tokens.iter().map(|(&name, piece)| (name, piece.as_str().into()));
        let more = more.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let variables = Value::from_pairs(variables.into_iter().chain(tokens).chain(more));

        environment(fuel)
            .and_then(|jinja| jinja.render_named_str("template", &self.text, variables))
            .map_err(|cause| TextError::Template {
                path: self.path.clone(),
                reason: cause.to_string(),
            })
    }
}

fn environment(fuel: u64) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(fuel));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", tojson);
    // Templates ask whether `tools` is iterable, and in Python `None` is not.
    jinja.add_test("iterable", |value: &Value| {
        value.kind() != ValueKind::None && value.try_iter().is_ok()
    });
    jinja.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    jinja.add_function("strftime_now", strftime_now);
    Ok(jinja)
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("time format {format:?}")))?;
    Ok(text)
}

/// `{% generation %}` marks text for training and prints its body, as a bare `{% with %}` does.
fn without_generation_tags(template: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => part.replacen("generation", "with", 1),
            _ => part.to_owned(),
        }
    };
    template.split_inclusive("{%").map(rewrite).collect()
}
