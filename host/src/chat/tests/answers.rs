//! The parser of answers. They are written here as each family's template writes past ones.

use super::families::Sample;
use super::*;

const CALL: &str = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;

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
fn a_call_ends_the_reasoning_and_a_mention_of_one_does_not() {
    for markers in [Markers::Spelled, Markers::Special] {
        let codec = codec_with("{{ tools | length }}<think>\n", markers);
        let read = |text: &str| read(&codec, &question(), &[], text);
        assert_eq!(read(&format!("Hm.\n{CALL}")), ["Hm.", "", "f{}"]);
        assert_eq!(read(&format!("Hm.\n{CALL}\n</think>\n\nSo.")), ["Hm.", "So.", "f{}"]);
        assert_eq!(read(&format!("Hm.{}", Sample::named("kimi").text))[2], families::CALLS);
        assert_eq!(
            read("Use <tool_call> then.\n</think>So."),
            ["Use <tool_call> then.", "So.", ""]
        );
        assert_eq!(
            read("A <tool_call>..</tool_call> B</think>So."),
            ["A <tool_call>..</tool_call> B", "So.", ""]
        );
    }
}

#[test]
fn a_minimax_value_is_text_up_to_its_closing_tag_and_a_broken_call_stays_content() {
    let read = |text: &str| read(&codec(PLAIN), &question(), &[], text);
    let call =
        |inside: &str| format!("<minimax:tool_call><invoke name='f'>{inside}</minimax:tool_call>");
    let markers = call("<parameter name=zip>\" </invoke></minimax:tool_call></parameter></invoke>");
    let expected = r#"f{"zip":"\" </invoke></minimax:tool_call>"}"#;
    assert_eq!(read(&format!("So.\n{markers}")), ["", "So.", expected]);
    for broken in [call("<parameter name=\"n\">7</parameter>"), call("7</invoke>")] {
        assert_eq!(read(&broken), ["", &broken, ""]);
    }
}

#[test]
fn mistral_reasons_between_its_own_markers() {
    let text = "[THINK]Hm.[/THINK]So.[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}";
    for markers in [Markers::Spelled, Markers::Special] {
        assert_eq!(
            read(&codec_with(PLAIN, markers), &question(), &[], text),
            ["Hm.", "So.", "f{}"]
        );
    }
}

#[test]
fn a_call_keeps_the_id_that_the_model_wrote_unless_another_has_it() {
    let codec = codec(PLAIN);
    let ids = |conversation: &Conversation, name: &str| -> Vec<_> {
        let reply = codec.encode(conversation, Limits::NONE).unwrap().reply;
        let calls = calls(deltas(reply, &tokens(&codec, Sample::named(name).text)));
        calls.into_iter().map(|call| call.id).collect()
    };
    let mut conversation = question();
    assert_eq!(ids(&conversation, "kimi"), ["functions.f:0", "functions.g:1"]);
    assert_eq!(ids(&conversation, "mistral-3.2"), ["a1b2c3d4e", "A1B2C3D4E"]);
    let drawn = ids(&conversation, "hermes");
    assert!(drawn[0] != drawn[1] && drawn.iter().all(|id| id.len() == 9), "{drawn:?}");

    let past = ToolCall::new("a1b2c3d4e", "f", "{}");
    conversation.messages.push(ChatMessage::assistant("").with_tool_calls(vec![past]));
    let ids = ids(&conversation, "mistral-3.2");
    assert!(ids[0] != "a1b2c3d4e" && ids[1] == "A1B2C3D4E", "{ids:?}");
}

#[test]
fn a_value_between_tags_is_typed_by_its_schema() {
    let codec = codec(PLAIN);
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, text, expected) in [
        (optional.clone(), "3.10", r#""3.10""#),
        (optional, "null", "null"),
        (json!({"type": ["string", "null"]}), "7", r#""7""#),
        (json!({"type": ["string", "integer"]}), "7", "7"),
        (json!({"type": ["string", "number"]}), "3.10", r#""3.10""#),
        (json!({"oneOf": [{"const": "1"}, {"const": "2"}]}), "2", r#""2""#),
        (json!({"enum": ["true", "no"]}), "true", r#""true""#),
        (json!({"allOf": [{"$ref": "#/$defs/version"}]}), "3.10", r#""3.10""#),
        (json!({"$ref": "#/properties/a"}), "3.10", "3.1"),
        (json!({"type": "number"}), "3.10", "3.1"),
        (json!({"type": "array"}), "['a', True, {'b': None}]", r#"["a",true,{"b":null}]"#),
        (
            json!({"type": "string"}),
            "a</tool_call> <parameter=b>",
            r#""a</tool_call> <parameter=b>""#,
        ),
    ] {
        let parameters =
            json!({"properties": {"a": schema}, "$defs": {"version": {"type": "string"}}});
        let conversation = Conversation { tools: vec![tool("f", parameters)], ..question() };
        for call in [
            format!(
                "<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
            ),
            format!("<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"),
        ] {
            assert_eq!(
                read(&codec, &conversation, &[], &call)[2],
                format!("f{{\"a\":{expected}}}"),
                "{call}"
            );
        }
    }
}

#[test]
fn a_function_tag_alone_is_a_call_if_it_names_a_tool() {
    let read = |text: &str| read(&codec(PLAIN), &question(), &[], text);
    let call = "So.\n<function=f>\n<parameter=n>\n7\n</parameter>\n</function>";
    assert_eq!(read(call), ["", "So.", r#"f{"n":7}"#]);
    let closed = format!("{call}\n</tool_call>\nDone.");
    assert_eq!(read(&closed), ["", "So.Done.", r#"f{"n":7}"#]);
    let text = "Write <function=name> </function> or <function=f> here.";
    assert_eq!(read(text), ["", text, ""]);
}

#[test]
fn a_python_string_loses_its_escapes() {
    let call = r#"<|tool_call_start|>[f(zip='a\n\'"\\n\xe9\u00e9\d\x')]<|tool_call_end|>"#;
    assert_eq!(read(&codec(PLAIN), &question(), &[], call)[2], r#"f{"zip":"a\n'\"\\néé\\d\\x"}"#);
}

#[test]
fn a_closing_marker_inside_a_string_is_text() {
    let call = r#"<tool_call>{"name": "f", "arguments": {"zip": "\"</tool_call>"}}</tool_call>"#;
    assert_eq!(
        read(&codec(PLAIN), &question(), &[], call),
        ["", "", r#"f{"zip":"\"</tool_call>"}"#]
    );
}

#[test]
fn a_stop_string_matches_whatever_tokens_spell_it() {
    let codec = codec_with(PLAIN, Markers::Special);
    let text = "a\n<|im_start|>user b</s>c";
    let chat = codec.encode(&question(), Limits::NONE).unwrap().reply;
    for (stop, content) in [
        ("<|im_start|>", "a\n"),
        ("\n<|im_start|>user", "a"),
        ("<|im_", "a\n"),
        ("b</s>", "a\nuser "),
        ("\nuser", "a"),
        // These never match, and the special tokens print nothing.
        ("<|im_start|>system", "a\nuser bc"),
        ("start", "a\nuser bc"),
    ] {
        for reply in [chat.clone(), codec.raw_reply()] {
            let mut reply = reply.stop_at(vec!["never".into(), stop.into()]);
            let mut deltas: Vec<_> =
                tokens(&codec, text).into_iter().flat_map(|it| reply.push(it)).collect();
            deltas.extend(reply.finish());
            assert_eq!(joined(deltas)[1], content, "{stop}");
            assert_eq!(reply.stop_string(), (!content.ends_with('c')).then_some(stop));
        }
    }

    let text = format!("<think>a</think>\nb{CALL}c");
    let read = |stop| read(&codec, &question(), &[stop], &text);
    assert_eq!(read("</think>\n"), ["a", "", ""]);
    assert_eq!(read("<tool_call>"), ["a", "b", ""]);
    assert_eq!(read("</tool_call>"), ["a", "b", "f{}"]);
}

#[test]
fn a_parser_keeps_nothing_of_its_tools_definitions() {
    let kept = std::sync::Arc::new(vec![json::Json::from(1)]);
    let function = json::Json::from_pairs([
        ("name", "f".into()),
        ("parameters", json::Json::from_dyn_object(kept.clone())),
    ]);
    let tools = vec![Tool::try_from(json::Json::from_pairs([("function", function)])).unwrap()];
    let reply =
        codec(PLAIN).encode(&Conversation { tools, ..question() }, Limits::NONE).unwrap().reply;
    assert_eq!(std::sync::Arc::strong_count(&kept), 1);
    assert_eq!(joined(reply.clone().read(CALL, true))[2], "f{}");
}

#[test]
fn any_mix_of_markers_is_parsed_alike_whole_and_by_the_character() {
    let gemma = ["<|channel>thought", "<|tool_call>call:f{a:", "1}<tool_call|>"];
    let markers = thinking_markers().chain(tool_calls::markers()).chain(gemma);
    let texts =
        ["f", "f>", " ", "\n", "é", ".", "\"", "{", "{}", "[", "(", r#"{"name": "f"}"#, CALL];
    let pieces: Vec<_> = markers.chain(texts).chain(texts).chain(["<tool_call>"; 4]).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for template in ["{{ tools | length }}", "<think>", gemma::TEMPLATE] {
        let reply = codec(template).encode(&question(), Limits::NONE).unwrap().reply;
        for stops in [vec![], vec!["\n\n".into(), "é.".into(), "</think>\n".into()]] {
            let reply = reply.clone().stop_at(stops);
            for _ in 0..250 {
                let text: String =
                    (0..random.usize(..10)).map(|_| pieces[random.usize(..pieces.len())]).collect();
                let bytes: Vec<_> = text.bytes().map(u32::from).collect();
                let whole = joined(reply.clone().read(&text, true));
                assert_eq!(joined(deltas(reply.clone(), &bytes)), whole, "{template} {text:?}");
            }
        }
    }
}
