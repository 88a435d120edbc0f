//! What `forebay serve` does around every dialect: its log, CORS, keys, routes and errors.

use std::io::{BufRead, BufReader, read_to_string};
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use super::client::{CHAT, KEY, Server, TEXT, response, skip_to};
use super::{scripted, talker};
use crate::fixture::assert_refused;

fn logging(model: &std::path::Path, flags: &str) -> Server {
    let mut command = Server::command(model, flags);
    Server::launch(command.env("FOREBAY_API_KEY", "sesame").stderr(Stdio::piped()))
}

/// Stops the server once it has logged `words`, since it waits only briefly for its log at the end.
/// Returns what it wrote after it began to listen.
fn stop_for_log(mut server: Server, words: &str) -> Vec<String> {
    let lines = BufReader::new(server.host.stderr.take().unwrap()).lines().map(Result::unwrap);
    let stop_at_words = |line: &String| {
        if line.contains(words) {
            kill(Pid::from_raw(server.host.id() as i32), Signal::SIGTERM).unwrap();
        }
    };
    let lines = lines.skip_while(|line| !line.starts_with("listening"));
    lines.inspect(stop_at_words).skip(1).collect()
}

fn exchange(server: &Server, line: &str, headers: &str, body: &str) -> String {
    let request =
        format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    read_to_string(server.send(&request)).unwrap()
}

#[test]
fn each_request_gets_one_line_without_its_text_or_key() {
    let model = scripted();
    let server = logging(model.path(), "--temperature 0 --context 64 --max-request 2KiB");
    let chat = json!({"messages": [{"role": "user", "content": "secret"}]});
    server.answer(&format!("{CHAT}?key=sesame"), &chat);
    assert_eq!(response(server.post(TEXT, r#"{"prompt":"secret","top_p":"secret"}"#)).0, 400);
    assert_eq!(response(server.post(TEXT, "secret".repeat(999))).0, 413);
    assert_eq!(server.get("/a\u{85}b\u{2028}\u{9b}31m").0, 404);
    assert_eq!(server.get(&"/long".repeat(999)).0, 404);
    assert_eq!(response(server.send("secret\r\n\r\n")).0, 400);

    let log = stop_for_log(server, " - - 400 ");
    let expected = [
        " POST /v1/chat/completions 200 prompt=13 cached=0 generated=5 ttft=",
        " POST /v1/completions 400 total=",
        " error=request_too_large advice=\"--max-request",
        " GET /a%C2%85b%E2%80%A8%C2%9B31m 404 total=",
        "/lo... 404 ",
        " - - 400 ",
    ];
    assert_eq!(log.len(), expected.len(), "{log:#?}");
    for (line, words) in log.iter().zip(expected) {
        assert!(line.contains(words) && line.is_ascii(), "{line}");
        assert!(!line.contains("secret") && !line.contains("sesame"), "{line}");
    }

    let quiet = logging(model.path(), "--no-request-log");
    quiet.answer(CHAT, &chat);
    assert_eq!(stop_for_log(quiet, "listening"), [""; 0]);
}

#[test]
fn a_client_that_leaves_is_logged_and_a_blocked_stderr_stalls_nobody() {
    let model = talker("llama");
    let mut server = logging(model.path(), "--context 30000");
    let mut log = BufReader::new(server.host.stderr.take().unwrap()).lines().map(Result::unwrap);
    let endless = json!({"prompt": "x", "max_tokens": 29_000, "ignore_eos": true, "stream": true});
    skip_to(&mut server.post(TEXT, &endless), "data: ");
    let mut next_with = |words: &str| log.find(|line| line.contains(words)).unwrap();
    assert!(next_with(" POST ").ends_with(" error=cancelled"));

    // The lines come to more than a pipe and two backlogs hold.
    let path = "/\u{e9}".repeat(50);
    (0..800).for_each(|_| assert_eq!(server.get(&path).0, 404));
    server.answer(TEXT, &json!({"prompt": "x", "max_tokens": 1}));
    assert!(next_with("warning").contains("lines were dropped"));
}

#[test]
fn cors_opens_answers_streams_and_errors_to_the_named_origins_only() {
    const PAGE: &str = "Origin: https://app.example\r\n";
    const OTHER: &str = "Origin: https://app.example.other.example\r\n";
    const ALLOWED: &str = "\r\nAccess-Control-Allow-Origin: https://app.example\r\n";
    const ASKING: &str = "Access-Control-Request-Method: POST\r\n\
                          Access-Control-Request-Headers: authorization, x-api-key\r\n";
    let model = scripted();
    let flags = "--cors http://localhost:3000 --cors HTTPS://App.example:443/";
    let keyed = Server::start(model.path(), flags);
    let mut command = Server::command(model.path(), flags);
    let open = Server::launch(command.env_remove("FOREBAY_API_KEY").stderr(Stdio::null()));
    let post = format!("POST {TEXT}");
    let options = format!("OPTIONS {TEXT}");
    let whole = r#"{"prompt":"a"}"#;
    let stream = r#"{"prompt":"a","stream":true}"#;
    for (server, line, headers, body, status, is_allowed) in [
        (&keyed, &options, [PAGE, ASKING], "", 204, true),
        (&keyed, &options, [OTHER, ASKING], "", 401, false),
        (&keyed, &post, [PAGE, KEY], whole, 200, true),
        (&keyed, &post, [PAGE, KEY], stream, 200, true),
        (&keyed, &post, [PAGE, KEY], "[", 400, true),
        (&keyed, &post, [PAGE, ASKING], whole, 401, true),
        (&keyed, &post, [OTHER, KEY], whole, 200, false),
        (&open, &post, [PAGE, ""], whole, 200, true),
        (&open, &post, [OTHER, ""], whole, 403, false),
        (&open, &options, [OTHER, ASKING], "", 403, false),
    ] {
        let text = exchange(server, line, &headers.concat(), body);
        assert_eq!(text[9..12], status.to_string(), "{text}");
        assert_eq!(text.contains(ALLOWED), is_allowed, "{text}");
        assert_eq!(text.contains("Access-Control"), is_allowed, "{text}");
        assert_eq!(text.contains("Allow-Headers: authorization, x-api-key\r\n"), status == 204);
        assert!(text.contains("\r\nVary: Origin\r\n") && !text.contains("--"), "{text}");
    }
    for origin in ["localhost:3000", "https://app.example/page", "https://*.example"] {
        let refused = Server::command(model.path(), &format!("--cors {origin}")).output().unwrap();
        assert_refused(&refused, 2, &["--cors", "no path"]);
    }
}

#[test]
fn routes_answer_without_v1_and_errors_name_no_flag_or_path() {
    let model = scripted();
    let template = "{{ raise_exception('roles must alternate') }}";
    std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let server = logging(model.path(), "--context 64");
    server.answer("/completions", &json!({"prompt": "a"}));
    assert_eq!(server.get("/models"), server.get("/v1/models"));
    assert_eq!(response(server.send("GET /v1/health HTTP/1.0\r\n\r\n")).0, 200);
    for (header, status) in [("x-api-key: sesame\r\n", "200"), ("x-api-key: open\r\n", "401")] {
        assert_eq!(&exchange(&server, "GET /v1/models", header, "")[9..12], status);
    }

    let folder = model.path().file_name().unwrap().to_str().unwrap();
    let long = json!({"prompt": vec![9; 65]});
    let chat = json!({"messages": [{"role": "user", "content": "hi"}]});
    for (path, body, status, words) in [
        ("/v1/v1/completions", &chat, 404, "POST /v1/chat/completions, /v1/completions"),
        (
            TEXT,
            &long,
            400,
            "This model's maximum context length is 64 tokens. The prompt is too long",
        ),
        (CHAT, &chat, 400, "roles must alternate"),
    ] {
        let (seen, text) = response(server.post(path, body));
        assert!(seen == status && text.contains(words), "{seen}: {text}");
        assert!(!text.contains("--") && !text.contains(folder), "{text}");
    }
    let log = stop_for_log(server, &format!("POST {CHAT} 400")).join("\n");
    assert!(log.contains("--context") && log.contains(folder), "{log}");
}
