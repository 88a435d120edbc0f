//! Gemma 4's reasoning channel, and the syntax of its calls. The texts write its quote as `^`.

use super::grammars::Answer;
use super::*;

/// As the real one, it sorts keys, names a result by its call's id, and keeps the model's turn open
/// after a result unless the call came with content.
pub(super) const TEMPLATE: &str = "\
    {% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% else %}{{ v }}{% endif %}{% endmacro %}\
    {{ tools | length }}{% for m in messages if m.role != 'tool' %}<|turn>{{ m.role + '\n' }}\
    {% for call in m.tool_calls or [] %}<|tool_call>call:{{ call.function.name + '{' }}\
    {% for k, v in call.function.arguments | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ show(v) }}\
    {% endfor %}}<tool_call|>{% endfor %}\
    {% for r in messages if r.role == 'tool' %}{% for call in m.tool_calls or [] if call.id == r.tool_call_id %}\
    <|tool_response>{{ call.function.name }}={{ r.content }}{% endfor %}{% endfor %}\
    {{ m.content + '<turn|>\n' if m.content }}{% endfor %}\
    {% if messages[-1].role != 'tool' %}[assistant]{% endif %}{# <|channel>thought #}";

const ALL_MARKERS: [Markers; 3] = [Markers::Spelled, Markers::Added, Markers::Special];

fn call(text: &str) -> String {
    format!("<|tool_call>call:{}<tool_call|>", text.replace('^', "<|\"|>"))
}

#[test]
fn the_thought_channel_is_reasoning_wherever_it_opens() {
    for markers in ALL_MARKERS {
        let codec = codec_with(TEMPLATE, markers);
        let parts = |text: &str| read(&codec, &question(), &[], text);
        assert_eq!(parts("<|channel>thought\nHm\n<channel|>So"), ["Hm", "So", ""]);
        assert_eq!(parts("So<|channel>thought\n<channel|>"), ["", "So", ""]);
        assert_eq!(parts("So<|channel>thought\nHm<channel|>!<channel|>"), ["Hm", "So!", ""]);
        assert_eq!(parts(&format!("<|channel>thought\nHm{}", call("f{}"))), ["Hm", "", "f{}"]);
    }
    // Another model's answer may quote the markers.
    assert_eq!(read(&codec(PLAIN), &question(), &[], "a<channel|>b")[1], "a<channel|>b");
}

#[test]
fn calls_are_read_with_values_of_any_kind() {
    for markers in ALL_MARKERS {
        let codec = codec_with(TEMPLATE, markers);
        let parts = |text: &str| read(&codec, &question(), &[], text);
        for (text, expected) in [
            ("f{n:7,zip:^3.10^}", r#"f{"n":7,"zip":"3.10"}"#),
            ("f{a:^\"}\\n,\n<tool_call|>^}", r#"f{"a":"\"}\\n,\n<tool_call|>"}"#),
            ("f{a:[1.5,^^,{b c:true},[]],d:None}", r#"f{"a":[1.5,"",{"b c":true},[]],"d":null}"#),
            ("f{ ^a:b^: null, \"c\": \"<tool_call|>\" }", r#"f{"a:b":null,"c":"<tool_call|>"}"#),
        ] {
            assert_eq!(parts(&format!("So{}", call(text))), ["", "So", expected], "{markers:?}");
        }
        assert_eq!(parts(&(call("f{}") + &call("g{}")))[2], "f{}g{}");
        let deep = format!("f{{a:{}{}}}", "[".repeat(200), "]".repeat(200));
        for text in ["f{a:b}", "f{a:^b}", "f{a:1,}", "f{a}", "f{a:1}}", "f", &deep].map(call) {
            assert_eq!(parts(&text), ["", &text, ""]);
        }
    }
}

#[test]
fn results_find_their_calls_and_a_closed_turn_is_opened_again() {
    let function =
        |name, arguments| json!({"id": "", "function": {"name": name, "arguments": arguments}});
    let calls = [function("f", r#"{"zip": "3.10", "n": 7}"#), function("g", "[1]")];
    let mut conversation = conversation(json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "F"},
        {"role": "tool", "content": "G"},
    ]));
    let calls = call("f{n:7,zip:^3.10^}") + &call("g{arguments:[1]}");
    let open = format!(
        "1<|turn>user\nHi<turn|>\n<|turn>assistant\n{calls}<|tool_response>f=F<|tool_response>g=G"
    );
    assert_eq!(prompt(TEMPLATE, &conversation), open);
    conversation.messages[1].content = "So".into();
    assert_eq!(prompt(TEMPLATE, &conversation), open + "So<turn|>\n<|turn>model\n");
}

#[test]
fn a_grammar_holds_calls_in_the_models_own_syntax_and_order() {
    let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}});
    let parameters = json!({
        "properties": {
            "zip": {"type": ["string", "null"]},
            "n": {"type": "integer", "maximum": 7},
            "Rows": {"type": "array", "minItems": 1, "maxItems": 2, "items": {
                "type": "object", "properties": {"unit": {"enum": ["m", "mm"]}}, "required": ["unit"]}},
            "any": {},
            "code": {"type": "string", "pattern": "^[0-9]$"},
            "tree": {"$ref": "#/$defs/node"},
        },
        "required": ["n"],
        "$defs": {"node": node},
    });
    let mut conversation = question();
    conversation.tools = vec![tool("f", parameters).strict(true), tool("g", Value::Null)];
    let cases = [
        ("f{n:7,zip:^a\"b^}", Some(r#"f{"n":7,"zip":"a\"b"}"#)),
        ("f{n:7,zip:null}", Some(r#"f{"n":7,"zip":null}"#)),
        (
            "f{n:1,Rows:[{unit:^mm^},{unit:^m^}]}",
            Some(r#"f{"n":1,"Rows":[{"unit":"mm"},{"unit":"m"}]}"#),
        ),
        ("f{any:{a:[1,^b^]},code:\"4\",n:1}", Some(r#"f{"any":{"a":[1,"b"]},"code":"4","n":1}"#)),
        ("f{n:1,tree:{next:{\"next\":{}}}}", Some(r#"f{"n":1,"tree":{"next":{"next":{}}}}"#)),
        ("g{}", Some("g{}")),
        ("f{n:8}", None),
        ("f{zip:null}", None),
        ("f{n:1,zip:2}", None),
        ("f{n:1,Rows:[]}", None),
        ("f{n:1,Rows:[{unit:^km^}]}", None),
        ("f{n:1,Rows:[{unit:^m^},{unit:^m^},{unit:^m^}]}", None),
        ("h{}", None),
    ];
    for (choice, markers) in [
        (ToolChoice::Required, Markers::Added),
        (ToolChoice::Auto, Markers::Special),
        (ToolChoice::Auto, Markers::Spelled),
    ] {
        conversation.tool_choice = choice.clone();
        let codec = codec_with(TEMPLATE, markers);
        let answer = Answer::new(&codec, &conversation);
        for (text, expected) in cases {
            let found = answer.script(&call(text)).map(|[_, _, calls]| calls);
            assert_eq!(found.as_deref(), expected, "{markers:?}: {text}");
        }
        let reasoned = format!("<|channel>thought\nHm<channel|>So{}{}", call("g{}"), call("g{}"));
        let expected =
            (choice == ToolChoice::Auto).then(|| ["Hm", "So", "g{}g{}"].map(String::from));
        assert_eq!(answer.script(&reasoned), expected, "{markers:?}");
    }
}
