//! Renders messages with the model's Jinja chat template, in the dialect that transformers uses.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use forebay_shared::size::Size;
use minijinja::{ErrorKind, Value};

use crate::environment::environment;
use crate::error::TextError;
use crate::limits::{Limits, Meter};
use crate::python::{self, Hooks, Store};
use crate::template_limits::{Allowance, Code, MAX_LINKS, MAX_TEMPLATE_BYTES, RenderLimits, Tally};

const TEMPLATE: &str = "the chat template";
const BUILT: &str = "what the chat template builds";

/// An upper bound on the heap that a template's map takes, if its values are strings of `text_bytes`
/// in all, with its slot in a list.
pub fn map_bytes(entries: usize, text_bytes: usize) -> usize {
    256 + 128 * entries + text_bytes
}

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

    /// Its text.
    #[doc(hidden)] // For `forebay`, which re-exports this type but does not promise this method.
    pub fn content(&self) -> &str {
        &self.content
    }
}

/// A Jinja chat template. It is compiled for each use, so a broken template does not stop a raw
/// prompt.
pub struct ChatTemplate {
    path: PathBuf,
    /// Empty if it is too long.
    text: String,
    is_too_long: bool,
    /// The variables that the checkpoint gives it, such as `bos_token`.
    constants: BTreeMap<&'static str, String>,
}

impl ChatTemplate {
    pub(crate) fn new(
        path: PathBuf,
        text: &str,
        constants: BTreeMap<&'static str, String>,
    ) -> Self {
        let is_too_long = text.len() > MAX_TEMPLATE_BYTES;
        let text = if is_too_long { "" } else { text };
        // Jinja reads every line ending as a line feed.
        Self {
            path,
            text: without_generation_tags(&text.replace("\r\n", "\n").replace('\r', "\n")),
            is_too_long,
            constants,
        }
    }

    /// The prompt after which the model writes the assistant's next turn.
    pub fn render(&self, messages: &[Message], limits: Limits) -> Result<String, TextError> {
        let values = messages.iter().map(|message| map_bytes(2, message.content.len())).sum();
        let limits = limits.less(values, "the conversation")?;
        let turns = messages.iter().map(|Message { role, content }| {
            Value::from_pairs([("role", *role), ("content", content.as_str())])
        });
        self.render_with(turns.collect(), BTreeMap::new(), limits)
    }

    /// The source of the template.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// What its compiled form takes of each rendering's limits.
    pub fn compiled_bytes(&self) -> usize {
        if self.is_too_long {
            return 0;
        }
        let max_tokens = Code::of(&self.text).max_tokens();
        Source::new(&self.text, Hooks::of(&self.text, max_tokens), max_tokens).compiled_bytes
    }

    /// As [`render`](Self::render), for messages of any shape and with more variables, such as
    /// `tools`. `limits` is what is left beside those values.
    pub fn render_with(
        &self,
        messages: Vec<Value>,
        more: BTreeMap<String, Value>,
        limits: Limits,
    ) -> Result<String, TextError> {
        if self.is_too_long {
            let max = Size(MAX_TEMPLATE_BYTES as u64);
            return Err(self.failed(format!("it is longer than {max}")));
        }
        let code = Code::of(&self.text);
        if code.longest_chain > MAX_LINKS {
            let reason = format!("it chains more than {MAX_LINKS} operators or branches");
            return Err(self.failed(reason));
        }
        // Rewriting takes less than compiling.
        limits.less(code.compiled_bytes, TEMPLATE)?;
        let count = messages.len() + more.get("tools").and_then(Value::len).unwrap_or(0);
        let variables = self.variables(messages, &more);
        let mut hooks = Hooks::of(&self.text, code.max_tokens());
        hooks.prints_floats = hooks.prints_floats || python::has_exponent(&variables);
        let source = Source::new(&self.text, hooks, code.max_tokens());
        let room = limits.less(source.compiled_bytes, TEMPLATE)?.bytes;
        let bounds = RenderLimits::new(&self.text, &variables, count, room);
        if bounds.exceeds_room {
            // Only a template that is frugal with one message is trusted with the fuel for many.
            let message = Value::from_pairs([("role", "user"), ("content", "?")]);
            let variables = self.variables(vec![message], &BTreeMap::new());
            let bounds = RenderLimits::new(&self.text, &variables, 1, room);
            match self.run(&source, &variables, &bounds, &Arc::default()) {
                Err(Failure::ShortOfFuel) => {
                    return Err(self.diagnose(source, &variables, 1, limits));
                }
                Err(Failure::Other(error @ TextError::NoRoom { .. })) => return Err(error),
                _ => {}
            }
        }
        self.run(&source, &variables, &bounds, &Arc::default()).map_err(|failure| match failure {
            Failure::ShortOfFuel => self.diagnose(source, &variables, count, limits),
            Failure::Other(error) => error,
        })
    }

    /// Renders again with its loops counted, to learn what the fuel went on.
    fn diagnose(
        &self,
        source: Source,
        variables: &Value,
        count: usize,
        limits: Limits,
    ) -> TextError {
        let Source { text, hooks, max_tokens, .. } = source;
        drop(text);
        let source = Source::new(&self.text, Hooks { counts_loops: true, ..hooks }, max_tokens);
        let Some(room) = limits.bytes.checked_sub(source.compiled_bytes) else {
            return TextError::NoRoom { what: BUILT };
        };
        let bounds = RenderLimits::new(&self.text, variables, count, room);
        let tally = Arc::default();
        let _ = self.run(&source, variables, &bounds, &tally);
        tally.idle_turns(&bounds).map_or(TextError::NoRoom { what: BUILT }, |turns| {
            self.failed(format!("it takes too much time: it was still looping after {turns} turns"))
        })
    }

    fn variables(&self, messages: Vec<Value>, more: &BTreeMap<String, Value>) -> Value {
        let variables = [
            ("messages", Value::from(messages)),
            ("add_generation_prompt", true.into()),
            ("tools", ().into()),
            ("documents", ().into()),
        ];
        let constants = self.constants.iter().map(|(&name, text)| (name, text.as_str().into()));
        let more = more.iter().map(|(name, value)| (name.as_str(), value.clone()));
        Value::from_pairs(variables.into_iter().chain(constants).chain(more))
    }

    fn run(
        &self,
        source: &Source,
        variables: &Value,
        bounds: &RenderLimits,
        tally: &Arc<Tally>,
    ) -> Result<String, Failure> {
        let mut output = Output {
            text: String::new(),
            meter: Meter::new(bounds.output_room),
            max_bytes: bounds.output_bytes,
            is_too_long: false,
        };
        let allowance = Arc::new(Allowance::new(bounds.value_room));
        let store = Store::new(source.hooks.has_mutation.then(|| Arc::clone(&allowance)));
        let rendered = environment(bounds.fuel, &allowance, &store).and_then(|mut jinja| {
            python::install(&mut jinja, source.hooks, &store, tally);
            let variables = match source.hooks.has_mutation {
                true => store.adopt(None, variables, &[])?,
                false => variables.clone(),
            };
            let template = jinja.template_from_named_str("template", &source.text)?;
            template.render_captured_to(variables, &mut output).map(drop)
        });
        let Err(cause) = rendered else { return Ok(output.text) };
        Err(Failure::Other(match cause.kind() {
            _ if output.is_too_long => {
                let max = Size(output.max_bytes as u64);
                self.failed(format!("it wrote more than {max}, the limit for these messages"))
            }
            _ if allowance.is_spent() => TextError::NoRoom { what: BUILT },
            ErrorKind::WriteFailure => TextError::NoRoom { what: BUILT },
            ErrorKind::OutOfFuel if bounds.is_short_of_room => return Err(Failure::ShortOfFuel),
            ErrorKind::OutOfFuel => {
                self.failed(format!("it takes too much time or memory: {cause}"))
            }
            _ => self.failed(cause.to_string()),
        }))
    }

    fn failed(&self, reason: String) -> TextError {
        TextError::Template { path: self.path.clone(), reason }
    }
}

/// A template as MiniJinja gets it.
struct Source {
    text: String,
    hooks: Hooks,
    max_tokens: usize,
    compiled_bytes: usize,
}

impl Source {
    fn new(template: &str, hooks: Hooks, max_tokens: usize) -> Self {
        let mut text = python::rewrite(template, hooks, max_tokens);
        text.shrink_to_fit();
        Self {
            compiled_bytes: Code::of(&text).compiled_bytes + text.len(),
            text,
            hooks,
            max_tokens,
        }
    }
}

enum Failure {
    /// More room would have bought more fuel.
    ShortOfFuel,
    Other(TextError),
}

/// The prompt as it is written, which stops the template at its limit.
struct Output {
    text: String,
    meter: Meter,
    max_bytes: usize,
    is_too_long: bool,
}

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.is_too_long = self.text.len() + bytes.len() > self.max_bytes;
        if self.is_too_long {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        // MiniJinja writes whole strings.
        let text = str::from_utf8(bytes).map_err(io::Error::other)?;
        self.meter.append(&mut self.text, text, BUILT).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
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
