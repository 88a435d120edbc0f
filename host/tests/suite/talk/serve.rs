//! `forebay serve`: its API, its framing, and its restarts.

use std::io::Write;
use std::net::Shutdown;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::client::{CHAT, KEY, Server, TEXT, events, joined, response, skip_to};
use super::{CALL, FLAGS, NAN_TOKEN, scripted, talker, with_nan_token};
use crate::fixture::{self, forebay};

#[test]
fn reasoning_content_and_calls_arrive_whole_or_streamed() {
    let model = scripted();
    let server = Server::start(model.path(), "--temperature 0");
    let mut request = json!({"messages": [{"role": "user", "content": "hi"}]});
    let plain = server.answer(CHAT, &request);
    let message = json!({"role": "assistant", "reasoning_content": "Hm", "content": format!("So{CALL}"), "refusal": null});
    assert_eq!(plain["choices"][0]["message"], message);
    assert_eq!(plain["choices"][0]["finish_reason"], "stop");
    assert_eq!([&plain["usage"]["prompt_tokens"], &plain["usage"]["total_tokens"]], [9, 14]);

    request["tools"] = json!([{"type": "function", "function": {"name": "f"}}]);
    let choice = server.answer(CHAT, &request)["choices"][0].take();
    let function = json!({"name": "f", "arguments": r#"{"n":1}"#});
    assert_eq!(choice["message"]["tool_calls"][0]["function"], function);
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], ["So", "tool_calls"]);

    request["stream"] = true.into();
    request["stream_options"] = json!({"include_usage": true});
    request["reasoning_effort"] = "none".into();
    let chunks = events(&response(server.post(CHAT, &request)).1);
    let parts = [
        "/delta/reasoning_content",
        "/delta/content",
        "/delta/tool_calls/0/function/name",
        "/finish_reason",
    ];
    assert_eq!(parts.map(|part| joined(&chunks, part)), ["", "So", "f", "tool_calls"]);
    assert_eq!(chunks.last().unwrap()["usage"]["completion_tokens"], 2);
    assert!(chunks.iter().rev().skip(1).all(|chunk| chunk.get("usage") == Some(&Value::Null)));

    let stopped = server.answer(TEXT, &json!({"prompt": "a", "stop": "nk>S"}))["choices"][0].take();
    assert_eq!([&stopped["text"], &stopped["finish_reason"]], ["Hm</thi", "stop"]);
}

#[test]
fn bad_requests_get_the_errors_of_the_api() {
    let model = scripted();
    let server = Server::start(model.path(), "--context 64 --max-request 2KiB");
    let hi = json!([{"role": "user", "content": "hi"}]);
    let refusals = [
        (
            server.send("GET /v1/models HTTP/1.0\r\nAuthorization: Bearer open\r\n\r\n"),
            401,
            "invalid_api_key",
        ),
        (server.send("hello\r\n\r\n"), 400, "HTTP"),
        (
            server.send(&format!("GET / HTTP/1.0\r\nX: {}\r\n\r\n", "x".repeat(20_000))),
            431,
            "headers",
        ),
        (server.post("/v1/embeddings", "{}"), 404, "unknown_url"),
        (server.post("/v1/models", "{}"), 405, "GET"),
        (server.post(TEXT, json!({"prompt": "x".repeat(50_000)})), 413, "limit of 2"),
        (server.post(TEXT, "[1"), 400, "JSON"),
        (server.post(CHAT, format!("{{\"unread\": {}", "[".repeat(1000))), 400, "recursion limit"),
        (server.post(TEXT, json!({"prompt": "x", "stop": vec!["y"; 257]})), 400, "at most 256"),
        (
            server.post(CHAT, json!({"messages": hi, "parallel_tool_calls": 1})),
            400,
            "parallel_tool",
        ),
        (server.post(TEXT, json!({"prompt": "x".repeat(65)})), 400, "context_length_exceeded"),
        (server.post(TEXT, json!({"prompt": [101]})), 400, "vocabulary"),
        (server.post(TEXT, json!({"prompt": "x", "max_tokens": -2})), 400, "max_tokens"),
        (server.post(CHAT, json!({"messages": hi, "temperature": -1})), 400, "temperature"),
        (server.post(CHAT, json!({"messages": hi, "n": 129})), 400, "`n`"),
        (server.post(CHAT, json!({"messages": hi, "tool_choice": "required"})), 400, "tool_choice"),
        (server.post(CHAT, json!({"messages": []})), 400, "no messages"),
    ];
    for (stream, expected, words) in refusals {
        let (status, body) = response(stream);
        let is_an_error =
            serde_json::from_str::<Value>(&body).unwrap()["error"]["message"].is_string();
        assert!(status == expected && is_an_error && body.contains(words), "{status}: {body}");
    }
    assert_eq!(response(server.send("GET /health HTTP/1.0\r\n\r\n")).0, 200);
    assert!(server.get("/v1/models").1.contains(r#""max_model_len":64"#));

    let chunked = "Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n3\r\n{\"p\r\n19\r\nrompt\":\"a\",\"stream\":true}\r\n0\r\n\r\n";
    let (status, body) = response(server.send(&format!("POST {TEXT} HTTP/1.1\r\n{KEY}{chunked}")));
    assert!(status == 200 && body.ends_with("data: [DONE]\n\n\r\n0\r\n\r\n"), "{body}");
}

#[test]
fn a_disconnect_cancels_the_request_and_keeps_its_prefix_cached() {
    let model = talker("llama");
    let server = Server::start(model.path(), "--context 30000 --parallel 2");
    let mut request =
        json!({"prompt": "x".repeat(40), "max_tokens": 29_000, "ignore_eos": true, "stream": true});
    skip_to(&mut server.post(TEXT, &request), "data: ");
    server.await_metric("requests_cancelled_total 1");
    server.await_metric("requests_running 0");
    request["max_tokens"] = 1.into();
    request["stream"] = false.into();
    assert_eq!(
        server.answer(TEXT, &request)["usage"]["prompt_tokens_details"]["cached_tokens"],
        39
    );
}

#[test]
fn a_request_that_gives_nan_fails_alone() {
    let model = with_nan_token("llama");
    let server = Server::start(model.path(), "--parallel 2 --temperature 0");
    let good = json!({"prompt": [5, 6, 7], "max_tokens": 8, "ignore_eos": true});
    let text = |answer: &Value| answer["choices"][0]["text"].clone();
    let expected = text(&server.answer(TEXT, &good));

    // The board is stopped, so that the good request still runs when the other is sent.
    let board = server.board();
    kill(board, Signal::SIGSTOP).unwrap();
    let beside = server.post(TEXT, &good);
    server.await_metric("requests_running 1");
    let bad = server.post(TEXT, json!({"prompt": [5, 6, NAN_TOKEN, 8, 9]}));
    kill(board, Signal::SIGCONT).unwrap();

    let (status, body) = response(bad);
    assert!(status == 500 && body.contains("not finite"), "{status}: {body}");
    assert_eq!(text(&serde_json::from_str(&response(beside).1).unwrap()), expected);
    assert_eq!(text(&server.answer(TEXT, &good)), expected);
    server.await_metric("board_restarts_total 0");
}

#[test]
fn a_stuck_board_fills_the_queue_and_a_killed_one_loses_no_request() {
    let model = talker("lfm2");
    let flags = format!("{FLAGS} --raw -p abc -n 600 --temperature 1 --seed 3 --ignore-eos");
    let expected = fixture::json(&mut forebay("run", model.path(), &flags))["text"].take();
    let mut server = Server::start(model.path(), "--parallel 1 --queue 1 --keep-alive 0.02");
    let mut request = json!({"prompt": "abc", "max_tokens": 600, "seed": 3, "ignore_eos": true});

    let board = server.board();
    kill(board, Signal::SIGSTOP).unwrap();
    let mut whole = server.post(TEXT, &request);
    skip_to(&mut whole, "HTTP/1.0 200");
    request["stream"] = true.into();
    let mut streamed = server.post(TEXT, &request);
    skip_to(&mut streamed, ": keep-alive");
    assert_eq!(response(server.post(TEXT, &request)).0, 429);

    kill(board, Signal::SIGKILL).unwrap();
    let rest = |stream| std::io::read_to_string(stream).unwrap();
    let whole: Value = serde_json::from_str(rest(whole).split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(whole["choices"][0]["text"], expected);
    // This one is in the middle of its answer, most likely.
    kill(server.board(), Signal::SIGKILL).unwrap();
    assert_eq!(joined(&events(&rest(streamed)), "/text"), expected);
    server.answer(TEXT, &json!({"prompt": "abc"}));
    server.await_metric("board_restarts_total 2");

    kill(Pid::from_raw(server.host.id() as i32), Signal::SIGTERM).unwrap();
    assert!(server.host.wait().unwrap().success());
}

#[test]
fn every_released_metric_is_exported_and_each_alias_equals_its_successor() {
    let model = talker("llama");
    let server = Server::start(model.path(), &format!("--draft {}", model.path().display()));
    let request = json!({"prompt": "abc", "max_tokens": 30, "temperature": 0, "ignore_eos": true});
    server.answer(TEXT, &request);
    let (_, metrics) = server.get("/metrics");
    let value = |name: &str| -> f64 {
        let start = format!("forebay_{name} ");
        let found = metrics.lines().find_map(|line| line.strip_prefix(&start));
        found.unwrap_or_else(|| panic!("no {name} in {metrics}")).parse().unwrap()
    };
    let unchanged = "requests_running requests_waiting requests_cancelled_total prompt_tokens_total
        cached_tokens_total generated_tokens_total prompt_seconds_total decode_seconds_total
        disk_bytes_total board_restarts_total first_token_seconds_sum first_token_seconds_count";
    assert!(unchanged.split_whitespace().all(|name| value(name) >= 0.0), "{metrics}");
    assert_eq!(value("responses_total{code=\"200\"}"), 1.0);
    for (alias, successor) in [
        ("guesses_total", "drafted_tokens_total"),
        ("right_guesses_total", "accepted_tokens_total"),
        ("decode_passes_total", "decode_steps_total"),
    ] {
        assert!(value(successor) > 0.0, "{successor} in {metrics}");
        assert_eq!(value(alias), value(successor), "{alias}");
    }
    assert_eq!(value("decode_steps_total") + value("accepted_tokens_total"), 29.0);
}

#[test]
fn requests_are_framed_as_http_says() {
    let model = scripted();
    let server = Server::start(model.path(), "--context 64 --max-request 2KiB");
    let post =
        |rest: &str| format!("POST {TEXT} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n{KEY}{rest}");
    let chunked = |body: &str| post(&format!("Transfer-Encoding: chunked\r\n\r\n{body}"));
    let body = r#"{"prompt":"a"}"#;
    let name =
        serde_json::from_str::<Value>(&server.get("/v1/models").1).unwrap()["data"][0]["id"].take();
    let escaped: String =
        name.as_str().unwrap().bytes().map(|byte| format!("%{byte:02x}")).collect();
    for (request, status, words) in [
        ("\r\nGET /health HTTP/1.0\r\n\r\n".to_owned(), 200, " GMT\r\n"),
        (format!("GET http://{}/health?a HTTP/1.0\r\n\r\n", server.address), 200, "\"ok\""),
        (format!("GET /v1/models/{escaped} HTTP/1.0\r\n{KEY}\r\n"), 200, "owned_by"),
        (format!("GET {TEXT} HTTP/1.0\r\n{KEY}\r\n"), 405, "\r\nAllow: POST\r\n"),
        (format!("GET /{} HTTP/1.0\r\n\r\n", "x".repeat(20_000)), 414, "URL"),
        (post(&("X: y\r\n".repeat(101) + "\r\n")), 431, "headers"),
        (post(&format!("Content-Length: 14\r\nContent-Length: 14\r\n\r\n{body}")), 200, "choices"),
        (post(&format!("Content-Length: +14\r\n\r\n{body}")), 400, "content-length"),
        (post("Content-Length: 3\r\nContent-Length: 14\r\n\r\n"), 400, "content-length"),
        (post("Transfer-Encoding: gzip, chunked\r\n\r\n"), 400, "only chunks"),
        (post("Expect: 100-continue\r\nContent-Length: 9999\r\n\r\n"), 413, "limit of 2"),
        (post(&format!("Expect: 100-continue\r\nContent-Length: 14\r\n\r\n{body}")), 100, "200 OK"),
        (post(&format!("Expect: other\r\nContent-Length: 14\r\n\r\n{body}")), 200, "choices"),
        (chunked(&format!("E;a=b\r\n{body}\r\n0\r\nTrailing: c\r\n\r\n")), 200, "choices"),
        (chunked(&format!("E\r\n{body}more\r\n\r\n0\r\n\r\n")), 400, "not valid HTTP"),
        (chunked(&format!("E\r\n{body}\r\n\r\n\r\n")), 400, "not valid HTTP"),
        (chunked(&format!("ffffffff\r\n{}", "x".repeat(3000))), 413, "limit of 2"),
    ] {
        let text = std::io::read_to_string(server.send(&request)).unwrap();
        assert!(text[8..].starts_with(&format!(" {status} ")) && text.contains(words), "{text}");
    }
    // A proxy in front might end this body elsewhere, so nothing after it is read (RFC 9112, 6.3).
    let both = format!(
        "POST {TEXT} HTTP/1.1\r\n{KEY}Content-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n\
         E\r\n{body}\r\n0\r\n\r\nGET /health HTTP/1.0\r\n\r\n"
    );
    let text = std::io::read_to_string(server.send(&both)).unwrap();
    assert_eq!(text.matches("HTTP/1.").count(), 1, "{text}");
    assert_eq!(response(server.send("HEAD /health HTTP/1.0\r\n\r\n")), (200, String::new()));
}

#[test]
fn a_connection_serves_many_requests_and_a_half_closed_one_gets_its_response() {
    let model = scripted();
    let server = Server::start(model.path(), "--temperature 0");
    let post = |body: &str| {
        format!("POST {TEXT} HTTP/1.1\r\n{KEY}Content-Length: {}\r\n\r\n{body}", body.len())
    };
    let mut stream = server.send(&post(r#"{"prompt":"a","stream":true}"#));
    skip_to(&mut stream, "data: [DONE]");
    let last = "GET /health HTTP/1.1\r\nConnection: close\r\n\r\n";
    let pipelined = post("[") + &post(r#"{"prompt":"a"}"#) + last;
    stream.get_mut().write_all(pipelined.as_bytes()).unwrap();
    let text = std::io::read_to_string(stream).unwrap();
    let statuses: Vec<_> = text.split("HTTP/1.1 ").skip(1).map(|rest| &rest[..3]).collect();
    assert_eq!(statuses, ["400", "200", "200"], "{text}");

    for (request, status) in [("GET /health HTTP/1.1\r\n\r\n", 200), ("GET /health HT", 400)] {
        let stream = server.send(request);
        stream.get_ref().shutdown(Shutdown::Write).unwrap();
        assert_eq!(response(stream).0, status);
    }
}
