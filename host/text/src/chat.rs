//! Renders messages with the model's Jinja chat template, in the dialect that transformers uses.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use forebay_shared::size::Size;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State};

use crate::error::TextError;
use crate::template_limits::{
    MAX_LINKS, MAX_TEMPLATE_BYTES, RenderLimits, charge, charge_for_text, longest_chain,
    python_method,
};
use crate::tojson::tojson;

/// The most that a byte of a time format prints: `%+` gives 35.
const TIME_BYTES_PER_BYTE: usize = 18;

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

/// A Jinja chat template. It is compiled for each use, so a broken template does not stop a raw
/// prompt.
pub struct ChatTemplate {
    path: PathBuf,
    /// Empty if it is too long.
    text: String,
    is_too_long: bool,
    special_tokens: BTreeMap<&'static str, String>,
}

impl ChatTemplate {
    pub(crate) fn new(
        path: PathBuf,
        text: &str,
        special_tokens: BTreeMap<&'static str, String>,
    ) -> Self {
        let is_too_long = text.len() > MAX_TEMPLATE_BYTES;
        let text = if is_too_long { "" } else { text };
        // Jinja reads every line ending as a line feed.
        Self {
            path,
            text: without_generation_tags(&text.replace("\r\n", "\n").replace('\r', "\n")),
            is_too_long,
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

    /// The source of the template.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// As [`render`](Self::render), for messages of any shape and with more variables, such as
    /// `tools`.
    pub fn render_with(
        &self,
        messages: Vec<Value>,
        more: BTreeMap<String, Value>,
    ) -> Result<String, TextError> {
        let tools = more.get("tools").and_then(Value::len).unwrap_or(0);
        let count = messages.len() + tools;
        let variables = [
            ("messages", Value::from(messages)),
            ("add_generation_prompt", true.into()),
            ("tools", ().into()),
            ("documents", ().into()),
        ];
        let tokens = self.special_tokens.iter().map(|(&name, piece)| (name, piece.as_str().into()));
        let more = more.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let variables = Value::from_pairs(variables.into_iter().chain(tokens).chain(more));

        let failed = |reason| TextError::Template { path: self.path.clone(), reason };
        if self.is_too_long {
            return Err(failed(format!("it is longer than {}", Size(MAX_TEMPLATE_BYTES as u64))));
        }
        if longest_chain(&self.text) > MAX_LINKS {
            return Err(failed(format!("it chains more than {MAX_LINKS} operators or branches")));
        }
        let RenderLimits { fuel, output_bytes } = RenderLimits::new(&self.text, &variables, count);
        let prompt = environment(fuel)
            .and_then(|jinja| jinja.render_named_str("template", &self.text, variables))
            .map_err(|cause| match cause.kind() {
                ErrorKind::OutOfFuel => {
                    failed(format!("it takes too much time or memory: {cause}"))
                }
                _ => failed(cause.to_string()),
            })?;
        if prompt.len() > output_bytes {
            let found = Size(prompt.len() as u64);
            let max = Size(output_bytes as u64);
            return Err(failed(format!(
                "it wrote {found}, and the limit for these messages is {max}"
            )));
        }
        Ok(prompt)
    }
}

fn environment(fuel: u64) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(fuel));
    jinja.set_unknown_method_callback(python_method);
    jinja.add_filter("tojson", tojson);
    // Templates ask whether `tools` is iterable, and in Python `None` is not.
    jinja.add_test("iterable", |value: &Value| {
        value.kind() != ValueKind::None && value.try_iter().is_ok()
    });
    jinja.add_function("raise_exception", |state: &State, message: &Value| -> Result<(), Error> {
        charge_for_text(state, message, 1)?;
        Err(Error::new(ErrorKind::InvalidOperation, message.to_string()))
    });
    jinja.add_function("strftime_now", strftime_now);
    Ok(jinja)
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    charge(state, format.len() * TIME_BYTES_PER_BYTE)?;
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
