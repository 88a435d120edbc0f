//! `forebay run --batch`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{FLAGS, NAN_TOKEN, talker, with_nan_token};
use crate::fixture::{assert_refused, forebay, json, under_ulimit};

const BATCH: &str = "\u{feff}{\"id\": \"a\", \"prompt\": \"one two one two\", \"max_tokens\": 30}\r\n\r\n\
    {\"tokens\": [9, 10], \"temperature\": 1, \"seed\": 7}\n\
    {\"id\": \"c\", \"messages\": [{\"role\": \"user\", \"content\": \"three\"}], \"max_tokens\": 3}";

fn batch(model: &Path, flags: &str) -> Command {
    let mut command = forebay("run", model, &format!("{FLAGS} --ignore-eos --parallel 2 {flags}"));
    command.arg("--batch").arg(model.join("in.jsonl"));
    command
}

#[test]
fn each_line_gets_the_tokens_that_it_gets_alone_and_a_torn_file_is_resumed() {
    let folder = talker("llama");
    let model = folder.path();
    let results = model.join("in.results.jsonl");
    fs::write(model.join("in.jsonl"), BATCH).unwrap();
    assert_eq!(json(&mut batch(model, "-n 12 --residency layerwise-host"))["answered"], 3);

    let whole = fs::read_to_string(&results).unwrap();
    let lines: Vec<Value> = whole.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let alone = [
        (Value::from("a"), "-n 30 -p", "one two one two"),
        (3.into(), "-n 12 --temperature 1 --seed 7 --tokens", "9,10"),
        ("c".into(), "-n 3 -p", "three"),
    ];
    for (id, flags, prompt) in alone {
        let flags = format!("{FLAGS} --ignore-eos --no-speculation {flags}");
        let expected = json(forebay("run", model, &flags).arg(prompt));
        let found = lines.iter().find(|line| line["id"] == id).unwrap();
        for key in ["prompt_tokens", "tokens", "text", "finish"] {
            assert_eq!(found[key], expected[key], "{id}: {key}");
        }
    }

    fs::write(&results, &whole[..whole.find('\n').unwrap() + 20]).unwrap();
    let report = json(&mut batch(model, "-n 12"));
    assert_eq!([&report["skipped"], &report["answered"]], [1, 2]);
    let sorted =
        |text: &str| text.lines().map(String::from).collect::<std::collections::BTreeSet<_>>();
    let resumed = fs::read_to_string(&results).unwrap();
    assert_eq!((sorted(&resumed), resumed.len()), (sorted(&whole), whole.len()));
    assert_eq!(json(&mut batch(model, "-n 12"))["answered"], 0);
    assert_refused(
        &batch(model, "-n 13").output().unwrap(),
        1,
        &["in.results.jsonl", "id 3", "--output"],
    );
}

#[test]
fn results_with_a_q8_0_cache_are_those_of_each_line_alone_and_are_keyed_on_it() {
    let folder = talker("llama");
    let model = folder.path();
    fs::write(model.join("in.jsonl"), BATCH).unwrap();
    assert_eq!(json(&mut batch(model, "-n 12 --kv-type q8_0"))["answered"], 3);
    let whole = fs::read_to_string(model.join("in.results.jsonl")).unwrap();
    let mut lines = whole.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let flags = format!("{FLAGS} --ignore-eos --no-speculation --kv-type q8_0 -n 30 -p");
    let alone = json(forebay("run", model, &flags).arg("one two one two"));
    assert_eq!(lines.find(|line| line["id"] == "a").unwrap()["tokens"], alone["tokens"]);

    assert_eq!(json(&mut batch(model, "-n 12 --kv-type q8_0"))["skipped"], 3);
    assert_refused(&batch(model, "-n 12").output().unwrap(), 1, &["in.results.jsonl", "--output"]);
}

#[test]
fn a_bad_line_is_named_and_no_other_file_is_written_to() {
    let folder = talker("llama");
    let model = folder.path();
    let input = model.join("in.jsonl");
    let long = "x ".repeat(1 << 20);
    let long_prompt = format!(r#"{{"prompt": "{long}"}}"#);
    let long_message = format!(r#"{{"messages": [{{"role": "user", "content": "{long}"}}]}}"#);
    let long_id = json!({"prompt": "a", "id": "x".repeat(16 << 10)}).to_string();
    let many_values = format!(r#"{{"id": [{}0]}}"#, r#"{"a":0},"#.repeat(200_000));
    let deep = format!(r#"{{"id": {}"#, "[".repeat(1000));
    for (line, cause) in [
        (long_prompt.as_str(), "do not fit in a context"),
        (long_message.as_str(), "do not fit in a context"),
        (deep.as_str(), "recursion limit"),
        (r#"{"prompt": "a", "max_token": 3}"#, "max_token"),
        (r#"{"prompt": "a", "tokens": [1]}"#, "exactly one"),
        (r#"{"prompt": "a", "id": 1}"#, "line 1 has the id"),
        (r#"{"tokens": [101]}"#, "vocabulary"),
        ("prompt", "one object"),
        ("[null, \"a\"]", "one object"),
        (long_id.as_str(), "its id is longer than 16 KiB"),
        (many_values.as_str(), "raise --memory"),
        (r#"{"prompt": "a", "temperature": 1e39}"#, "temperature"),
    ] {
        fs::write(&input, format!("{{\"prompt\": \"a\"}}\n{line}")).unwrap();
        assert_refused(&batch(model, "-n 1").output().unwrap(), 1, &["in.jsonl", "line 2", cause]);
    }
    fs::write(&input, r#"{"prompt": "a"}"#).unwrap();
    let output = batch(model, "-n 1").arg("--output").arg(&input).output();
    assert_refused(&output.unwrap(), 1, &["not a result"]);
    assert_eq!(fs::read_to_string(&input).unwrap(), r#"{"prompt": "a"}"#);
}

#[test]
fn results_are_keyed_on_the_preference_for_cached_experts() {
    let folder = talker("granite-moe");
    let model = folder.path();
    fs::write(model.join("in.jsonl"), BATCH).unwrap();
    let flags = "-n 4 --prefer-cached-experts 2 --assume-cached-experts 3";
    assert_eq!(json(&mut batch(model, flags))["answered"], 3);
    assert_eq!(json(&mut batch(model, flags))["skipped"], 3);
    for other in ["-n 4", &flags.replace('2', "1"), &flags.replace('3', "2")] {
        assert_refused(&batch(model, other).output().unwrap(), 1, &["in.results.jsonl"]);
    }
}

fn results_in(model: &Path) -> Vec<Value> {
    let text = fs::read_to_string(model.join("in.results.jsonl")).unwrap();
    let mut lines: Vec<Value> = text.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    lines.sort_by_key(|line| line["id"].as_u64());
    lines
}

#[test]
fn a_line_that_gives_nan_is_named_and_the_others_get_their_own_tokens() {
    for family in ["llama", "granite-moe", "qwen3-next"] {
        let folder = with_nan_token(family);
        let model = folder.path();
        let write = |bad: &str| {
            let good = (7..12).map(|last| format!("{{\"tokens\": [5, 6, {last}]}}\n"));
            fs::write(model.join("in.jsonl"), format!("{bad}\n{}", String::from_iter(good)))
                .unwrap();
        };
        write("");
        json(&mut batch(model, "-n 4"));
        let expected = results_in(model);
        fs::remove_file(model.join("in.results.jsonl")).unwrap();

        // Longer than the lines that take over its sequence slot, and with their prefix.
        write(&json!({"tokens": [5, 6, NAN_TOKEN, 8, 9, 10, 11, 12, 13]}).to_string());
        let output = batch(model, "-n 4 --json").output().unwrap();
        assert_refused(&output, 1, &["line 1: ", "not finite", "1 of its 6 prompts failed"]);
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!([&report["answered"], &report["failed"]], [5, 1]);
        assert_eq!(results_in(model), expected, "{family}");
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux's `ulimit`")]
fn a_long_batch_is_checked_and_resumed_in_a_small_heap() {
    const LINES: usize = 10_000;
    let folder = talker("llama");
    let model = folder.path();
    let input = model.join("in.jsonl");
    let results = model.join("in.results.jsonl");
    let capped = || under_ulimit("-d 10240", &batch(model, "-n 1"));
    let line = "{\"tokens\": [1, 2, 3]}\n";
    fs::write(&input, line).unwrap();
    json(&mut capped());
    let result = fs::read_to_string(&results).unwrap();

    let lines = line.repeat(LINES);
    fs::write(&input, format!("{lines}{{\"tokens\":")).unwrap();
    assert_refused(&capped().output().unwrap(), 1, &["line 10001: "]);
    fs::write(&input, format!("{lines}{{\"id\": 17, \"tokens\": [1]}}")).unwrap();
    assert_refused(&capped().output().unwrap(), 1, &["line 10001: line 17 has the id 17 too"]);
    assert_eq!(fs::read_to_string(&results).unwrap(), result);

    // Of the same request, so with the same key. One is long, and the last is long and torn.
    let with_id = |id| result.replace(r#""id":1,"#, &format!(r#""id":{id},"#));
    let long =
        |id| with_id(id).replace(r#""text":""#, &format!(r#""text":"{}"#, "x".repeat(6 << 20)));
    let missing = [2, 5_432, LINES];
    let done = (3..=LINES).rev().filter(|id| !missing.contains(id)).map(with_id);
    let stored = long(1) + &String::from_iter(done);
    fs::write(&results, format!("{stored}{}", long(2).trim_end())).unwrap();
    fs::write(&input, lines).unwrap();
    assert_eq!(json(&mut capped())["skipped"], LINES - missing.len());
    let resumed = fs::read_to_string(&results).unwrap();
    assert_eq!(resumed.strip_prefix(&stored), Some(missing.map(with_id).concat().as_str()));
}

#[test]
fn a_batch_from_a_pipe_is_answered_on_stdout() {
    let folder = talker("llama");
    let model = folder.path();
    fs::write(model.join("in.jsonl"), BATCH).unwrap();
    json(&mut batch(model, "-n 2"));

    let (reader, mut writer) = std::io::pipe().unwrap();
    let utf16: Vec<u8> = BATCH.encode_utf16().flat_map(u16::to_le_bytes).collect();
    std::io::Write::write_all(&mut writer, &utf16).unwrap();
    drop(writer);
    let mut piped =
        forebay("run", model, &format!("{FLAGS} --ignore-eos --parallel 2 -n 2 --batch -"));
    let output = piped.stdin(reader).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let sorted = |text: &str| std::collections::BTreeSet::from_iter(text.lines().map(String::from));
    let from_file = fs::read_to_string(model.join("in.results.jsonl")).unwrap();
    assert_eq!(sorted(str::from_utf8(&output.stdout).unwrap()), sorted(&from_file));
}

#[test]
fn a_result_from_before_system_messages_were_joined_is_resumed() {
    let folder = talker("llama");
    let model = folder.path();
    let run = |line: Value| {
        fs::write(model.join("in.jsonl"), line.to_string()).unwrap();
        batch(model, "-n 1")
    };
    // The key covers the prompt's tokens, which are here what the release made of the messages.
    json(&mut run(json!({"prompt": "system:a</s>system:b</s>user:c</s>:", "raw": true})));
    let chat = |last| {
        let messages = [("system", "a"), ("system", "b"), ("user", last)];
        json!({"messages": messages.map(|(role, text)| json!({"role": role, "content": text}))})
    };
    assert_eq!(json(&mut run(chat("c")))["skipped"], 1);
    assert_refused(&run(chat("d")).output().unwrap(), 1, &["another model, prompt or setting"]);
}
