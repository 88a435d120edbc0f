//! `forebay serve`: several answers to a prompt, and lists of prompts.

use std::io::BufRead;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::client::{CHAT, Server, TEXT, events, joined, response, skip_to};
use super::talker;

#[test]
fn each_choice_is_the_answer_that_its_prompt_and_seed_get_alone() {
    for family in ["llama", "lfm2"] {
        let model = talker(family);
        let server = Server::start(model.path(), "--context 128 --parallel 4");
        let prompts = ["a".repeat(40), "bcd".into()];
        let ask = |prompt: Value, n: usize, seed: usize| json!({"prompt": prompt, "n": n, "seed": seed, "max_tokens": 9, "ignore_eos": true});
        let mut request = ask(json!(prompts), 5, 7);
        let whole = server.answer(TEXT, &request);
        assert_eq!(
            [&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]],
            [43, 90]
        );
        if family == "llama" {
            // Each of the later answers computes its prompt's last token only.
            server.await_metric("prompt_tokens_total 51");
        }
        request["stream"] = true.into();
        let chunks = events(&response(server.post(TEXT, &request)).1);
        for index in 0..10 {
            let alone = server.answer(TEXT, &ask(json!(prompts[index / 5]), 1, 7 + index % 5));
            let text = &alone["choices"][0]["text"];
            let choice = &whole["choices"][index];
            assert_eq!([&choice["index"], &choice["text"]], [&index.into(), text]);
            let is_own = |chunk: &&Value| chunk["choices"][0]["index"] == index;
            let own: Vec<_> = chunks.iter().filter(is_own).cloned().collect();
            assert_eq!(joined(&own, "/text"), *text);
            assert_eq!(joined(&own, "/finish_reason"), "length");
        }
        assert_ne!(whole["choices"][0]["text"], whole["choices"][1]["text"]);
    }
}

#[test]
fn many_choices_leave_a_slot_and_the_queue_to_other_clients() {
    let model = talker("llama");
    let server = Server::start(model.path(), "--context 30000 --parallel 4 --queue 0");
    let hi = json!([{"role": "user", "content": "hi"}]);
    let endless = server.post(CHAT, json!({"messages": hi, "n": 128, "ignore_eos": true}));
    // The choices that run ahead of the first are soon paused.
    let has_three = |_| {
        sleep(Duration::from_millis(10));
        let metrics = server.get("/metrics").1;
        let gauge = |name| metrics.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        let gauges = ["forebay_requests_running ", "forebay_requests_paused "].map(gauge);
        gauges.iter().map(|count| count.parse::<usize>().unwrap()).sum::<usize>() == 3
    };
    assert!((0..3000).any(has_three));
    server.answer(CHAT, &json!({"messages": hi, "max_tokens": 2}));
    drop(endless);
    server.await_metric("requests_cancelled_total 3");

    let request = json!({"messages": hi, "n": 20, "max_tokens": 1, "stream": true});
    let chunks = events(&response(server.post(CHAT, &request)).1);
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
    let openings = choices.filter(|choice| choice["delta"]["role"] == "assistant");
    assert!(openings.map(|choice| choice["index"].as_u64().unwrap()).eq(0..20), "{chunks:?}");
}

#[test]
fn a_stream_opens_while_its_request_waits() {
    let model = talker("llama");
    let server = Server::start(model.path(), "--context 30000 --parallel 1 --keep-alive 0.01");
    let _running = server.post(TEXT, json!({"prompt": "x", "max_tokens": -1, "ignore_eos": true}));
    server.await_metric("requests_running 1");
    let hi = json!([{"role": "user", "content": "hi"}]);
    let waiting = server.post(CHAT, json!({"messages": hi, "stream": true}));
    let mut body = waiting.lines().map(Result::unwrap).skip_while(|line| !line.is_empty());
    let first = body.nth(1).unwrap();
    assert!(first.contains(r#""role":"assistant""#), "{first}");
}

#[test]
fn a_long_list_of_prompts_takes_turns_with_other_requests() {
    let model = talker("llama");
    let server = Server::start(model.path(), "--context 64 --parallel 1 --queue 1");
    let prompts: Vec<_> = (0..500).map(|number| format!("{number}")).collect();
    // Its choices would take minutes, were they not cancelled.
    let long = json!({"prompt": prompts, "n": 128, "max_tokens": 50, "stream": true});
    let mut long = server.post(TEXT, long);
    skip_to(&mut long, "data: ");
    let echoed = server.answer(TEXT, &json!({"prompt": prompts, "echo": true, "max_tokens": 0}));
    let texts = echoed["choices"].as_array().unwrap().iter().map(|choice| &choice["text"]);
    assert!(texts.eq(&prompts));
}
