//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::client::Server;
use super::dialect::{refusal, stream, telling, told, with};
use super::load::lengthen_tokens;
use super::scripted;

const RESPONSES: &str = "/v1/responses";

fn without_ids(response: &Value) -> Vec<Value> {
    let without = |item: &Value| {
        let fields = item.as_object().unwrap().clone().into_iter();
        Value::Object(fields.filter(|(key, _)| !key.ends_with("id")).collect())
    };
    response["output"].as_array().unwrap().iter().map(without).collect()
}

#[test]
fn reasoning_text_and_calls_arrive_as_items_whole_or_streamed() {
    let model = scripted();
    let server = Server::start(model.path(), "--temperature 0");
    let request = json!({
        "input": "hi",
        "tools": [{"type": "function", "name": "f"}, {"type": "web_search"}],
        "store": false,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
    });
    let whole = server.answer(RESPONSES, &request);
    let items = [
        json!({"type": "reasoning", "status": "completed", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]}),
        json!({"type": "message", "status": "completed", "role": "assistant", "content": [{"type": "output_text", "text": "So", "annotations": []}]}),
        json!({"type": "function_call", "status": "completed", "name": "f", "arguments": r#"{"n":1}"#}),
    ];
    assert_eq!(without_ids(&whole), items);
    assert_eq!(whole["tools"], json!([{"type": "function", "name": "f"}]));
    assert_eq!(whole["usage"]["total_tokens"], 15);
    // `Hm` and `</think>`.
    assert_eq!(whole["usage"]["output_tokens_details"]["reasoning_tokens"], 2);
    assert_eq!(server.answer("/v1/responses/input_tokens", &request)["input_tokens"], 10);

    let events = stream(&server, RESPONSES, &request);
    let names = events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]);
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed";
    assert_eq!(names.collect::<Vec<_>>().join(" "), expected);
    let last = &events.last().unwrap()["response"];
    assert_eq!(without_ids(last), items);
    assert_eq!(last["usage"]["input_tokens_details"]["cached_tokens"], 9);
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        if let Some(index) = event["output_index"].as_u64() {
            let id = event.get("item_id").unwrap_or(&event["item"]["id"]);
            assert_eq!(*id, last["output"][index as usize]["id"], "{event}");
        }
    }

    let cut = server.answer(RESPONSES, &with(&request, json!({"max_output_tokens": 2})));
    let seen = [&cut["status"], &cut["output"][0]["status"], &cut["incomplete_details"]["reason"]];
    assert_eq!(seen, ["incomplete", "incomplete", "max_output_tokens"]);

    let format = json!({"type": "json_schema", "name": "n", "schema": {"enum": [7]}});
    let plain = json!({"input": "hi", "reasoning": {"effort": "none"}, "text": {"format": format}});
    assert_eq!(server.answer(RESPONSES, &plain)["output"][0]["content"][0]["text"], "7");
}

#[test]
fn a_call_of_a_custom_tool_in_a_namespace_goes_back_as_one() {
    let model = scripted();
    let tokenizer = model.path().join("tokenizer.json");
    let text = std::fs::read_to_string(&tokenizer).unwrap();
    let call = text.replace(r#"\"f\""#, r#"\"ns__f\""#).replace(r#"\"n\":1"#, r#"\"input\":\"x\""#);
    std::fs::write(tokenizer, call).unwrap();
    let server = Server::start(model.path(), "--temperature 0");
    let format = json!({"type": "grammar", "syntax": "lark", "definition": "start: \"x\""});
    let tool = json!({"type": "custom", "name": "f", "format": format});
    let tools = json!([{"type": "namespace", "name": "ns", "tools": [tool]}]);
    let events = stream(&server, RESPONSES, &json!({"input": "hi", "tools": tools}));
    let expected = json!({"type": "custom_tool_call", "status": "completed", "namespace": "ns", "name": "f", "input": "x"});
    assert_eq!(without_ids(&events.last().unwrap()["response"])[2], expected);
    assert!(events.iter().any(|event| event["type"] == "response.custom_tool_call_input.done"));
}

#[test]
fn items_reach_the_template_as_turns() {
    let model = telling();
    let server = Server::start(model.path(), "");
    let part = |kind: &str, text: &str| json!([{"type": kind, "text": text}]);
    let function = |name: &str| json!({"type": "function", "name": name, "parameters": {}});
    let request = json!({
        "instructions": "S",
        "input": [
            {"type": "message", "role": "developer", "content": part("input_text", "T")},
            {"role": "user", "content": "A"},
            {"role": "user", "content": part("input_text", "B")},
            {"type": "reasoning", "summary": [], "content": part("reasoning_text", "R")},
            {"type": "message", "role": "assistant", "content": part("output_text", "C")},
            {"type": "function_call", "call_id": "c1", "namespace": "ns", "name": "g", "arguments": r#"{"z":1,"a":2}"#},
            {"type": "custom_tool_call", "call_id": "c2", "name": "h", "input": "P"},
            {"type": "function_call_output", "call_id": "c1", "output": "1"},
            {"type": "custom_tool_call_output", "call_id": "c2", "output": part("input_text", "2")},
        ],
        "tools": [
            function("f"),
            {"type": "namespace", "name": "ns", "tools": [function("g")]},
            {"type": "custom", "name": "h"},
            {"type": "web_search_preview_2025_03_11"},
        ],
        "reasoning": {"effort": "minimal", "summary": "auto"},
    });
    let turns = r#"<system>S//T<user>A//B<assistant>(R)C[c1 ns__g{"z": 1, "a": 2}][c2 h{"input": "P"}]<toolc1>1<toolc2>2"#;
    assert_eq!(told(&server, RESPONSES, &request), format!("{turns}+f+ns__g+h low"));
    let only = json!({"type": "allowed_tools", "mode": "auto", "tools": [function("f")]});
    let narrowed = with(&request, json!({"tool_choice": only}));
    assert_eq!(told(&server, RESPONSES, &narrowed), format!("{turns}+f low"));
}

#[test]
fn state_and_what_cannot_be_obeyed_are_refused_by_name() {
    let model = scripted();
    let server = Server::start(model.path(), "--context 64");
    let hi = json!({"input": "hi"});
    let function = json!({"type": "function", "name": "f"});
    for (name, value) in [
        ("previous_response_id", json!("resp_1")),
        ("conversation", json!("conv_1")),
        ("background", json!(true)),
        ("truncation", json!("auto")),
        ("include", json!(["message.output_text.logprobs"])),
        ("input", json!([{"type": "item_reference", "id": "msg_1"}])),
        ("input", json!([{"role": "user", "content": [{"type": "input_image"}]}])),
        ("input", json!([])),
        ("tool_choice", json!({"type": "web_search"})),
        ("tool_choice", json!({"type": "allowed_tools", "mode": "auto", "tools": [function]})),
        ("tools", json!([{"type": "fuction", "name": "f"}])),
        ("tools", json!([{"type": "namespace", "name": "ns", "tools": [{"name": "f"}]}])),
        ("tools", json!([{"type": "custom", "name": "f", "format": {"type": "gramar"}}])),
        ("text", json!({"format": {"type": "json_schema"}})),
        ("reasoning", json!({"effort": "great"})),
        ("messages", json!([])),
        ("n_cmpl", json!(2)),
        ("logit_bias", json!({"5": 1})),
    ] {
        let error = refusal(&server, RESPONSES, &with(&hi, json!({name: value})));
        assert_eq!(error["error"]["param"], name, "{error}");
    }

    let long = json!({"input": "x".repeat(64)});
    assert_eq!(refusal(&server, RESPONSES, &long)["error"]["code"], "context_length_exceeded");
    let last = stream(&server, RESPONSES, &long).pop().unwrap();
    let seen = [&last["type"], &last["response"]["error"]["code"]];
    assert_eq!(seen, ["response.failed", "context_length_exceeded"]);
}

#[test]
fn a_stream_is_cut_before_its_last_events_outgrow_the_heap() {
    let model = scripted();
    lengthen_tokens(model.path(), 120_000, |piece| piece == "So");
    let server = Server::start(model.path(), "--temperature 0 --max-request 1KiB");
    let request = json!({"input": "hi"});
    // The heap of 2 MiB holds the answer's 240 KB as one JSON text, but not as five.
    assert_eq!(server.answer(RESPONSES, &request)["status"], "completed");
    assert_eq!(stream(&server, RESPONSES, &request).pop().unwrap()["type"], "response.incomplete");
}
