//! What reaches the template, and the prompt that it makes.

use super::families::{SAMPLES, Sample};
use super::*;

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn without_tools(messages: Value) -> Conversation {
    Conversation { tools: Vec::new(), ..conversation(messages) }
}

/// Two calls with these ids, whose results come in the other order.
pub(super) fn after_calls([first, second]: [&str; 2]) -> Conversation {
    let mut conversation = question();
    let calls = vec![
        ToolCall::new(first, "f", r#"{"zip": "3.10", "n": 7}"#),
        ToolCall::new(second, "g", ""),
    ];
    conversation.messages.extend([
        ChatMessage::assistant("").with_tool_calls(calls),
        ChatMessage::tool(second, "=G"),
        ChatMessage::tool(first, "=F"),
    ]);
    conversation
}

#[test]
fn a_conversation_is_refused_at_either_limit() {
    let codec = codec(PLAIN);
    let many = conversation(json!(vec![message("user", "a"); 2000]));
    let encode =
        |tokens, bytes| codec.encode(&many, Limits::new(tokens, bytes)).map(|it| it.prompt.len());
    let count = encode(usize::MAX, encoding_bytes(64 << 10)).unwrap();
    assert!(encode(count - 1, usize::MAX).unwrap_err().context_overflow().is_some());
    assert_eq!(encode(count, 500_000).unwrap_err().kind(), crate::ErrorKind::DoesNotFit);
}

#[test]
fn templates_get_tools_calls_and_the_thinking_switch() {
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": null, "tool_calls":
            [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"zip\":\"7\",\"n\":1}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "sunny"},
    ]);
    let mut conversation = Conversation { thinking: Some(false), ..conversation(messages) };
    conversation.set_variable("effort", "low");
    let template = "{{ tools[0].function.parameters.properties | list }} {{ messages[0].role }} \
        {{ messages[1].tool_calls[0].function.arguments | tojson }} {{ enable_thinking }} {{ effort }}";
    assert_eq!(
        prompt(template, &conversation),
        r#"['zip', 'n'] system {"zip": "7", "n": 1} False low"#
    );

    let inlined = prompt(PLAIN, &conversation);
    assert!(
        inlined.starts_with("[system]Be brief.\n\nYou can use these functions:\n{\"name\":\"f\"")
    );
    assert!(inlined.contains(
        "answer with\n<tool_call>\n{\"name\": \"its name\", \"arguments\": {\"a parameter\": \"its value\"}}\n</tool_call>\nand"
    ));
    assert!(inlined.ends_with(
        "[assistant]<tool_call>\n{\"name\":\"f\",\"arguments\":{\"zip\":\"7\",\"n\":1}}\n</tool_call>\
         [user]<tool_response>\nsunny\n</tool_response>"
    ));
    conversation.tool_choice = ToolChoice::None;
    assert!(prompt(PLAIN, &conversation).starts_with("[system]Be brief.[assistant]"));
}

#[test]
fn a_past_refusal_is_what_the_assistant_said() {
    let messages =
        json!([{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}]);
    assert_eq!(prompt(PLAIN, &without_tools(messages)), "[assistant]No.");
}

#[test]
fn leading_instructions_are_joined_and_late_ones_are_never_lost() {
    let roles =
        [("system", "a"), ("developer", "b"), ("system", "c"), ("user", "d"), ("system", "e")];
    let conversation = without_tools(roles.map(|(role, text)| message(role, text)).into());
    assert_eq!(prompt(PLAIN, &conversation), "[system]a\n\nb\n\nc[user]d[system]e");
    for otherwise in ["", "{{ raise_exception('too late') }}"] {
        let template = format!(
            "{{% for m in messages %}}{{% if m.role != 'system' or loop.first %}}\
             [{{{{ m.role }}}}]{{{{ m.content }}}}{{% else %}}{otherwise}{{% endif %}}{{% endfor %}}"
        );
        assert_eq!(prompt(&template, &conversation), "[system]a\n\nb\n\nc[user]d\n\ne");
    }
    let keeps_last = "{{ (messages | selectattr('role', '==', 'system') | last).content }}\
        {% for m in messages if m.role == 'user' %}|{{ m.content }}{% endfor %}";
    assert_eq!(prompt(keeps_last, &conversation), "a\n\nb\n\nc|d\n\ne");
}

#[test]
fn reasoning_reaches_a_template_under_the_name_that_it_reads() {
    let parts = "{% for part in m.content %}{% if part.type == 'thinking' %}[THINK]{{ part.thinking }}{% endif %}{% endfor %}";
    for sent in ["reasoning_content", "reasoning", "thinking"] {
        let conversation =
            without_tools(json!([{"role": "assistant", "content": "So", sent: "Hm"}]));
        for read in
            ["{{ m.reasoning_content }}", "{{ m['reasoning'] }}", "{{ m.get('thinking') }}", parts]
        {
            let prompt = prompt(&format!("{{% set m = messages[0] %}}{read}"), &conversation);
            assert_eq!(prompt.trim_start_matches("[THINK]"), "Hm", "{sent} {read}");
        }
    }
}

#[test]
fn gpt_oss_gets_a_calls_content_with_its_reasoning() {
    let template = "{{ tools | length }}{% for m in messages if m.tool_calls %}\
        {% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}\
        <|channel|>{{ m.thinking }}{% endfor %}";
    let mut conversation = after_calls(["a", "b"]);
    conversation.messages[1].content = "So".into();
    conversation.messages[1].reasoning = Some("Hm".into());
    assert_eq!(prompt(template, &conversation), "1<|channel|>Hm\n\nSo<|channel|>");
}

#[test]
fn past_calls_are_shown_as_each_family_writes_them() {
    for sample in &SAMPLES {
        let prompt = prompt(&sample.template(), &after_calls(["a1b2c3d4e", "A1B2C3D4E"]));
        assert!(
            prompt.contains(&format!("[assistant]{}[", sample.text)),
            "{}: {prompt}",
            sample.name
        );
        // A template that takes one call in a message gets the other before its result.
        assert_eq!(prompt.matches("[assistant]").count(), 2 + usize::from(sample.has_one_call()));
    }
}

#[test]
fn past_ids_take_the_form_that_the_template_needs() {
    let mut conversation = after_calls(["call_7f3a", "toolu_01"]);
    conversation.messages.extend(conversation.messages.clone());
    let kimi = prompt(&Sample::named("kimi").template(), &conversation);
    assert!(kimi.contains("[tool]functions.g:1=G[tool]functions.f:0=F"), "{kimi}");
    assert!(
        kimi.contains("begin|>functions.f:2<") && kimi.contains("[tool]functions.f:2=F"),
        "{kimi}"
    );

    let mistral = prompt(&Sample::named("mistral-3.2").template(), &conversation);
    let ids: Vec<_> = mistral.split("[CALL_ID]").skip(1).map(|rest| &rest[..9]).collect();
    for pair in ids.chunks(2) {
        assert!(
            pair[0] != pair[1] && mistral.contains(&format!("{}=G[tool]{}=F", pair[1], pair[0]))
        );
    }
    assert!(
        prompt(&Sample::named("hermes").template(), &conversation).contains("[tool]toolu_01=G")
    );
}

#[test]
fn past_arguments_take_the_form_that_the_template_needs() {
    let as_pairs = "{% for k, v in a | items %}{{ k }}={{ v }}{% endfor %}";
    for (arguments, reading, expected) in [
        (json!(""), as_pairs, ""),
        (json!(" null "), as_pairs, ""),
        (Value::Null, "{{ a | tojson }}", "{}"),
        (json!("\"{\\\"n\\\": 1}\""), as_pairs, "n=1"),
        (json!("{\"n\": "), as_pairs, "arguments={\"n\": "),
        (json!("[1]"), as_pairs, "arguments=[1]"),
        (json!({"n": 1}), "{{ '' + a }}", "{\"n\":1}"),
        (json!(""), "{{ '' + a }}", "{}"),
        (json!("{\"n\": true}"), "{{ a }}", "{\"n\": true}"),
    ] {
        let call = json!({"function": {"name": "f", "arguments": arguments}});
        let conversation = conversation(json!([{"role": "assistant", "tool_calls": [call]}]));
        let template = format!(
            "{{# tools #}}{{% for m in messages if m.tool_calls %}}\
             {{% set a = m.tool_calls[0].function.arguments %}}{reading}{{% endfor %}}"
        );
        assert_eq!(prompt(&template, &conversation), expected, "{arguments}");
    }
}

#[test]
fn a_tool_is_completed_only_for_a_template_that_needs_it() {
    let mut conversation = question();
    conversation.tools.push(serde_json::from_value(json!({"function": {"name": "g"}})).unwrap());
    let needy = "{% for t in tools %}{{ t.function.name + t.function.description }}\
        {% for k, p in t.function.parameters.properties.items() %}{{ k + p.description }}{% endfor %}{% endfor %}";
    assert_eq!(prompt(needy, &conversation), "fzipng");
    assert_eq!(prompt("{{ tools[1] | tojson }}", &conversation), r#"{"function": {"name": "g"}}"#);
}

#[test]
fn deepseek_is_offered_tools_in_its_own_markers() {
    let prompt = prompt(&Sample::named("deepseek-v3.1").template(), &question());
    assert!(
        prompt.contains("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>its name<｜tool▁sep｜>{"),
        "{prompt}"
    );
    assert!(!prompt.contains("<tool_call>"));
}

#[test]
fn calls_that_a_template_would_drop_are_written_into_the_content() {
    let lfm2 = format!("<|tool_list_start|>{{{{ tools | length }}}}{PLAIN}");
    assert!(prompt(&lfm2, &after_calls(["a", "b"])).contains(Sample::named("lfm2").text));
}

#[test]
fn the_last_message_can_be_left_open_or_closed() {
    let template = |filter: &str| {
        format!(
            "{{% for m in messages %}}<{{{{ m.content{filter} }}}}>{{% endfor %}}{{{{ '<' if add_generation_prompt }}}}"
        )
    };
    let mut conversation =
        without_tools(json!([message("user", "Once"), message("assistant", "Once ")]));
    assert_eq!(prompt(&template(""), &conversation), "<Once><Once ><");
    conversation.ending = Ending::Closed;
    assert_eq!(prompt(&template(""), &conversation), "<Once><Once >");
    conversation.ending = Ending::Continue;
    assert_eq!(prompt(&template(""), &conversation), "<Once><Once ");
    assert_eq!(prompt(&template(" | trim"), &conversation), "<Once><Once");
    let error = codec("{{ messages[0].content }}").encode(&conversation, Limits::NONE).unwrap_err();
    assert!(error.to_string().contains("cannot be continued"), "{error}");

    assert_eq!(read(&codec(PLAIN), &conversation, &[], " upon"), ["", " upon", ""]);
    let harmony = codec(&format!("<|channel|>{PLAIN}"));
    assert_eq!(read(&harmony, &conversation, &[], " upon"), ["", " upon", ""]);
    conversation.messages[1].content = "<think>Let".into();
    assert_eq!(read(&codec(PLAIN), &conversation, &[], " me</think>So"), [" me", "So", ""]);
}

#[test]
fn a_late_system_message_joins_the_user_s_where_roles_must_alternate() {
    let template = "{{ messages[0].content }}{% for m in messages[1:] %}\
        {% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}\
        {% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let conversation = Conversation::new(vec![
        ChatMessage::system("a"),
        ChatMessage::user("b"),
        ChatMessage::assistant("c"),
        ChatMessage::system("d"),
        ChatMessage::user("e"),
    ]);
    assert_eq!(prompt(template, &conversation), "a[user]b[assistant]c[user]d\n\ne");
}

#[test]
fn an_effort_wins_over_the_variable_of_its_name() {
    let codec = codec("{{ reasoning_effort }}");
    let mut conversation = Conversation { reasoning_effort: Some("low".into()), ..question() };
    conversation.set_variable("reasoning_effort", "high");
    let prompt = codec.encode(&conversation, Limits::NONE).unwrap().prompt;
    assert_eq!(spelled(&codec, &prompt), "low");
}

#[test]
fn an_effort_reaches_a_template_in_a_word_that_it_knows() {
    let levels = ["minimal", "low", "medium", "high", "xhigh", "max", "other"];
    for (known, expected) in [
        ("'medium'", "low low medium high high high other"),
        ("('xhigh', 'medium', 'low')", "low low medium xhigh xhigh xhigh other"),
        (r#"["low", "high", "max"]"#, "low low medium high max max other"),
        ("'high' if true else 'max'", "high high high high max max other"),
        ("['low', 'high'] if true else 'max'", "low low high high max max other"),
    ] {
        let codec = codec(&format!("{{% set known = {known} %}}{{{{ reasoning_effort }}}}"));
        let words = levels.map(|level| {
            let conversation = Conversation { reasoning_effort: Some(level.into()), ..question() };
            spelled(&codec, &codec.encode(&conversation, Limits::NONE).unwrap().prompt)
        });
        assert_eq!(words.join(" "), expected);
    }
}
