//! What is particular to DeepSeek's DSML: values that state their type, and a token inside each tag.

use super::families::Sample;
use super::grammars::Answer;
use super::prompts::after_calls;
use super::*;

const ALL_MARKERS: [Markers; 3] = [Markers::Spelled, Markers::Added, Markers::Special];

/// A call of `f` with the one parameter `a`. `$` stands for the token.
fn call(attribute: &str, value: &str) -> String {
    let text = format!(
        "\n\n<$tool_calls>\n<$invoke name=\"f\">\n\
         <$parameter name=\"a\"{attribute}>{value}</$parameter>\n</$invoke>\n</$tool_calls>"
    );
    text.replace('$', invoke::DSML)
}

fn marked(is_string: bool, value: &str) -> String {
    call(&format!(" string=\"{is_string}\""), value)
}

fn with_schema(schema: Value) -> Conversation {
    let tools = vec![tool("f", json!({"properties": {"a": schema}}))];
    Conversation { tools, ..question() }
}

#[test]
fn a_value_has_the_type_that_it_states_or_else_its_schemas() {
    let conversation = with_schema(json!({"type": "string"}));
    for markers in ALL_MARKERS {
        let codec = codec_with(&Sample::named("dsml-v4").template(), markers);
        for (text, value) in [
            (marked(true, " 7\n"), r#"" 7\n""#),
            (marked(true, "\"a\""), r#""\"a\"""#),
            (marked(true, "</$tool_calls>{\""), r#""</｜DSML｜tool_calls>{\"""#),
            (marked(false, "[7, \"</$parameter>\"]"), r#"[7,"</｜DSML｜parameter>"]"#),
            (marked(false, "no JSON"), r#""no JSON""#),
            (call("", "7"), r#""7""#),
        ] {
            let parts = read(&codec, &conversation, &[], &format!("<think>Hm</think>So{text}"));
            assert_eq!(parts, ["Hm", "So", &format!("f{{\"a\":{value}}}")], "{markers:?}");
        }
        let broken = marked(true, "7").replace("invoke>", "call>");
        for text in [broken.trim_start(), r#"{"name": "f", "arguments": {}}"#] {
            assert_eq!(read(&codec, &conversation, &[], text), ["", text, ""], "{markers:?}");
        }
    }
}

#[test]
fn a_grammar_holds_the_stated_type_to_the_schema() {
    let short = json!({"type": ["string", "null"], "maxLength": 2});
    let either = json!({"type": ["string", "integer"]});
    let cases = [
        (json!({"type": "string"}), vec![(true, "a</b"), (true, "")], vec![(false, "7")]),
        (json!({"type": "integer"}), vec![(false, "7")], vec![(true, "7")]),
        (either, vec![(true, "7"), (false, "7")], vec![(false, "true")]),
        (short, vec![(true, "</"), (true, ""), (false, "null")], vec![(true, "null")]),
    ];
    for markers in [Markers::Added, Markers::Special] {
        let codec = codec_with(&Sample::named("dsml-v4").template(), markers);
        for (schema, valid, invalid) in &cases {
            let mut conversation = with_schema(schema.clone());
            conversation.tools[0].is_strict = true;
            let answer = Answer::new(&codec, &conversation);
            let script =
                |is_string, value| answer.script(&format!("<{}", marked(is_string, value)));
            for &(is_string, value) in valid {
                let json = if is_string { json!(value).to_string() } else { value.to_owned() };
                let expected = [String::new(), "<".into(), format!("f{{\"a\":{json}}}")];
                assert_eq!(script(is_string, value), Some(expected), "{markers:?} {schema}");
            }
            for &(is_string, value) in invalid {
                assert_eq!(script(is_string, value), None, "{markers:?} {schema} {value}");
            }
        }
    }
}

#[test]
fn a_required_call_may_follow_reasoning() {
    let text = marked(true, "b");
    let conversation = Conversation {
        tool_choice: ToolChoice::Required,
        thinking: Some(true),
        ..with_schema(json!({"type": "string"}))
    };
    for markers in ALL_MARKERS {
        let template = format!("{}<think>", Sample::named("dsml-v4").template());
        let codec = codec_with(&template, markers);
        let answer = Answer::new(&codec, &conversation);
        for reasoning in ["<think>1 < 2</think>", "<think>1 < 2"] {
            let expected = ["1 < 2", "", r#"f{"a":"b"}"#].map(String::from);
            assert_eq!(answer.script(&format!("{reasoning}{text}")), Some(expected), "{markers:?}");
        }
        assert_eq!(answer.script("<think>Hm</think>So"), None);
    }
}

#[test]
fn results_come_in_the_order_of_their_calls() {
    let prompt = prompt(&Sample::named("dsml-v3.2").template(), &after_calls(["z", "a"]));
    assert!(prompt.ends_with("=F[tool]000000001=G[assistant]"), "{prompt}");
}
