//! `--prefix-cache` on each command: a long system prompt is computed once.

use std::fs::File;

use super::client::{CHAT, Server};
use super::*;
use crate::fixture::{json, scratch};

/// One token for each character.
fn system() -> String {
    "Answer in short words, please.".repeat(50)
}

#[test]
fn a_server_that_is_killed_once_it_has_answered_has_kept_its_system_prompt() {
    for name in ["gemma3", "lfm2"] {
        let model = talker(name);
        let folder = scratch();
        let flags = format!("--context 2048 --prefix-cache {}", folder.path().display());
        let body = |user: &str| {
            let messages =
                json!([{"role": "system", "content": system()}, {"role": "user", "content": user}]);
            json!({"messages": messages, "max_tokens": 8, "temperature": 1, "seed": 3})
        };
        let cached = |answer: &Value| {
            answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
        };
        // Dropping a server sends it SIGKILL.
        let first = Server::start(model.path(), &flags).answer(CHAT, &body(&"Why?".repeat(20)));
        assert_eq!(cached(&first), 0);

        let server = Server::start(model.path(), &flags);
        let second = server.answer(CHAT, &body("How?"));
        assert!(cached(&second) > 1500, "{name}: {second}");
        server.await_metric(&format!("disk_cached_tokens_total {}", cached(&second)));
        server.await_metric(&format!("cached_tokens_total {}", cached(&second)));
        let computed = second["usage"]["prompt_tokens"].as_u64().unwrap() - cached(&second);
        server.await_metric(&format!("prompt_tokens_total {computed}"));
    }
}

#[test]
fn run_batch_and_chat_share_one_folder() {
    let model = talker("llama");
    let text = &system()[..300];
    let command = |verb, flags: &str| {
        let mut command = forebay(verb, model.path(), &format!("{FLAGS} -n 4 {flags}"));
        command.current_dir(model.path());
        command
    };
    let run = |flags: &str, end: &str| {
        let mut run = command("run", &format!("--logits logits {flags}"));
        run.arg("-p").arg(format!("{text}{end}"));
        run
    };
    let logits = || fs::read(model.path().join("logits")).unwrap();
    assert_eq!(json(&mut run("--prefix-cache kept", "a"))["cached_tokens"], 0);
    let shared = "user:".len() + text.len();

    let output = run("--prefix-cache kept", "b").output().unwrap();
    let line = format!("cached  {shared} prompt tokens, {shared} of them from the disk");
    assert!(String::from_utf8_lossy(&output.stderr).contains(&line), "{output:?}");
    let resumed = logits();
    json(&mut run("", "b"));
    assert!(resumed == logits());

    let line = json!({"prompt": format!("{text}c")});
    fs::write(model.path().join("batch.jsonl"), line.to_string()).unwrap();
    let report = json(&mut command("run", "--prefix-cache kept --batch batch.jsonl"));
    assert_eq!([&report["cached_tokens"], &report["disk_cached_tokens"]], [shared; 2]);

    let message = model.path().join("message");
    fs::write(&message, format!("{text}d")).unwrap();
    let report = json(command("chat", "--prefix-cache kept").stdin(File::open(&message).unwrap()));
    assert_eq!(report["answers"][0]["cached_tokens"], shared);

    // A prompt cache's pages may be another machine's, so it gives only its messages.
    let resume = |flags: &str| {
        let mut chat = command("chat", &format!("--prompt-cache talk {flags}"));
        json(chat.stdin(File::open(&message).unwrap()))
    };
    fs::write(&message, "Hi").unwrap();
    resume("");
    let report = resume("--prefix-cache empty");
    assert_eq!(report["messages"].as_array().unwrap().len(), 4);
    assert_eq!(report["answers"][0]["cached_tokens"], 0);

    let refusal = run("--prefix-cache message", "").output().unwrap();
    assert_refused(&refusal, 1, &["message", "not a folder", "--prefix-cache"]);
}
