//! Files that differ only in how an editor saved them give the same result.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value};

use crate::fixture::{forebay, json, scratch};
use crate::rewrite::{INDEX, edit_json, shard};
use crate::talk::talker;

type Saving = fn(&str) -> String;

/// They keep the lines and their order.
const ENCODINGS: [Saving; 3] = [
    |text| format!("\u{feff}{text}"),
    |text| text.replace('\n', "\r\n"),
    |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
];
const BLANK_LINES: Saving = |text| format!("\n{}\n \n", text.replace('\n', "\n\n"));
const LAST_LINE_FIRST: Saving = |text| text.lines().rev().collect::<Vec<_>>().join("\n");

fn with_keys_reversed(text: &str) -> String {
    let fields: Map<String, Value> = serde_json::from_str(text).unwrap();
    let fields =
        fields.iter().rev().map(|(key, value)| format!("{}: {value}", Value::from(&**key)));
    format!("{{{}}}", fields.collect::<Vec<_>>().join(", "))
}

#[track_caller]
fn assert_same(path: &Path, text: &str, more: &[Saving], result: impl Fn() -> Value) {
    fs::write(path, text).unwrap();
    let expected = result();
    assert!(!expected.is_null());
    for saved in ENCODINGS.iter().chain(more).map(|save| save(text)) {
        fs::write(path, &saved).unwrap();
        assert_eq!(result(), expected, "{saved:.200?}");
    }
}

#[test]
fn a_checkpoints_text_files_may_be_saved_in_any_way() {
    let model = talker("llama");
    shard(model.path(), 2);
    fs::write(model.path().join("generation_config.json"), r#"{"eos_token_id": [2], "a": 1}"#)
        .unwrap();
    fs::write(model.path().join("tokenizer_config.json"), r#"{"eos_token": "</s>", "a": 1}"#)
        .unwrap();
    let result = || {
        let report = json(&mut forebay("run", model.path(), "--memory 96MiB -n 4 -p Hello"));
        serde_json::json!([report["prompt_tokens"], report["tokens"]])
    };
    for name in
        ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", INDEX]
    {
        let path = model.path().join(name);
        let value: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        assert_same(&path, &format!("{value:#}"), &[BLANK_LINES, with_keys_reversed], result);
    }
    let template = "{% for m in messages %}\n{{ m.role }}:\n{{- m.content -}}\n{% endfor %}\n";
    assert_same(&model.path().join("chat_template.jinja"), template, &[], result);
}

#[test]
fn a_chip_file_may_be_saved_in_any_way() {
    let model = talker("llama");
    let folder = scratch();
    let path = folder.path().join("chip.toml");
    let text = include_str!("../../examples/chip.toml");
    assert_same(&path, text, &[BLANK_LINES, LAST_LINE_FIRST], || {
        let plan = json(forebay("plan", model.path(), "--memory 1GiB --chip").arg(&path));
        serde_json::json!([plan["residency"], plan["predicted_tokens_per_second"]])
    });
}

#[test]
fn a_prompt_file_may_be_saved_in_any_way() {
    let model = talker("llama");
    // It must know a line feed, a carriage return and a BOM's first byte, or it would drop them.
    edit_json(&model.path().join("tokenizer.json"), |tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        for (unused, piece) in [("#", "Ċ"), ("$", "č"), ("%", "ï")] {
            let id = vocabulary.remove(unused).unwrap();
            vocabulary.insert(piece.into(), id);
        }
    });
    let path = model.path().join("prompt.txt");
    assert_same(&path, "One line,\n\nand another.\n", &[], || {
        let mut run = forebay("run", model.path(), "--memory 96MiB -n 1 --prompt-file");
        json(run.arg(&path))["prompt_tokens"].take()
    });
}

#[test]
fn a_batch_file_may_be_saved_in_any_way() {
    let model = talker("llama");
    let folder = scratch();
    let path = folder.path().join("in.jsonl");
    let results = folder.path().join("in.results.jsonl");
    let text = "{\"id\": \"a\", \"prompt\": \"One\"}\n{\"id\": \"b\", \"tokens\": [9, 8]}\n";
    let reordered: Saving =
        |text| text.lines().map(|line| with_keys_reversed(line) + "\n").collect();
    assert_same(&path, text, &[BLANK_LINES, reordered], || {
        json(forebay("run", model.path(), "--memory 96MiB -n 4 --batch").arg(&path));
        let lines = fs::read_to_string(&results).unwrap();
        fs::remove_file(&results).unwrap();
        lines.into()
    });
}
