//! `forebay serve` beside clients that send nothing, read nothing, or ask for too much.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use super::client::{CHAT, KEY, Server, TEXT, TIMEOUT_SCALE, events, joined, response};
use super::{scripted, talker};
use crate::fixture::{assert_refused, under_ulimit};
use crate::rewrite::edit_json;

const BODY: &str = r#"{"prompt":"a","max_tokens":1}"#;

/// Sends `sent` bytes of a body that has `rest` and `BODY` still to come.
fn stalled_upload(server: &Server, sent: usize, rest: usize) -> BufReader<TcpStream> {
    let length = sent + rest + BODY.len();
    let mut stream =
        server.send(&format!("POST {TEXT} HTTP/1.0\r\n{KEY}Content-Length: {length}\r\n\r\n"));
    // It may be evicted meanwhile.
    let _ = stream.get_mut().write_all(" ".repeat(sent).as_bytes());
    stream
}

/// Repeats the text of some tokens, so that few steps make a long answer.
pub fn lengthen_tokens(model: &Path, times: usize, is_chosen: fn(&str) -> bool) {
    let longer = |piece: &str| piece.repeat(if is_chosen(piece) { times } else { 1 });
    edit_json(&model.join("tokenizer.json"), |tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        *vocabulary = vocabulary.iter().map(|(piece, id)| (longer(piece), id.clone())).collect();
        for added in tokenizer["added_tokens"].as_array_mut().unwrap() {
            added["content"] = longer(added["content"].as_str().unwrap()).into();
        }
    });
}

fn assert_serves(server: &Server) {
    assert_eq!(server.get("/health").0, 200);
    assert_eq!(response(server.post(TEXT, BODY)).0, 200);
}

#[test]
fn idle_connections_and_stalled_uploads_keep_nobody_waiting() {
    let model = scripted();
    let server = Server::start(model.path(), "--parallel 1 --queue 0");
    let mut uploads: Vec<_> = (0..50).map(|_| stalled_upload(&server, 100, 60_000)).collect();
    let mut idle: Vec<_> = (0..250).map(|_| server.send("")).collect();
    assert_serves(&server);
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0, "the oldest is closed, and gets no 408");

    let mut oldest = uploads.swap_remove(0);
    oldest.get_mut().write_all((" ".repeat(60_000) + BODY).as_bytes()).unwrap();
    assert_eq!(response(oldest).0, 200);
}

#[test]
fn stalled_uploads_give_way_when_their_bytes_or_connections_run_out() {
    let model = scripted();
    // There is room for two bodies, and for 17 connections that send.
    let mut command = Server::command(model.path(), "--parallel 1 --queue 0 --max-request 16KiB");
    let server = Server::spawn(command.env(TIMEOUT_SCALE, "1"));
    let large = || response(server.post(TEXT, " ".repeat(16_000) + BODY)).0;
    let has_evicted =
        || !server.get("/metrics").1.contains("\nforebay_connections_evicted_total 0\n");
    // Bodies that arrive together may refuse each other, and then there is nothing to evict.
    let mut stalled = Vec::new();
    assert!((0..30).any(|_| {
        stalled.push(stalled_upload(&server, 16_000, 0));
        large() == 200 && has_evicted()
    }));
    drop(stalled);
    // Once the first 17 have stalled, there is room for all that wait.
    let _small: Vec<_> = (0..24).map(|_| stalled_upload(&server, 0, 0)).collect();
    assert_eq!(large(), 200);
    assert_serves(&server);
}

#[test]
fn live_uploads_get_an_answer_or_429_and_never_a_reset() {
    let model = scripted();
    // There is room for two bodies of the twelve.
    let server = Server::start(model.path(), "--parallel 1 --queue 0 --max-request 16KiB");
    let mut uploads: Vec<_> = (0..12).map(|_| stalled_upload(&server, 0, 16_000)).collect();
    for piece in [" ".repeat(8000), " ".repeat(8000), BODY.into()] {
        for upload in &mut uploads {
            upload.get_mut().write_all(piece.as_bytes()).unwrap();
        }
        assert_eq!(server.get("/health").0, 200);
    }
    let statuses: Vec<_> = uploads.into_iter().map(|upload| response(upload).0).collect();
    assert!(statuses.contains(&200), "{statuses:?}");
    assert!(statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
}

#[test]
fn every_place_in_a_long_queue_has_room_for_a_body() {
    let model = scripted();
    let server = Server::start(model.path(), "--parallel 1 --queue 47 --max-request 16KiB");
    let uploads: Vec<_> = (0..48).map(|_| stalled_upload(&server, 16_000, 0)).collect();
    for mut upload in uploads.into_iter().rev() {
        upload.get_mut().write_all(BODY.as_bytes()).unwrap();
        assert_eq!(response(upload).0, 200);
    }
}

#[test]
fn a_slow_reader_gives_up_its_slot_and_later_gets_the_same_answer() {
    for name in ["llama", "lfm2"] {
        let model = talker(name);
        lengthen_tokens(model.path(), 4000, |piece| piece.len() == 1 && piece != "a");
        let server = Server::start(model.path(), "--parallel 1 --context 256");
        let mut request =
            json!({"prompt": "aaa", "max_tokens": 150, "seed": 3, "ignore_eos": true});
        let expected = server.answer(TEXT, &request)["choices"][0]["text"].take();
        request["stream"] = true.into();
        let slow = server.post(TEXT, &request);
        server.await_metric("requests_paused 1");
        assert_serves(&server);
        assert_eq!(joined(&events(&response(slow).1), "/text"), expected, "{name}");
    }
}

#[test]
fn an_answer_that_outgrows_the_heap_is_cut_and_a_stream_is_not() {
    let model = scripted();
    let word = "So".repeat(10_000);
    lengthen_tokens(model.path(), 10_000, |piece| piece == "So");
    let server = Server::start(model.path(), "--temperature 0 --max-request 1KiB --context 512");
    let mut request = json!({"prompt": "a", "max_tokens": 360, "ignore_eos": true});
    let whole = server.answer(TEXT, &request);
    let tokens = whole["usage"]["completion_tokens"].as_u64().unwrap();
    assert!((60..360).contains(&tokens), "{tokens}");
    assert_eq!(whole["choices"][0]["finish_reason"], "length");

    request["stream"] = true.into();
    let streamed = joined(&events(&response(server.post(TEXT, &request)).1), "/text");
    // The script has six tokens.
    assert_eq!(streamed.matches(&word).count(), 60);
    assert!(streamed.starts_with(whole["choices"][0]["text"].as_str().unwrap()));
}

#[test]
fn requests_that_grow_when_they_are_parsed_are_refused() {
    let model = scripted();
    let server = Server::start(model.path(), "--context 256");
    let chat = |content: &str, tool: Value| {
        let tools = json!([{"function": {"name": "f", "parameters": tool}}]);
        json!({"messages": [{"role": "user", "content": content}], "tools": tools})
    };
    for (path, body, status, code) in [
        (CHAT, chat("hi", vec![json!({"": 0}); 9000].into()), 413, "request_too_large"),
        (CHAT, chat(&"1,".repeat(32_000), json!({})), 400, "context_length_exceeded"),
        (TEXT, json!({"prompt": "1".repeat(65_000)}), 400, "context_length_exceeded"),
        (TEXT, json!({"prompt": vec![0; 32_000]}), 400, "context_length_exceeded"),
    ] {
        let (seen, text) = response(server.post(path, body));
        assert!(seen == status && text.contains(code), "{seen}: {text}");
    }
    assert_serves(&server);
}

#[test]
fn connections_leave_the_descriptors_that_a_restart_needs() {
    let model = scripted();
    let mut command = Server::command(model.path(), "--queue 64");
    command.env(TIMEOUT_SCALE, "1");
    let server = Server::spawn(&mut under_ulimit("-n 96", &command));
    let _uploads: Vec<_> = (0..100).map(|_| stalled_upload(&server, 1, 0)).collect();
    let _idle: Vec<_> = (0..100).map(|_| server.send("")).collect();
    assert_serves(&server);
    kill(server.board(), Signal::SIGKILL).unwrap();
    assert_eq!(response(server.post(TEXT, BODY)).0, 200);
    server.await_metric("board_restarts_total 1");

    let refused = under_ulimit("-n 32", &command).output().unwrap();
    assert_refused(&refused, 2, &["32 open files", "ulimit -n"]);
}

#[test]
fn a_timeout_scale_that_is_out_of_range_is_named() {
    let model = scripted();
    let output = Server::command(model.path(), "").env(TIMEOUT_SCALE, "0").output().unwrap();
    assert_refused(&output, 2, &[TIMEOUT_SCALE, "1 to 1000"]);
}
