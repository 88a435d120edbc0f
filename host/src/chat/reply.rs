//! A streaming parser that splits an answer into content, reasoning and tool calls, and ends it at a
//! stop string.
//!
//! Text that may yet turn out to be a marker or a stop string is held back. So the deltas, joined,
//! are the same however the tokens cut the text.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use forebay_text::{Decoder, Vocabulary};

use super::message::ToolCall;
use super::pending::Pending;
use super::signatures::{Signatures, hash};
use super::tool_calls::{self, END_TOOL_CALL, FUNCTION, TOOL_CALL_FORMATS, ToolCallFormat};

/// The markers around reasoning: most families', Mistral's and Gemma 4's.
pub(super) const THINKING: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], THOUGHT_CHANNEL];
pub(super) const THOUGHT_CHANNEL: [&str; 2] = ["<|channel>thought", "<channel|>"];
/// What gpt-oss writes between its reasoning and its answer.
const END_OF_ANALYSIS: &str = "<|end|><|start|>assistant<|channel|>final<|message|>";
const MAX_ID_BYTES: usize = 256;

/// The parts of [`THINKING`] that may be one token each. A channel's name is plain text.
pub(super) fn thinking_markers() -> impl Iterator<Item = &'static str> {
    THINKING.into_iter().flatten().map(|marker| marker.trim_end_matches("thought"))
}

/// The next piece of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyDelta {
    /// Text for the user.
    Content(String),
    /// What the model thinks before it answers.
    Reasoning(String),
    /// A whole call, with an id that no other call of the conversation has.
    ToolCall(ToolCall),
}

/// What the text at hand belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) enum Part {
    /// Nothing has shown yet whether the model will think.
    Start,
    Content,
    /// With the marker that ends it.
    Reasoning(&'static str),
    /// Text that is held from its opening marker on. If it proves to be no call, it goes back to the
    /// reasoning that it interrupted, or else to the content.
    Calls {
        format: &'static ToolCallFormat,
        interrupted: Option<&'static str>,
    },
}

#[derive(Clone, Debug, Default)]
pub(super) struct Syntax {
    /// The markers that are special tokens, which a decoder does not print.
    pub special_markers: Vec<(u32, &'static str)>,
    /// With none, nothing is a call.
    pub tools: Signatures,
    /// If a grammar holds the calls: the markers that it watches. Nothing else is a call then.
    pub held_openers: Option<&'static [&'static str]>,
    /// An answer that starts with `{` is a tool call.
    pub has_bare_calls: bool,
    /// The answer ends with its first call.
    pub is_one_call: bool,
    pub is_harmony: bool,
    /// Gemma 4 may open or close its [`THOUGHT_CHANNEL`] in the content too.
    pub has_late_thoughts: bool,
    /// The hashes of the ids that calls have.
    pub ids: BTreeSet<u64>,
}

/// Parses one answer, token by token.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    vocabulary: Vocabulary,
    decoder: Decoder,
    syntax: Syntax,
    stops: Vec<String>,
    part: Part,
    pending: Pending,
    /// The white space around a marker belongs to the marker.
    follows_marker: bool,
    /// Closing markers that the model may still write for parts that a call has ended.
    stray_markers: Vec<&'static str>,
    is_stopped: bool,
    matched_stop: Option<usize>,
}

impl ReplyParser {
    /// `forced_prefix` is the start of the answer that was written for the model.
    pub(super) fn new(
        vocabulary: Vocabulary,
        decoder: Decoder,
        syntax: Syntax,
        part: Part,
        forced_prefix: &str,
    ) -> Self {
        let mut pending = Pending::default();
        pending.push(forced_prefix);
        Self {
            vocabulary,
            decoder,
            syntax,
            stops: Vec::new(),
            part,
            pending,
            follows_marker: matches!(part, Part::Reasoning(_)),
            stray_markers: Vec::new(),
            is_stopped: false,
            matched_stop: None,
        }
    }

    /// For an answer that goes on in the middle of a text, whose white space counts.
    pub(super) fn mid_text(self) -> Self {
        Self { follows_marker: false, ..self }
    }

    /// The answer ends before the first of these in its content. One that spells a marker or a
    /// special token also ends reasoning or a call.
    #[must_use]
    pub fn stop_at(self, mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, ..self }
    }

    /// Whether a stop string has come, or the one call that was asked for. Later tokens are ignored.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// The stop string that ended the answer.
    pub fn stop_string(&self) -> Option<&str> {
        self.matched_stop.map(|index| self.stops[index].as_str())
    }

    /// While the model is reasoning, the text with which it would stop.
    pub fn reasoning_end(&self) -> Option<&'static str> {
        let Part::Reasoning(close) = self.part else { return None };
        Some(if self.syntax.is_harmony { END_OF_ANALYSIS } else { close })
    }

    /// The text that is held back: a tool call so far, or what may become a marker or a stop string.
    pub fn held_bytes(&self) -> usize {
        self.pending.text().len()
    }

    /// What `token` makes certain.
    pub fn push(&mut self, token: u32) -> Vec<ReplyDelta> {
        let text = self.decoder.push(token);
        if let Some(&(_, marker)) = self.syntax.special_markers.iter().find(|(id, _)| *id == token)
        {
            return self.read(marker, false);
        }
        let name = self.vocabulary.spelling(token);
        if text.is_empty() && self.vocabulary.printed(token).is_empty() && !name.is_empty() {
            let name = String::from_utf8_lossy(name);
            self.stops.iter().any(|stop| self.pending.push_hidden(&name, stop));
        }
        self.read(&text, false)
    }

    /// What was held back, once the tokens have ended.
    pub fn finish(&mut self) -> Vec<ReplyDelta> {
        let text = self.decoder.finish();
        self.read(&text, true)
    }

    pub(super) fn read(&mut self, text: &str, is_last: bool) -> Vec<ReplyDelta> {
        let mut deltas = Vec::new();
        self.pending.push(text);
        while !self.is_stopped && self.read_part(is_last, &mut deltas) {}
        deltas
    }

    /// Emits what is certain of the current part. Returns whether another part has begun.
    fn read_part(&mut self, is_last: bool, deltas: &mut Vec<ReplyDelta>) -> bool {
        if self.follows_marker {
            self.pending.trim_start();
            self.follows_marker = self.pending.text().is_empty();
        }
        if let Part::Start = self.part {
            return self.read_start(is_last);
        }
        let text = self.pending.text();
        let markers = self.markers();
        let applies = |stop: &str| {
            matches!(self.part, Part::Content)
                || self.pending.has_hidden()
                || markers.iter().any(|marker| stop.contains(marker))
        };
        let stops =
            self.stops.iter().map(String::as_str).zip(0..).filter(|(stop, _)| applies(stop));
        let first_stop =
            stops.clone().filter_map(|(it, index)| Some((text.find(it)?, index))).min();
        let partial_stop = self.pending.partial_match_start(stops.map(|(stop, _)| stop));
        let first_marker = self.first_marker(&markers, is_last);

        match (first_stop, first_marker) {
            (Some((end, index)), _) if first_marker.is_none_or(|(at, _)| end <= at) => {
                self.emit(end, deltas);
                self.is_stopped = true;
                self.matched_stop = Some(index);
            }
            (_, Some((at, marker))) if is_last || at < partial_stop => {
                self.cross(at, marker, deltas);
                return true;
            }
            _ if is_last => self.emit(text.len(), deltas),
            (_, None) if !matches!(self.part, Part::Calls { .. }) => {
                let certain = &text[..self.pending.partial_match_start(markers.iter().copied())];
                let certain = if markers.is_empty() { certain } else { certain.trim_end() };
                self.emit(certain.len().min(partial_stop), deltas);
            }
            _ => {}
        }
        false
    }

    fn read_start(&mut self, is_last: bool) -> bool {
        let start = self.pending.text().trim_start();
        let is_stop = |marker: &str| self.stops.iter().any(|stop| stop.trim() == marker);
        let mut pairs = THINKING.into_iter().filter(|[open, _]| !is_stop(open));
        self.part = if let Some([open, close]) = pairs.clone().find(|[it, _]| start.starts_with(it))
        {
            self.pending.trim_start();
            self.pending.take(open.len());
            self.follows_marker = true;
            Part::Reasoning(close)
        } else if !is_last && pairs.any(|[open, _]| open.starts_with(start)) {
            return false;
        } else if self.syntax.has_bare_calls && start.starts_with('{') {
            Part::Calls { format: &tool_calls::BARE, interrupted: None }
        } else {
            Part::Content
        };
        true
    }

    /// What can end the current part.
    fn markers(&self) -> Vec<&'static str> {
        let Syntax { tools, held_openers, .. } = &self.syntax;
        let is_opener =
            |open: &&str| !tools.is_empty() && held_openers.is_none_or(|it| it.contains(open));
        let openers = TOOL_CALL_FORMATS.iter().map(|format| format.open).filter(is_opener);
        match self.part {
            Part::Calls { format, interrupted } => {
                format.close.into_iter().chain(interrupted).collect()
            }
            Part::Reasoning(close) => openers.chain([close]).collect(),
            Part::Start | Part::Content => {
                let late = THOUGHT_CHANNEL.into_iter().filter(|_| self.syntax.has_late_thoughts);
                openers.chain(self.stray_markers.iter().copied()).chain(late).collect()
            }
        }
    }

    /// A marker inside a call's value counts only if the answer ends without another.
    fn first_marker(
        &self,
        markers: &[&'static str],
        is_last: bool,
    ) -> Option<(usize, &'static str)> {
        let text = self.pending.text();
        let found =
            markers.iter().flat_map(|&it| text.match_indices(it).map(move |(at, _)| (at, it)));
        let Part::Calls { format, .. } = self.part else { return found.min() };
        let is_outside =
            |&(at, _): &(usize, _)| !tool_calls::ends_in_value(body(format, &text[..at]));
        found.clone().filter(is_outside).min().or_else(|| found.min().filter(|_| is_last))
    }

    /// Ends the current part at a marker.
    fn cross(&mut self, at: usize, marker: &'static str, deltas: &mut Vec<ReplyDelta>) {
        if let Part::Calls { format, interrupted } = self.part {
            let text = self.pending.take(at);
            let is_call = self.emit_calls(format, &text, deltas);
            let ends_reasoning = interrupted == Some(marker);
            self.pending.take(marker.len());
            if is_call {
                self.stray_markers.extend(interrupted.filter(|_| !ends_reasoning));
                if format.open == FUNCTION && !self.stray_markers.contains(&END_TOOL_CALL) {
                    self.stray_markers.push(END_TOOL_CALL);
                }
            } else {
                let text = if ends_reasoning { text.trim_end().to_owned() } else { text + marker };
                deltas.push(text_delta(interrupted.is_some(), text));
            }
            self.follows_marker = is_call || ends_reasoning;
            self.part =
                interrupted.filter(|_| !self.follows_marker).map_or(Part::Content, Part::Reasoning);
            return;
        }
        let end = self.pending.text()[..at].trim_end().len();
        self.emit(end, deltas);
        let reasoning = if let Part::Reasoning(close) = self.part { Some(close) } else { None };
        if let Some(format) = TOOL_CALL_FORMATS.iter().find(|format| format.open == marker) {
            self.part = Part::Calls { format, interrupted: reasoning };
        } else {
            self.pending.take(at - end + marker.len());
            self.stray_markers.retain(|&stray| stray != marker);
            let [open, close] = THOUGHT_CHANNEL;
            self.part = if marker == open { Part::Reasoning(close) } else { Part::Content };
            self.follows_marker = true;
        }
    }

    fn emit(&mut self, end: usize, deltas: &mut Vec<ReplyDelta>) {
        let text = self.pending.take(end);
        let part = self.part;
        let is_reasoning = match part {
            _ if text.is_empty() => return,
            Part::Calls { format, .. } if self.emit_calls(format, &text, deltas) => return,
            Part::Calls { interrupted, .. } => interrupted.is_some(),
            part => matches!(part, Part::Reasoning(_)),
        };
        deltas.push(text_delta(is_reasoning, text));
    }

    /// Returns whether the text is calls.
    fn emit_calls(
        &mut self,
        format: &ToolCallFormat,
        text: &str,
        deltas: &mut Vec<ReplyDelta>,
    ) -> bool {
        let Syntax { tools, held_openers, is_one_call, ids, .. } = &mut self.syntax;
        let calls = (format.parse)(body(format, text), tools).unwrap_or_default();
        let is_known = held_openers.is_none() || calls.iter().all(|call| tools.has(&call.name));
        if calls.is_empty() || !is_known {
            return false;
        }
        for mut call in calls.into_iter().take(if *is_one_call { 1 } else { usize::MAX }) {
            let is_usable = |id: &str| {
                (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(|it| it.is_ascii_graphic())
            };
            while !is_usable(&call.id) || !ids.insert(hash(&call.id)) {
                // Nine letters and digits suit every template.
                call.id = format!("{:09x}", RandomState::new().hash_one(()) >> 28);
            }
            deltas.push(ReplyDelta::ToolCall(call));
        }
        self.is_stopped = *is_one_call;
        true
    }
}

/// The text of calls, without their opening marker.
fn body<'a>(format: &ToolCallFormat, text: &'a str) -> &'a str {
    text.trim_start().strip_prefix(format.open).unwrap_or(text).trim()
}

fn text_delta(is_reasoning: bool, text: String) -> ReplyDelta {
    if is_reasoning { ReplyDelta::Reasoning(text) } else { ReplyDelta::Content(text) }
}
