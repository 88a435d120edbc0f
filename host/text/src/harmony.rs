//! Rewrites answers in gpt-oss's Harmony format with the tags that other models use.
//!
//! Such an answer is a run of messages, each `HEADER<|message|>BODY<|end|>`, whose header names a
//! channel and perhaps a recipient. Reasoning comes out inside `<think>`, a call inside
//! `<tool_call>`, and anything else as it is.

use crate::spec::TokenizerSpec;

/// The ids of the tokens that give an answer its structure.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Markers {
    channel: u32,
    constrain: Option<u32>,
    message: u32,
    end: u32,
}

impl Markers {
    pub fn of(spec: &TokenizerSpec) -> Option<Self> {
        let id = |name| Some(spec.added.iter().find(|(_, token)| token.content == name)?.0);
        Some(Self {
            channel: id("<|channel|>")?,
            constrain: id("<|constrain|>"),
            message: id("<|message|>")?,
            end: id("<|end|>")?,
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Harmony {
    markers: Markers,
    part: Part,
}

#[derive(Clone, Debug)]
enum Part {
    Header(String),
    Body { closing: &'static str },
}

impl Harmony {
    /// The prompt has ended inside the first header.
    pub fn new(markers: Markers) -> Self {
        Self { markers, part: Part::Header(String::new()) }
    }

    /// What to print for `token`, which on its own would print `text`.
    pub fn push(&mut self, token: u32, text: String) -> String {
        let Markers { channel, constrain, message, end } = self.markers;
        match &mut self.part {
            _ if token == end => return self.close().into(),
            Part::Body { .. } => return text,
            Part::Header(header) if token == message => {
                let (opening, closing) = tags(header);
                self.part = Part::Body { closing };
                return opening;
            }
            Part::Header(header) if token == channel || Some(token) == constrain => {
                header.push(' ')
            }
            Part::Header(header) => header.push_str(&text),
        }
        String::new()
    }

    /// Ends the message at hand.
    pub fn close(&mut self) -> &'static str {
        match std::mem::replace(&mut self.part, Part::Header(String::new())) {
            Part::Body { closing } => closing,
            Part::Header(_) => "",
        }
    }
}

/// What goes before and after the body of a message.
fn tags(header: &str) -> (String, &'static str) {
    let mut words = header.split_whitespace();
    if let Some(recipient) = words.clone().find_map(|word| word.strip_prefix("to=")) {
        let name = serde_json::Value::from(recipient.trim_start_matches("functions."));
        (format!("<tool_call>\n{{\"name\": {name}, \"arguments\": "), "}\n</tool_call>")
    } else if words.any(|word| word == "analysis") {
        ("<think>".into(), "</think>")
    } else {
        (String::new(), "")
    }
}
