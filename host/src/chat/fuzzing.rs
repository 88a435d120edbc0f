//! The reply parser, as the fuzzer reaches it.

use forebay_text::Vocabulary;

use super::reply::{Part, ReplyDelta, ReplyParser, Syntax, THINKING};
use super::signatures::Signatures;

const TOOLS: &str = r#"[{"type": "function", "function": {"name": "f",
    "parameters": {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}}}}}]"#;

/// The reasoning, the content and the tool calls of an answer that comes in `chunks`. The low bits
/// of `mode` allow bare calls, allow only one call, start in reasoning, and set stop strings.
pub fn parse_reply(vocabulary: &Vocabulary, mode: u8, chunks: &[&str]) -> [String; 3] {
    let [has_bare_calls, is_one_call, is_reasoning, has_stops] =
        [1, 2, 4, 8].map(|bit| mode & bit != 0);
    let tools: Vec<_> = serde_json::from_str(TOOLS).expect("it is JSON");
    let tools = Signatures::new(&tools, |_, _| false);
    let syntax = Syntax { tools, has_bare_calls, is_one_call, ..Syntax::default() };
    let part = if is_reasoning { Part::Reasoning(THINKING[0][1]) } else { Part::Start };
    let stops = ["\n\n", "é."].into_iter().filter(|_| has_stops).map(String::from);
    let mut parser = ReplyParser::new(vocabulary.clone(), vocabulary.decoder(), syntax, part, "")
        .stop_at(stops.collect());
    let mut deltas: Vec<_> = chunks.iter().flat_map(|chunk| parser.read(chunk, false)).collect();
    deltas.extend(parser.finish());
    joined(deltas)
}

/// Reasoning, content and calls.
pub(super) fn joined(deltas: Vec<ReplyDelta>) -> [String; 3] {
    let mut parts = <[String; 3]>::default();
    for delta in deltas {
        match delta {
            ReplyDelta::Reasoning(text) => parts[0] += &text,
            ReplyDelta::Content(text) => parts[1] += &text,
            ReplyDelta::ToolCall(call) => parts[2] += &format!("{}{}", call.name, call.arguments),
        }
    }
    parts
}
