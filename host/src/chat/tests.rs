//! Answers are written here as each family's template writes past ones.

use std::fs;
use std::path::Path;

use forebay_checkpoint::Checkpoint;
use forebay_text::Tokenizer;
use serde_json::{Value, json};

use super::*;

const PLAIN: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";

fn codec(template: &str) -> ChatCodec {
    let from = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/text/smollm");
    let folder = tempfile::tempdir().unwrap();
    for file in ["model.safetensors", "tokenizer.json"] {
        fs::copy(from.join(file), folder.path().join(file)).unwrap();
    }
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    ChatCodec::new(
        crate::Tokenizer(Tokenizer::load(&Checkpoint::open(folder.path()).unwrap()).unwrap()),
        &[],
    )
}

fn conversation(messages: Value) -> Conversation {
    let tools = r#"[{"type": "function", "function": {"name": "f",
        "parameters": {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}}}}}]"#;
    Conversation {
        messages: serde_json::from_value(messages).unwrap(),
        tools: serde_json::from_str(tools).unwrap(),
        ..Conversation::default()
    }
}

fn question() -> Conversation {
    conversation(json!([{"role": "user", "content": "Hi"}]))
}

#[test]
fn a_conversation_is_refused_at_either_limit() {
    let codec = codec(PLAIN);
    let many = conversation(json!(vec![json!({"role": "user", "content": "a"}); 2000]));
    let encode =
        |tokens, bytes| codec.encode(&many, Limits { tokens, bytes }).map(|it| it.prompt.len());
    let count = encode(usize::MAX, encoding_bytes(64 << 10)).unwrap();
    assert!(encode(count - 1, usize::MAX).unwrap_err().is_too_many_tokens());
    assert_eq!(encode(count, 500_000).unwrap_err().kind(), crate::ErrorKind::DoesNotFit);
}

fn prompt(template: &str, conversation: &Conversation) -> String {
    let codec = codec(template);
    let mut parser = codec.raw_reply();
    let tokens = codec.encode(conversation, Limits::NONE).unwrap().prompt;
    joined(tokens.into_iter().flat_map(|token| parser.push(token)).collect())[1].clone()
}

/// Reasoning, content and calls.
fn joined(deltas: Vec<ReplyDelta>) -> [String; 3] {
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

/// Holds that the parts are the same for a text that comes whole, and by the character.
fn read(codec: &ChatCodec, conversation: &Conversation, stops: &[&str], text: &str) -> [String; 3] {
    let stops: Vec<_> = stops.iter().map(|stop| stop.to_string()).collect();
    let [mut whole, mut slow] = [(); 2]
        .map(|()| codec.encode(conversation, Limits::NONE).unwrap().reply.stop_at(stops.clone()));
    let mut deltas: Vec<_> =
        text.chars().flat_map(|it| slow.read(&it.to_string(), false)).collect();
    deltas.extend(slow.finish());
    let parts = joined(whole.read(text, true));
    assert_eq!(joined(deltas), parts, "{text}");
    parts
}

#[test]
fn every_tool_call_format_is_parsed() {
    let codec = codec("{{ tools | length }}");
    for text in [
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"zip\": \"7\", \"n\": 7}}\n</tool_call>\n",
        "<tool_call>\n<function=f>\n<parameter=zip>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>f\n<arg_key>zip</arg_key>\n<arg_value>7</arg_value>\n<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
        r#"<|tool_call|>[{"name": "f", "arguments": {"zip": "7", "n": 7}}]"#,
        r#"{"name": "f", "parameters": {"zip": "7", "n": 7}}"#,
        r#"[TOOL_CALLS]f[ARGS]{"zip": "7", "n": 7}"#,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"zip\": \"7\", \"n\": 7}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        r#"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"zip": "7", "n": 7}<|tool_call_end|><|tool_calls_section_end|>"#,
        r#"<|tool_call_start|>[f(zip='7', n=7)]<|tool_call_end|>"#,
    ] {
        assert_eq!(
            read(&codec, &question(), &[], text),
            ["", "", r#"f{"zip":"7","n":7}"#],
            "{text}"
        );
    }
}

#[test]
fn reasoning_content_and_calls_are_kept_apart() {
    let call = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
    let text = format!("<think>\nHm <b>.\n</think>\n\nSo <think> é.\n{call}\n{call}");
    assert_eq!(
        read(&codec(PLAIN), &question(), &[], &text),
        ["Hm <b>.", "So <think> é.", "f{}f{}"]
    );
    assert_eq!(read(&codec("<think>\n"), &question(), &[], "a</think>b"), ["a", "b", ""]);
}

#[test]
fn text_that_is_no_tool_call_stays_content() {
    let codec = codec(PLAIN);
    let without_tools = Conversation { tools: Vec::new(), ..question() };
    let broken = "<tool_call>{\"name\": f}</tool_call>";
    assert_eq!(read(&codec, &question(), &[], broken), ["", broken, ""]);
    let call = r#" <tool_call>{"name": "f", "arguments": {}}</tool_call> <"#;
    assert_eq!(read(&codec, &without_tools, &[], call), ["", call, ""]);
}

#[test]
fn content_ends_before_a_stop_string_and_reasoning_does_not() {
    let read = |stops, text| read(&codec(PLAIN), &question(), stops, text);
    assert_eq!(read(&["éb", ""], "<think>éb</think>aéé éb c"), ["éb", "aéé ", ""]);
    assert_eq!(read(&["abc"], "xab"), ["", "xab", ""]);
}

#[test]
fn templates_get_tools_calls_and_the_thinking_switch() {
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": null, "tool_calls":
            [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"zip\":\"7\",\"n\":1}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "sunny"},
    ]);
    let conversation = Conversation { thinking: Some(false), ..conversation(messages) };
    let template = "{{ tools[0].function.parameters.properties | list }} {{ messages[0].role }} \
        {{ messages[1].tool_calls[0].function.arguments | tojson }} {{ enable_thinking }}";
    assert_eq!(
        prompt(template, &conversation),
        r#"['zip', 'n'] system {"zip": "7", "n": 1} False"#
    );

    let inlined = prompt(PLAIN, &conversation);
    assert!(
        inlined.starts_with("[system]Be brief.\n\nYou can use these functions:\n{\"name\":\"f\"")
    );
    assert!(inlined.ends_with(
        "[assistant]<tool_call>\n{\"name\":\"f\",\"arguments\":{\"zip\":\"7\",\"n\":1}}\n</tool_call>\
         [user]<tool_response>\nsunny\n</tool_response>"
    ));
}

#[test]
fn a_required_tool_call_gets_a_forced_prefix() {
    let forced = Conversation { tool_choice: ToolChoice::Function("f".into()), ..question() };
    assert!(prompt(PLAIN, &forced).ends_with("Hi<tool_call>\n{\"name\": \"f\", \"arguments\":"));
    assert_eq!(read(&codec(PLAIN), &forced, &[], " {\"n\": 2}}"), ["", "", r#"f{"n":2}"#]);
    assert_eq!(read(&codec(PLAIN), &forced, &[], "{}}</tool_call> more"), ["", "", "f{}"]);
}

#[test]
fn without_parallel_calls_the_first_call_ends_the_answer() {
    let codec = codec(PLAIN);
    let single = Conversation { one_call_at_most: true, ..question() };
    let call = r#"{"name": "f", "arguments": {}}"#;
    let tagged = format!("<tool_call>{call}</tool_call>").repeat(2);
    let listed = format!("<|tool_call|>[{call}, {call}]");
    for text in [tagged, listed] {
        assert_eq!(read(&codec, &single, &[], &text), ["", "", "f{}"]);
    }
}

#[test]
fn a_past_refusal_is_what_the_assistant_said() {
    let messages =
        json!([{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}]);
    let conversation = Conversation { tools: Vec::new(), ..conversation(messages) };
    assert_eq!(prompt(PLAIN, &conversation), "[assistant]No.");
}
