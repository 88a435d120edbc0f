//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::client::{Server, response, skip_to};
use super::dialect::{refusal, stream, telling, told, with};
use super::{NAN_TOKEN, scripted, talker, with_nan_token};

const MESSAGES: &str = "/v1/messages?beta=true";
const COUNT: &str = "/v1/messages/count_tokens";

fn saying(content: impl Into<Value>) -> Value {
    json!({"max_tokens": 128_000, "messages": [{"role": "user", "content": content.into()}]})
}

fn tool(name: &str) -> Value {
    json!({"name": name, "input_schema": {"type": "object"}})
}

#[test]
fn thinking_text_and_calls_arrive_as_blocks_whole_or_streamed() {
    let model = scripted();
    let server = Server::start(model.path(), "--temperature 0");
    let request =
        with(&saying("hi"), json!({"tools": [tool("f")], "thinking": {"type": "adaptive"}}));
    let whole = server.answer(MESSAGES, &request);
    let blocks = json!([
        {"type": "thinking", "thinking": "Hm", "signature": "unsigned"},
        {"type": "text", "text": "So"},
        {"type": "tool_use", "id": whole["content"][2]["id"].as_str().unwrap(), "name": "f", "input": {"n": 1}},
    ]);
    assert_eq!([&whole["content"], &whole["stop_reason"]], [&blocks, &json!("tool_use")]);
    // The template gives `user:hi</s>+:`.
    assert_eq!([&whole["usage"]["input_tokens"], &whole["usage"]["output_tokens"]], [10, 5]);
    assert_eq!(server.answer(COUNT, &request), json!({"input_tokens": 10}));

    let events = stream(&server, MESSAGES, &request);
    let start = |index, block| json!({"type": "content_block_start", "index": index, "content_block": block});
    let delta =
        |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let stop = |index| json!({"type": "content_block_stop", "index": index});
    let id = events[8]["content_block"]["id"].as_str().unwrap();
    let usage = json!({"input_tokens": 1, "cache_read_input_tokens": 9, "cache_creation_input_tokens": 0, "output_tokens": 5});
    let expected = [
        start(0, json!({"type": "thinking", "thinking": "", "signature": ""})),
        delta(0, json!({"type": "thinking_delta", "thinking": "Hm"})),
        delta(0, json!({"type": "signature_delta", "signature": "unsigned"})),
        stop(0),
        start(1, json!({"type": "text", "text": ""})),
        delta(1, json!({"type": "text_delta", "text": "So"})),
        stop(1),
        start(2, json!({"type": "tool_use", "id": id, "name": "f", "input": {}})),
        delta(2, json!({"type": "input_json_delta", "partial_json": r#"{"n":1}"#})),
        stop(2),
        json!({"type": "message_delta", "delta": {"stop_reason": "tool_use", "stop_sequence": null}, "usage": usage}),
        json!({"type": "message_stop"}),
    ];
    assert_eq!(events[0]["message"]["usage"]["input_tokens"], 10);
    assert_eq!(events[1..], expected);
}

#[test]
fn an_answer_says_why_it_ended() {
    let model = scripted();
    let server = Server::start(model.path(), "--temperature 0 --context 64");
    let ending = |request: &Value| {
        let answer = server.answer(MESSAGES, request);
        json!([answer["content"][0]["text"], answer["stop_reason"], answer["stop_sequence"]])
    };
    let hi = saying("hi");
    let stopped = with(&hi, json!({"stop_sequences": ["no", "<tool"]}));
    assert_eq!(ending(&stopped), json!(["So", "stop_sequence", "<tool"]));
    assert_eq!(ending(&with(&hi, json!({"max_tokens": 1}))), json!(["So", "max_tokens", null]));
    assert_eq!(ending(&hi)[1], "end_turn");
    let thinking = json!({"thinking": {"type": "adaptive"}});
    assert_eq!(
        ending(&with(&saying("x".repeat(55)), thinking))[1],
        "model_context_window_exceeded"
    );

    // The script goes on from the prefill's last token, which is not repeated.
    let turns = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "So"}]);
    assert_eq!(ending(&json!({"messages": turns}))[0], super::CALL);

    let format = json!({"type": "json_schema", "schema": {"enum": [[7]]}});
    let formatted = ending(&with(&hi, json!({"output_config": {"format": format}})));
    assert_eq!(serde_json::from_str::<Value>(formatted[0].as_str().unwrap()).unwrap(), json!([7]));
}

#[test]
fn blocks_reach_the_template_as_turns() {
    let model = telling();
    let server = Server::start(model.path(), "");
    let text =
        |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let thought = |text: &str| json!({"type": "thinking", "thinking": text, "signature": "x"});
    let call =
        |id: &str| json!({"type": "tool_use", "id": id, "name": "f", "input": {"z": 1, "a": 2}});
    let deferred = |name| with(&tool(name), json!({"defer_loading": true}));
    let request = json!({
        "system": [text("x-anthropic-billing-header: cc_version=2.1; cch=a5145;"), text("S"), text("T")],
        "messages": [
            {"role": "user", "content": "A"},
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "D"}}]},
            {"role": "assistant", "content": [thought("R"), text("B"), call("c1"), call("c2")]},
            {"role": "user", "content": [
                text("C"),
                {"type": "tool_result", "tool_use_id": "c1", "content": "no", "is_error": true},
                {"type": "tool_result", "tool_use_id": "c2", "content": [{"type": "tool_reference", "tool_name": "g"}]},
            ]},
            {"role": "system", "output_config": {"effort": "max"}, "content": [
                {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "e"}},
            ]},
            {"role": "assistant", "content": [thought("Q"), text("E")]},
            {"role": "user", "content": "F?"},
        ],
        "tools": [tool("e"), tool("f"), deferred("g"), deferred("h")],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "low"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "u"},
    });
    let expected = r#"<system>S//T<user>A//D<assistant>(R)B[c1 f{"z": 1, "a": 2}][c2 f{"z": 1, "a": 2}]<toolc1>Error: no<toolc2>The tool g is loaded.<user>C<assistant>(Q)E<user>F?+f+g high"#;
    assert_eq!(told(&server, MESSAGES, &request), expected);
    let cleared = json!({"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}});
    assert_eq!(told(&server, COUNT, &with(&request, cleared)), expected.replace("(R)", ""));
}

#[test]
fn refusals_have_the_apis_form_and_name_their_field() {
    let model = scripted();
    let server = Server::start(model.path(), "--context 64");
    let hi = saying("hi");
    let image = json!([{"type": "image", "source": {"type": "url", "url": "a"}}]);
    let format = json!({"type": "json_schema", "schema": {"type": "array", "uniqueItems": true}});
    for (more, words) in [
        (saying(image), "`messages`: the type `image`"),
        (saying(json!([{"type": "tool_result"}])), "`tool_use_id`"),
        (json!({"messages": []}), "`messages`"),
        (saying(Value::Null), "`content`"),
        (json!({"parallel_tool_calls": false}), "`parallel_tool_calls`"),
        (json!({"system": 1}), "`system`"),
        (json!({"tools": [{"type": "web_search_20250305", "name": "w"}]}), "web_search_20250305"),
        (json!({"tools": [{"name": "f"}]}), "`input_schema`"),
        (json!({"tool_choice": "auto"}), "`tool_choice`"),
        (json!({"thinking": {"type": "enabled", "budget_tokens": -1}}), "`budget_tokens`"),
        (json!({"output_config": {"format": format}}), "uniqueItems"),
        (json!({"mcp_servers": [{}]}), "`mcp_servers`"),
        (json!({"grammar": "root ::= \"a\""}), "`grammar`"),
        (json!({"context_management": {"edits": [{"type": "compact_20260112"}]}}), "compact_"),
        // An agent's body passes 64 KiB. The template adds `user:` and three tokens.
        (saying("x".repeat(120_000)), "prompt is too long: 120008 tokens > 64 maximum"),
    ] {
        let error = refusal(&server, MESSAGES, &with(&hi, more));
        assert_eq!([&error["type"], &error["error"]["type"]], ["error", "invalid_request_error"]);
        assert!(error["error"]["message"].as_str().unwrap().contains(words), "{error}");
    }
    for (request, status, kind) in [
        ("POST /v1/messages HTTP/1.0\r\nx-api-key: open", 401, "authentication_error"),
        (
            "GET /v1/files HTTP/1.0\r\nx-api-key: sesame\r\nanthropic-version: 1",
            404,
            "not_found_error",
        ),
    ] {
        let (seen, body) = response(server.send(&format!("{request}\r\n\r\n")));
        assert!(seen == status && body.contains(kind), "{seen}: {body}");
    }
}

#[test]
fn a_stream_pings_while_it_waits_and_ends_with_its_error() {
    let model = talker("llama");
    let server = Server::start(model.path(), "--context 30000 --parallel 1 --keep-alive 0.01");
    let endless = json!({"prompt": "x", "max_tokens": 29_000, "ignore_eos": true});
    let _running = server.post(super::client::TEXT, endless);
    server.await_metric("requests_running 1");
    skip_to(
        &mut server.post(MESSAGES, with(&saying("hi"), json!({"stream": true}))),
        "event: ping",
    );

    let model = with_nan_token("llama");
    let server = Server::start(model.path(), "");
    // The characters start at token 8.
    let poison = char::from(b'!' + (NAN_TOKEN - 8) as u8).to_string();
    let last = stream(&server, MESSAGES, &saying(poison)).pop().unwrap();
    assert_eq!([&last["type"], &last["error"]["type"]], ["error", "api_error"]);
}

#[test]
fn thinking_ends_at_its_budget_and_the_answer_follows() {
    let model = scripted();
    let server = Server::start(model.path(), "--temperature 0");
    for (budget, first) in [(0, "text"), (1, "thinking")] {
        let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": budget}});
        let answer = server.answer(MESSAGES, &with(&saying("hi"), thinking));
        let blocks = answer["content"].as_array().unwrap();
        assert_eq!(blocks[0]["type"], first, "{answer}");
        assert_eq!(blocks.last().unwrap()["text"], format!("So{}", super::CALL));
        assert_eq!(answer["usage"]["output_tokens"], 4 + budget);
    }
}
