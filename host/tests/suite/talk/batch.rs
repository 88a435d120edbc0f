//! `forebay run --batch`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{FLAGS, talker};
use crate::fixture::{assert_refused, forebay, json};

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
