//! A streaming parser that splits an answer into content, reasoning (`<think>`) and tool calls, and
//! ends it at a stop string.
//!
//! Text that may yet turn out to be a marker or a stop string is held back. So the deltas, joined,
//! are the same however the tokens cut the text.

use forebay_text::Decoder;

use super::json::Json;
use super::tool_calls::{self, TOOL_CALL_FORMATS, ToolCall, ToolCallFormat};

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";

pub(super) const MARKERS: [&str; 2] = [THINK, END_THINK];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ReplyDelta {
    Content(String),
    Reasoning(String),
    ToolCall(ToolCall),
}

/// What the text at hand belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Part {
    /// Nothing has shown yet whether the model will think.
    Start,
    Content,
    Reasoning,
    /// Tool calls, in the format that opens with this marker.
    Calls(&'static str),
}

impl Part {
    /// The part that a prompt leaves open.
    pub fn after(prompt: &str) -> Self {
        if prompt.trim_end().ends_with(THINK) { Self::Reasoning } else { Self::Start }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Syntax {
    /// The markers that are special tokens, which a decoder does not print.
    pub special_markers: Vec<(u32, &'static str)>,
    /// With none, nothing is a call.
    pub tools: Vec<Json>,
    /// An answer that starts with `{` is a tool call.
    pub has_bare_calls: bool,
    /// The answer ends with its first call.
    pub is_one_call: bool,
}

#[derive(Debug)]
pub(crate) struct ReplyParser {
    decoder: Decoder,
    syntax: Syntax,
    stops: Vec<String>,
    part: Part,
    pending: String,
    /// The white space around a marker belongs to the marker.
    follows_marker: bool,
    is_stopped: bool,
}

fn call_format(open: &str) -> &'static ToolCallFormat {
    TOOL_CALL_FORMATS.iter().find(|format| format.open == open).unwrap_or(&tool_calls::BARE)
}

impl ReplyParser {
    /// `forced_prefix` is the start of the answer that was written for the model.
    pub(super) fn new(decoder: Decoder, syntax: Syntax, part: Part, forced_prefix: &str) -> Self {
        let pending = forced_prefix.to_owned();
        let follows_marker = part == Part::Reasoning;
        Self {
            decoder,
            syntax,
            stops: Vec::new(),
            part,
            pending,
            follows_marker,
            is_stopped: false,
        }
    }

    /// The content ends before the first of these.
    pub fn stop_at(self, mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, ..self }
    }

    /// Whether a stop string has come, or the one call that was asked for. Later tokens are ignored.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// The text that is held back: a tool call so far, or what may become a marker or a stop string.
    pub fn held_bytes(&self) -> usize {
        self.pending.len()
    }

    pub fn push(&mut self, token: u32) -> Vec<ReplyDelta> {
        let text = self.decoder.push(token);
        let marker = self.syntax.special_markers.iter().find(|(id, _)| *id == token);
        self.read(marker.map_or(&text, |(_, marker)| *marker), false)
    }

    /// What was held back.
    pub fn finish(&mut self) -> Vec<ReplyDelta> {
        let text = self.decoder.finish();
        self.read(&text, true)
    }

    pub(super) fn read(&mut self, text: &str, is_last: bool) -> Vec<ReplyDelta> {
        let mut deltas = Vec::new();
        self.pending.push_str(text);
        while !self.is_stopped && self.read_part(is_last, &mut deltas) {}
        deltas
    }

    /// Emits what is certain of the current part. Returns whether another part has begun.
    fn read_part(&mut self, is_last: bool, deltas: &mut Vec<ReplyDelta>) -> bool {
        if self.follows_marker {
            self.pending = self.pending.trim_start().to_owned();
            self.follows_marker = self.pending.is_empty();
        }
        if self.part == Part::Start {
            return self.read_start(is_last);
        }
        let markers = self.markers();
        let stops = self.stops.iter().filter(|_| self.part == Part::Content).map(String::as_str);
        let first_marker =
            markers.iter().filter_map(|&it| Some((self.pending.find(it)?, it))).min();
        let first_stop = stops.clone().filter_map(|stop| self.pending.find(stop)).min();

        if let Some(end) = first_stop.filter(|&stop| first_marker.is_none_or(|(at, _)| stop <= at))
        {
            self.emit(end, false, deltas);
            self.is_stopped = true;
        } else if let Some((at, marker)) = first_marker {
            let next = if self.part == Part::Content { Part::Calls(marker) } else { Part::Content };
            let end = self.pending[..at].trim_end().len();
            self.emit(end, true, deltas);
            self.is_stopped =
                self.syntax.is_one_call && matches!(deltas.last(), Some(ReplyDelta::ToolCall(_)));
            self.pending.drain(..at - end + marker.len());
            self.part = next;
            self.follows_marker = true;
            return true;
        } else if is_last {
            self.emit(self.pending.len(), false, deltas);
        } else if matches!(self.part, Part::Content | Part::Reasoning) {
            let certain =
                &self.pending[..partial_match_start(&self.pending, markers.iter().copied())];
            let certain = if markers.is_empty() { certain } else { certain.trim_end() };
            self.emit(certain.len().min(partial_match_start(&self.pending, stops)), false, deltas);
        }
        false
    }

    fn read_start(&mut self, is_last: bool) -> bool {
        let start = self.pending.trim_start();
        self.part = if let Some(thought) = start.strip_prefix(THINK) {
            self.pending = thought.to_owned();
            self.follows_marker = true;
            Part::Reasoning
        } else if THINK.starts_with(start) && !is_last {
            return false;
        } else if self.syntax.has_bare_calls && start.starts_with('{') {
            Part::Calls(tool_calls::BARE.open)
        } else {
            Part::Content
        };
        true
    }

    /// What can end the current part.
    fn markers(&self) -> Vec<&'static str> {
        match self.part {
            Part::Reasoning => vec![END_THINK],
            Part::Calls(open) => call_format(open).close.into_iter().collect(),
            _ if self.syntax.tools.is_empty() => Vec::new(),
            _ => TOOL_CALL_FORMATS.iter().map(|format| format.open).collect(),
        }
    }

    /// A tool call that cannot be parsed is emitted as content.
    fn emit(&mut self, end: usize, is_closed: bool, deltas: &mut Vec<ReplyDelta>) {
        let text: String = self.pending.drain(..end).collect();
        match &self.part {
            Part::Calls(open) => {
                let ToolCallFormat { close, parse, .. } = call_format(open);
                match parse(&text, &self.syntax.tools).filter(|calls| !calls.is_empty()) {
                    Some(calls) => {
                        let max = if self.syntax.is_one_call { 1 } else { calls.len() };
                        deltas.extend(calls.into_iter().take(max).map(ReplyDelta::ToolCall));
                    }
                    None => {
                        let close = close.filter(|_| is_closed).unwrap_or_default();
                        deltas.push(ReplyDelta::Content(format!("{open}{text}{close}")));
                    }
                }
            }
            _ if text.is_empty() => {}
            Part::Start | Part::Content => deltas.push(ReplyDelta::Content(text)),
            Part::Reasoning => deltas.push(ReplyDelta::Reasoning(text)),
        }
    }
}

/// The start of the longest suffix of `text` that could grow into one of `strings`.
fn partial_match_start<'a>(text: &str, strings: impl Iterator<Item = &'a str>) -> usize {
    let starts = strings.flat_map(|it| it.char_indices().map(move |(end, _)| &it[..end]));
    text.len() - starts.filter(|start| text.ends_with(start)).map(str::len).max().unwrap_or(0)
}
