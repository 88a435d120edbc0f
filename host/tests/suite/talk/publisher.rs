//! The sampling that a checkpoint advises, in the library and under `--sampling`.

use std::fs;
use std::io::Write;
use std::os::fd::FromRawFd;
use std::path::Path;
use std::ptr::null_mut;

use forebay::{Model, Sampling};
use serde_json::{Value, json};

use super::chat::chat;
use super::{FLAGS, talker};
use crate::fixture::{Fixture, assert_refused, forebay, json, scratch};
use crate::rewrite::Gguf;

const ADVICE: &str =
    r#"{"do_sample": true, "temperature": 5, "top_k": 40, "repetition_penalty": 1.5}"#;
const AS_FLAGS: &str = "--temperature 5 --top-k 40 --repeat-penalty 1.5";

fn advise(model: &Path, text: &str) {
    fs::write(model.join("generation_config.json"), text).unwrap();
}

#[test]
fn generation_config_is_read_as_transformers_and_vllm_mean_it() {
    let folder = Fixture::named("llama").safetensors().unwrap();
    let model = Model::open(folder.path()).unwrap();
    let base = Sampling::default().temperature(0.25).seed(3);
    assert_eq!(model.publisher_sampling(base).unwrap(), base);
    for (text, expected) in [
        (r#"{"eos_token_id": 2, "top_k": null}"#, base),
        (r#"{"do_sample": true}"#, base.temperature(1.0)),
        (
            r#"{"do_sample": false, "temperature": 0.6, "top_p": 0.9}"#,
            base.temperature(0.0).top_p(0.9),
        ),
        (r#"{"temperature": 0.15}"#, base.temperature(0.15)),
        (r#"{"top_k": 64.0, "min_p": 0.1}"#, base.temperature(1.0).top_k(64).min_p(0.1)),
        (
            r#"{"repetition_penalty": 1.05, "presence_penalty": 1.5}"#,
            base.repetition_penalty(1.05).presence_penalty(1.5),
        ),
        (
            r#"{"do_sample": true, "temperature": 0, "top_k": -1, "repetition_penalty": 0}"#,
            base.temperature(0.0),
        ),
        (
            "\u{feff}{\"do_sample\": \"True\",\r\n\"temperature\": \"1e-06\"}",
            base.temperature(1e-6),
        ),
    ] {
        advise(folder.path(), text);
        assert_eq!(model.publisher_sampling(base).unwrap(), expected, "{text}");
    }
    for (key, value) in
        [("temperature", "NaN"), ("top_k", "1.5"), ("top_p", "-1"), ("do_sample", "[]")]
    {
        advise(folder.path(), &format!(r#"{{"{key}": {value}}}"#));
        let error = model.publisher_sampling(base).unwrap_err().to_string();
        assert!(error.contains("generation_config.json") && error.contains(key), "{error}");
    }
}

#[test]
fn a_gguf_advises_in_its_general_sampling_keys() {
    const I32: u32 = 5;
    const F32: u32 = 6;
    let mut gguf = Gguf::read(&Fixture::named("llama").gguf().unwrap());
    for (name, value) in
        [("temp", 0.6f32), ("top_p", 0.95), ("min_p", 0.05), ("penalty_repeat", 1.1)]
    {
        gguf.add_key(&format!("general.sampling.{name}"), F32, &value.to_le_bytes());
    }
    for (name, value) in [("top_k", 20i32), ("penalty_last_n", 64), ("mirostat", 2)] {
        gguf.add_key(&format!("general.sampling.{name}"), I32, &value.to_le_bytes());
    }
    let folder = scratch();
    let path = folder.path().join("model.gguf");
    gguf.write(&path, 32);
    let found = Model::open(&path).unwrap().publisher_sampling(Sampling::default()).unwrap();
    let expected = Sampling::default().temperature(0.6).top_k(20).top_p(0.95).min_p(0.05);
    assert_eq!(found, expected.repetition_penalty(1.1).repetition_window(64));
    let output = forebay("run", &path, "--tokens 1 -n 1 --sampling publisher").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("mirostat cannot be applied"));
}

#[test]
fn run_and_a_batch_take_the_advice_only_when_asked_and_under_their_own_settings() {
    let folder = talker("llama");
    let model = folder.path();
    let run = |flags: &str| {
        forebay("run", model, &format!("{FLAGS} -n 12 --ignore-eos --seed 1 {flags}"))
    };
    let answer = |flags: &str| {
        let output = run(&format!("-p hi --json {flags}")).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        (
            report["tokens"].clone(),
            String::from_utf8_lossy(&output.stderr).contains("--sampling publisher"),
        )
    };
    let greedy = answer("");
    let drawn = answer(AS_FLAGS);
    let cooler = answer(&AS_FLAGS.replace("ture 5", "ture 0.5"));
    assert!(greedy != drawn && drawn != cooler && !greedy.1);
    advise(model, ADVICE);
    assert_eq!(answer(""), (greedy.0.clone(), true));
    assert_eq!(answer("--sampling builtin"), greedy);
    assert_eq!(answer(AS_FLAGS), drawn);
    assert_eq!(answer("--sampling publisher"), drawn);
    assert_eq!(answer("--sampling publisher --temperature 0.5"), cooler);

    let input = model.join("in.jsonl");
    fs::write(&input, "{\"prompt\": \"hi\"}\n{\"prompt\": \"hi\", \"temperature\": 0.5}").unwrap();
    json(run("--sampling publisher --parallel 1 --batch").arg(&input));
    let results = fs::read_to_string(model.join("in.results.jsonl")).unwrap();
    let tokens =
        results.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()["tokens"].take());
    assert_eq!(Vec::from_iter(tokens), [drawn.0, cooler.0]);

    advise(model, r#"{"top_p": "high"}"#);
    assert_eq!(answer(""), greedy);
    let output = run("-p hi --sampling publisher").output().unwrap();
    assert_refused(&output, 1, &["generation_config.json", "top_p"]);
}

/// The side that types, and the side that a program reads.
fn pseudo_terminal() -> [fs::File; 2] {
    let mut sides = [0; 2];
    let [keys, terminal] = &mut sides;
    // SAFETY: it writes two descriptors, and takes null for the name and the settings.
    assert_eq!(unsafe { libc::openpty(keys, terminal, null_mut(), null_mut(), null_mut()) }, 0);
    // SAFETY: both are open, and nothing else owns them.
    sides.map(|side| unsafe { fs::File::from_raw_fd(side) })
}

#[test]
fn a_chat_takes_the_advice_at_a_terminal_and_not_from_a_pipe() {
    let folder = talker("llama");
    let model = folder.path();
    let flags = "--json -n 12 --seed 1";
    let piped = |more: &str| chat(model, &format!("{flags} {more}"), "hi\n").stdout;
    let greedy = piped("");
    let drawn = piped(AS_FLAGS);
    assert!(greedy != drawn);
    advise(model, ADVICE);
    assert!(piped("") == greedy && piped("--sampling publisher") == drawn);

    let [mut keys, terminal] = pseudo_terminal();
    keys.write_all(b"hi\n/exit\n").unwrap();
    let mut command = forebay("chat", model, &format!("{FLAGS} {flags}"));
    // On such a terminal the editor reads plain lines, and prints its prompts on stdout.
    let output = command.env("TERM", "dumb").stdin(terminal).output().unwrap();
    assert!(output.stdout.ends_with(&drawn), "{output:?}");
}

#[test]
fn the_server_takes_the_advice_where_a_request_does_not_say() {
    use super::client::{CHAT, Server};
    let folder = talker("llama");
    advise(folder.path(), ADVICE);
    let answer = |server: &Server, mut body: Value| {
        body["messages"] = json!([{"role": "user", "content": "hi"}]);
        server.answer(CHAT, &body)["choices"][0]["message"].take()
    };
    let plain = Server::start(folder.path(), "-n 12 --seed 1 --repeat-penalty 1.5");
    let advised = Server::start(folder.path(), "-n 12 --seed 1 --sampling publisher");
    let stated = |temperature| json!({"temperature": temperature, "top_k": 40});
    assert_eq!(answer(&plain, json!({})), answer(&plain, json!({"temperature": 1})));
    assert_ne!(answer(&advised, json!({})), answer(&plain, json!({})));
    assert_eq!(answer(&advised, json!({})), answer(&plain, stated(5)));
    assert_eq!(answer(&advised, json!({"temperature": 0})), answer(&plain, stated(0)));
}
