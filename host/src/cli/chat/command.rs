//! Tells a chat's commands from its messages. No line that starts with one slash reaches the model.

use std::str::FromStr;

use crate::Error;
use crate::cli::sampling_flags::SamplingOverrides;

pub(super) const GREETING: &str =
    "/help lists the commands; Ctrl-C stops an answer, and Ctrl-D leaves";

pub(super) const HELP: &str = "\
/clear           starts again, with the same system prompt
/undo            takes back the last message and its answer
/retry           answers the last message again
/set             shows the settings
/set NAME VALUE  changes temperature, top-k, top-p, min-p, repeat-penalty, presence-penalty,
                 frequency-penalty, seed, max-tokens, thinking or system
/exit            leaves, as Ctrl-D does
//text           sends /text to the model
\\ at the end of a line continues the message, and Ctrl-C stops an answer";

#[derive(Debug, PartialEq)]
pub(super) enum Command {
    Say(String),
    Nothing,
    Exit,
    Help,
    Clear,
    Undo,
    Retry,
    ShowSettings,
    Set(Setting),
}

#[derive(Debug, PartialEq)]
pub(super) enum Setting {
    Sampling(SamplingOverrides),
    MaxTokens(Option<usize>),
    Thinking(Option<bool>),
    System(Option<String>),
}

/// The first word, and what follows it.
fn first_word(text: &str, ends_word: fn(char) -> bool) -> (&str, &str) {
    let (word, rest) = text.split_once(ends_word).unwrap_or((text, ""));
    (word, rest.trim())
}

/// The start of what the user typed, for a message.
fn quoted(text: &str) -> String {
    format!("`{}`", text.chars().take(40).collect::<String>().escape_debug())
}

impl Command {
    pub fn parse(mut line: String) -> Result<Self, Error> {
        let text = line.trim();
        if text.starts_with("//") {
            line.remove(line.len() - line.trim_start().len());
            return Ok(Self::Say(line));
        }
        if !text.starts_with('/') {
            return Ok(if text.is_empty() { Self::Nothing } else { Self::Say(line) });
        }
        let (name, rest) = first_word(text, char::is_whitespace);
        let command = match name {
            "/set" if !rest.is_empty() => return Setting::parse(rest).map(Self::Set),
            "/set" => Self::ShowSettings,
            "/exit" | "/quit" | "/bye" => Self::Exit,
            "/help" | "/?" => Self::Help,
            "/clear" => Self::Clear,
            "/undo" => Self::Undo,
            "/retry" => Self::Retry,
            _ => {
                return Err(Error::usage(format!(
                    "there is no command {}\n\
                     /help lists them; start with // to send a line that starts with /",
                    quoted(name)
                )));
            }
        };
        match rest {
            "" => Ok(command),
            _ => Err(Error::usage(format!("{name} takes nothing after it\ngive it alone"))),
        }
    }
}

impl Setting {
    fn parse(text: &str) -> Result<Self, Error> {
        let (name, value) = first_word(text, |it| it.is_whitespace() || it == '=');
        // Ollama's form.
        let (name, value) = match name {
            "parameter" => first_word(value, char::is_whitespace),
            _ => (name, value),
        };
        let name = &name.replace('_', "-");
        let mut sampling = SamplingOverrides::default();
        match name.as_str() {
            "temperature" => sampling.temperature = number(name, value)?,
            "top-k" => sampling.top_k = number(name, value)?,
            "top-p" => sampling.top_p = number(name, value)?,
            "min-p" => sampling.min_p = number(name, value)?,
            "repeat-penalty" | "repetition-penalty" => {
                sampling.repeat_penalty = number(name, value)?
            }
            "presence-penalty" => sampling.presence_penalty = number(name, value)?,
            "frequency-penalty" => sampling.frequency_penalty = number(name, value)?,
            "seed" => sampling.seed = number(name, value)?,
            "max-tokens" if value == "none" => return Ok(Self::MaxTokens(None)),
            "max-tokens" => return number(name, value).map(Self::MaxTokens),
            "thinking" => {
                return match value {
                    "on" | "off" => Ok(Self::Thinking(Some(value == "on"))),
                    "default" => Ok(Self::Thinking(None)),
                    _ => Err(bad_value(name, value, "on, off or default")),
                };
            }
            "system" => {
                return match value {
                    "" => Err(bad_value(name, value, "its text, or none")),
                    _ => Ok(Self::System((value != "none").then(|| value.to_owned()))),
                };
            }
            _ => {
                let name = quoted(name);
                return Err(Error::usage(format!("there is no setting {name}\n/help lists them")));
            }
        }
        Ok(Self::Sampling(sampling))
    }
}

fn number<T: FromStr>(name: &str, value: &str) -> Result<Option<T>, Error> {
    let expected =
        if "0.5".parse::<T>().is_ok() { "a number" } else { "a whole number, 0 or more" };
    value.parse().map(Some).map_err(|_| bad_value(name, value, expected))
}

fn bad_value(name: &str, value: &str, expected: &str) -> Error {
    Error::usage(format!("{name} cannot be {}\ngive {expected}", quoted(value)))
}
