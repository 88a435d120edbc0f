//! `chat` and `serve` with a checkpoint's multi-token-prediction (MTP) head.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::chat::chat;
use super::client::{Server, TEXT};
use super::talker;
use crate::mtp::folder;

fn talker_with_head(name: &str) -> TempDir {
    let copy = talker(name);
    let weights = "model.safetensors";
    fs::copy(folder(name).join(weights), copy.path().join(weights)).unwrap();
    copy
}

#[test]
fn a_chat_with_the_head_resumes_a_prompt_cache_of_one_without() {
    let model = talker_with_head("qwen3-next");
    let report = |flags: &str, messages| {
        let output = chat(model.path(), &format!("--json -n 8 {flags}"), messages);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    let plain = report("--no-mtp", "the first message\nsecond\nthird\n");
    report("--no-mtp --prompt-cache cache", "the first message\n");
    let resumed = report("--prompt-cache cache", "second\nthird\n");
    assert_eq!([&plain["mtp"]["used"], &resumed["mtp"]["used"]], [false, true]);
    assert!(resumed["answers"][0]["cached_tokens"].as_u64() > Some(0), "{resumed}");
    for turn in 0..2 {
        assert_eq!(resumed["answers"][turn]["tokens"], plain["answers"][turn + 1]["tokens"]);
    }
}

#[test]
fn a_server_drafts_with_the_head_and_gives_the_same_answers_and_scores() {
    let model = talker_with_head("glm4-moe");
    let texts = fs::read(folder("glm4-moe").join("expected.json")).unwrap();
    let prompt = serde_json::from_slice::<Value>(&texts).unwrap()["prompt"].take();
    let body =
        json!({"prompt": prompt, "max_tokens": 20, "temperature": 0, "echo": true, "logprobs": 1});
    let [plain, drafted] = ["--no-mtp", ""].map(|flag| {
        let server = Server::start(model.path(), flag);
        let choices = server.answer(TEXT, &body)["choices"].take();
        (choices, server.get("/metrics").1.contains("\nforebay_accepted_tokens_total 0\n"))
    });
    assert_eq!(plain.0, drafted.0);
    assert_eq!([plain.1, drafted.1], [true, false]);
}
