//! Each family is tried under a template with its real one's structure, and a script of tokens.

mod answers;
mod dsml;
mod families;
mod gemma;
mod grammars;
mod prompts;

use std::fs;
use std::path::Path;

use forebay_checkpoint::Checkpoint;
use serde_json::{Value, json};

use super::fuzzing::joined;
use super::reply::thinking_markers;
use super::*;

const PLAIN: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
/// The tokens before it are the bytes.
const EOS: u32 = 256;

/// What a vocabulary makes of the markers.
#[derive(Clone, Copy, Debug)]
enum Markers {
    Spelled,
    /// Tokens that print.
    Added,
    Special,
}

fn codec(template: &str) -> ChatCodec {
    codec_with(template, Markers::Spelled)
}

fn codec_with(template: &str, markers: Markers) -> ChatCodec {
    let mut added = vec![("</s>", true), ("<|im_start|>", true)];
    if template.contains("<|channel|>") {
        let harmony = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"];
        added.extend(harmony.map(|name| (name, true)));
    } else if !matches!(markers, Markers::Spelled) {
        let names = thinking_markers().chain(tool_calls::markers());
        let names = names.filter(|it| !it.contains("function") && !it.contains("parameter"));
        // DSML's tags are text around one token.
        let names = names.filter(|&it| it == invoke::DSML || !it.contains(invoke::DSML));
        let names: std::collections::BTreeSet<_> = names.collect();
        added.extend(names.into_iter().map(|name| (name, matches!(markers, Markers::Special))));
    }
    let added = added.into_iter().zip(EOS..).map(|((content, special), id)| {
        json!({"id": id, "content": content, "special": special, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false})
    });
    let bytes = (0..=255u8).map(|byte| (format!("<0x{byte:02X}>"), Value::from(byte)));
    let tokenizer = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": Value::from_iter(bytes)},
    });

    let from = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/text/smollm");
    let folder = tempfile::tempdir().unwrap();
    fs::copy(from.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let tokenizer = forebay_text::Tokenizer::load(&Checkpoint::open(folder.path()).unwrap());
    ChatCodec::new(crate::Tokenizer(tokenizer.unwrap()), &[EOS])
}

fn tool(name: &str, parameters: Value) -> Tool {
    let function = json!({"name": name, "parameters": parameters});
    serde_json::from_value(json!({"type": "function", "function": function})).unwrap()
}

fn conversation(messages: Value) -> Conversation {
    let mut conversation = Conversation::new(serde_json::from_value(messages).unwrap());
    let properties = json!({"zip": {"type": "string"}, "n": {"type": "integer"}});
    conversation.tools = vec![tool("f", json!({"properties": properties}))];
    conversation
}

fn question() -> Conversation {
    conversation(json!([{"role": "user", "content": "Hi"}]))
}

fn spelled(codec: &ChatCodec, tokens: &[u32]) -> String {
    let vocabulary = codec.tokenizer().vocabulary();
    String::from_utf8(tokens.iter().flat_map(|&it| vocabulary.spelling(it)).copied().collect())
        .unwrap()
}

fn prompt(template: &str, conversation: &Conversation) -> String {
    let codec = codec(template);
    spelled(&codec, &codec.encode(conversation, Limits::NONE).unwrap().prompt)
}

fn deltas(mut reply: ReplyParser, tokens: &[u32]) -> Vec<ReplyDelta> {
    let mut deltas: Vec<_> = tokens.iter().flat_map(|&token| reply.push(token)).collect();
    deltas.extend(reply.finish());
    deltas
}

fn calls(deltas: Vec<ReplyDelta>) -> Vec<ToolCall> {
    let call = |delta| if let ReplyDelta::ToolCall(call) = delta { Some(call) } else { None };
    deltas.into_iter().filter_map(call).collect()
}

fn tokens(codec: &ChatCodec, text: &str) -> Vec<u32> {
    codec.encode_bare(text, Limits::NONE).unwrap()
}

/// Holds that the parts are the same for a text that comes whole, and token by token.
fn read(codec: &ChatCodec, conversation: &Conversation, stops: &[&str], text: &str) -> [String; 3] {
    let stops = stops.iter().map(|stop| stop.to_string()).collect();
    let reply = codec.encode(conversation, Limits::NONE).unwrap().reply.stop_at(stops);
    let parts = joined(deltas(reply.clone(), &tokens(codec, text)));
    assert_eq!(joined(reply.clone().read(text, true)), parts, "{text}");
    parts
}
