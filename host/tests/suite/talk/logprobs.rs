//! `forebay serve`: logprobs and scoring, in the shapes of OpenAI's API.

use serde_json::{Value, json};

use super::client::{CHAT, Server, TEXT, events, joined, response};
use super::{CALL, SCRIPT, scripted, talker};
use crate::fixture::Fixture;
use crate::rewrite::{configure, edit_json};

/// Twice the tolerance of a logit, since a logprob is the difference of two.
const TOLERANCE: f64 = 0.02;
const COLUMNS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    logits.iter().map(|&logit| f64::from(logit) - total.ln()).collect()
}

/// A talker's token.
fn name(token: usize) -> String {
    let characters = ('!'..='|').chain([' ']).map(String::from);
    let added = ["<unk>", "<s>", "</s>"].into_iter().chain(SCRIPT).map(String::from);
    added.chain(characters).nth(token).unwrap()
}

/// Holds one token's entries to the row of transformers' logits before it.
fn assert_scored(logprobs: &Value, at: usize, token: usize, logits: &[f32], top_k: usize) {
    let expected = log_softmax(logits);
    let is_near =
        |seen: &Value, token: usize| (seen.as_f64().unwrap() - expected[token]).abs() < TOLERANCE;
    assert_eq!(logprobs["tokens"][at], name(token));
    assert!(is_near(&logprobs["token_logprobs"][at], token), "{at}");

    let mut sorted = expected.clone();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let top = logprobs["top_logprobs"][at].as_object().unwrap();
    assert!((top_k..=top_k + 1).contains(&top.len()), "{top:?}");
    assert_eq!(top[&name(token)], logprobs["token_logprobs"][at]);
    for (other, &logprob) in expected.iter().enumerate() {
        match top.get(&name(other)) {
            Some(seen) => assert!(is_near(seen, other), "{at}: {other}"),
            None => assert!(logprob < sorted[top_k - 1] + TOLERANCE, "{at}: {other}"),
        }
    }
}

fn streamed(server: &Server, path: &str, request: &Value) -> Vec<Value> {
    let mut request = request.clone();
    request["stream"] = true.into();
    events(&response(server.post(path, request)).1)
}

/// One list of the chunks' logprobs, joined.
fn column(chunks: &[Value], key: &str) -> Value {
    let lists = chunks.iter().filter_map(|chunk| chunk["choices"][0]["logprobs"][key].as_array());
    lists.flatten().cloned().collect()
}

#[test]
fn prompts_and_answers_get_the_logprobs_of_transformers() {
    for family in ["llama", "lfm2"] {
        let Fixture { tokens, expected, .. } = Fixture::named(family);
        let model = talker(family);
        let server = Server::start(model.path(), "--context 128 --chunk 16");
        let prompts = [&tokens[..20], &tokens[..], &tokens[..1], &tokens[..40]];
        let mut request = json!({"prompt": prompts, "echo": true, "logprobs": 5, "max_tokens": 0});
        let scored = server.answer(TEXT, &request);
        assert_eq!(scored["usage"]["total_tokens"], 61 + tokens.len());
        for (index, prompt) in prompts.into_iter().enumerate() {
            let choice = &scored["choices"][index];
            let text: String = prompt.iter().map(|&token| name(token as usize)).collect();
            assert_eq!((&choice["index"], &choice["text"]), (&index.into(), &text.into()));
            let logprobs = &choice["logprobs"];
            assert!(
                COLUMNS.iter().all(|key| logprobs[key].as_array().unwrap().len() == prompt.len())
            );
            assert!(
                logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null()
            );
            for (at, &token) in prompt.iter().enumerate().skip(1) {
                assert_scored(logprobs, at, token as usize, &expected[at - 1], 5);
            }
        }

        request["prompt"] = json!(tokens);
        let chunks = streamed(&server, TEXT, &request);
        assert_eq!(joined(&chunks, "/text"), scored["choices"][1]["text"]);
        for key in COLUMNS {
            assert_eq!(column(&chunks, key), scored["choices"][1]["logprobs"][key], "{key}");
        }

        // They are the model's own, whatever chooses the token.
        let request = json!({"prompt": tokens[..9], "logprobs": 20, "max_tokens": 1,
            "temperature": 0.3, "logit_bias": {"50": 100}});
        let answer = server.answer(TEXT, &request);
        assert_scored(&answer["choices"][0]["logprobs"], 0, 50, &expected[8], 20);
    }
}

#[test]
fn a_chat_lists_every_token_of_its_answer_whole_or_streamed() {
    const EPSILON: f64 = 1e-5;
    let model = scripted();
    configure(model.path(), "rms_norm_eps", EPSILON.into());
    let server = Server::start(model.path(), "--temperature 0");
    let request = json!({"messages": [{"role": "user", "content": "hi"}], "logprobs": true,
        "top_logprobs": 2, "tools": [{"type": "function", "function": {"name": "f"}}]});
    let whole = server.answer(CHAT, &request);
    let content = &whole["choices"][0]["logprobs"]["content"];
    assert_eq!(content.as_array().unwrap().len(), SCRIPT.len());
    // One logit is not 0: the RMS norm of a single 1 among 64.
    let logit = (1.0 / 64.0 + EPSILON).sqrt().recip();
    let other = -(logit.exp() + 100.0).ln();
    for (entry, token) in content.as_array().unwrap().iter().zip(SCRIPT) {
        assert_eq!((&entry["token"], &entry["bytes"]), (&json!(token), &json!(token.as_bytes())));
        let [first, second] = &entry["top_logprobs"].as_array().unwrap()[..] else { panic!() };
        assert_eq!([&first["token"], &first["logprob"]], [&entry["token"], &entry["logprob"]]);
        assert!((first["logprob"].as_f64().unwrap() - (logit + other)).abs() < TOLERANCE);
        assert!((second["logprob"].as_f64().unwrap() - other).abs() < TOLERANCE);
    }
    assert_eq!(&column(&streamed(&server, CHAT, &request), "content"), content);

    // A client that scores with one more token drops the last entry, so a stop token needs one.
    let request = json!({"prompt": [6, 7], "echo": true, "logprobs": 1, "max_tokens": 1});
    let choice = server.answer(TEXT, &request)["choices"][0].take();
    assert_eq!(choice["logprobs"]["tokens"], json!(["So", CALL, "</s>"]));
    assert_eq!([&choice["text"], &choice["finish_reason"]], [&format!("So{CALL}"), "stop"]);
}

#[test]
fn offsets_count_characters_and_a_part_of_one_is_named_by_its_bytes() {
    let model = talker("llama");
    edit_json(&model.path().join("tokenizer.json"), |tokenizer| {
        // The two bytes of `é`, in a byte-level vocabulary.
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        for (old, new) in [("{", "Ã"), ("|", "©")] {
            let id = vocabulary.remove(old).unwrap();
            vocabulary.insert(new.into(), id);
        }
    });
    let server = Server::start(model.path(), "--context 64");
    let request = json!({"prompt": "aé<s> Hm", "echo": true, "logprobs": 0, "max_tokens": 2,
        "logit_bias": [["So", 100]]});
    let choice = server.answer(TEXT, &request)["choices"][0].take();
    assert_eq!(choice["text"], "aé<s> HmSoSo");
    let tokens = ["a", r"bytes:\xc3", r"bytes:\xa9", "<s>", " ", "Hm", "So", "So"];
    assert_eq!(choice["logprobs"]["tokens"], json!(tokens));
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 1, 1, 2, 5, 6, 8, 10]));

    let request = json!({"messages": [{"role": "user", "content": "a"}], "logprobs": true,
        "max_tokens": 1, "logit_bias": {"98": 100}});
    let entry = server.answer(CHAT, &request)["choices"][0]["logprobs"]["content"][0].take();
    assert_eq!([&entry["bytes"], &entry["top_logprobs"]], [&json!([0xc3]), &json!([])]);
}

#[test]
fn scores_that_are_larger_than_the_heap_arrive_whole() {
    let model = talker("llama");
    let server = Server::start(model.path(), "--max-request 1KiB --context 512");
    let request =
        json!({"prompt": "ab".repeat(200), "n": 24, "echo": true, "logprobs": 20, "max_tokens": 0});
    let (status, body) = response(server.post(TEXT, request));
    // The heap is 2 MiB, and 89 requests of the largest size.
    assert!(status == 200 && body.len() > (2048 + 89) << 10, "{status}: {}", body.len());
    let choices = serde_json::from_str::<Value>(&body).unwrap()["choices"].take();
    assert_eq!(choices[0]["logprobs"]["top_logprobs"].as_array().unwrap().len(), 400);
    assert_eq!(choices[23]["logprobs"], choices[0]["logprobs"]);
}
