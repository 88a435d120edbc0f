//! Golden files: the plan files, prompt caches and batch results of release 0.1.0 still serve.
//!
//! That release's binary wrote them, and the lists of cases beside them, through
//! `scripts/make_released_fixtures.py`. They stand for users' files, so they are never written
//! again: a change that fails a test here needs a migration.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::fixture::{Fixture, assert_refused, floats, forebay, json, largest_difference};

#[derive(Deserialize)]
struct PlanCase {
    model: String,
    file: String,
    /// What the release reported of a run that followed the plan.
    report: Map<String, Value>,
}

#[derive(Deserialize)]
struct CacheCase {
    model: String,
    file: String,
    flags: String,
    message: String,
    /// The release's answer to `message`, when it went on from the cache.
    answer: Map<String, Value>,
}

#[derive(Deserialize)]
struct BatchCase {
    model: String,
    file: String,
    flags: String,
}

fn golden(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/released").join(file)
}

fn json_lines<T: DeserializeOwned>(path: &Path) -> Vec<T> {
    let text = fs::read_to_string(path).unwrap();
    assert!(!text.is_empty(), "{} is empty", path.display());
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A copy of a fixture with the tokenizer that it had then, and of the golden `file`.
fn chat_model(name: &str, file: &str) -> TempDir {
    let folder = Fixture::named(name).safetensors().unwrap();
    for file in ["tokenizer.json", "chat_template.jinja", file] {
        fs::copy(golden(file), folder.path().join(file)).unwrap();
    }
    folder
}

/// Runs in the model's folder, with the scalar kernels, which round alike on every CPU.
fn command(verb: &str, model: &TempDir, flags: &str) -> Command {
    let mut command = forebay(verb, model.path(), flags);
    command.current_dir(model.path()).env("FOREBAY_ISA", "scalar");
    command
}

#[test]
fn a_released_plan_is_followed_and_gives_the_logits_of_transformers() {
    /// As in `families`, for weights that meet rounded activations.
    const TOLERANCE: f32 = 0.15;
    for PlanCase { model, file, report } in json_lines(&golden("plans.jsonl")) {
        let fixture = Fixture::named(&model);
        let folder = fixture.safetensors().unwrap();
        let tokens = fixture.token_list();
        let flags = format!("--memory 96MiB --tokens {tokens} -n 4 --ignore-eos --logits logits");
        let logits = || floats(&fs::read(folder.path().join("logits")).unwrap());

        let followed = json(command("run", &folder, &flags).arg("--plan").arg(golden(&file)));
        for (key, value) in &report {
            assert_eq!(&followed[key], value, "{file}: {key}");
        }
        let found = logits();
        let expected = fixture.expected.last().unwrap().clone();
        let difference = largest_difference(&[found[..expected.len()].to_vec()], &[expected]);
        assert!(difference <= TOLERANCE, "{file}: off by {difference}");

        json(command("run", &folder, &flags).args(["--cores", "1"]));
        assert!(found == logits(), "{file}: a new plan gives other logits");
    }
}

#[test]
fn a_released_prompt_cache_is_reused_and_gives_the_released_answer() {
    for CacheCase { model, file, flags, message, answer } in json_lines(&golden("caches.jsonl")) {
        let folder = chat_model(&model, &file);
        let input = folder.path().join("message");
        fs::write(&input, message).unwrap();
        let mut chat = command("chat", &folder, &format!("{flags} --prompt-cache {file}"));
        let report = json(chat.stdin(File::open(input).unwrap()));

        assert!(answer["cached_tokens"].as_u64().unwrap() > 64, "{file} has one KV block");
        for (key, value) in &answer {
            assert_eq!(&report["answers"][0][key], value, "{file}: {key}");
        }
    }
}

fn batch(folder: &TempDir, case: &BatchCase) -> Command {
    let mut command = command("run", folder, &case.flags);
    command.arg("--batch").arg(golden("prompts.jsonl")).args(["--output", &case.file]);
    command
}

#[test]
fn a_released_batch_is_resumed_with_nothing_computed_again() {
    let prompts = json_lines::<Value>(&golden("prompts.jsonl")).len();
    for case in json_lines::<BatchCase>(&golden("batches.jsonl")) {
        let folder = chat_model(&case.model, &case.file);
        let report = json(&mut batch(&folder, &case));
        assert_eq!([&report["skipped"], &report["answered"]], [prompts, 0], "{}", case.file);
        let kept = fs::read(folder.path().join(&case.file)).unwrap();
        assert!(kept == fs::read(golden(&case.file)).unwrap(), "{} was changed", case.file);
    }
}

#[test]
fn a_released_batch_is_refused_when_any_one_setting_differs() {
    let mut cases = json_lines::<BatchCase>(&golden("batches.jsonl")).into_iter();
    let case = cases.find(|case| case.file == "defaults.results.jsonl").unwrap();
    let folder = chat_model(&case.model, &case.file);
    for flag in
        ["--temperature 1", "--top-k 2", "--top-p 0.5", "--seed 1", "-n 9", "--ignore-eos", "--raw"]
    {
        let output = batch(&folder, &case).args(flag.split(' ')).output().unwrap();
        assert_refused(&output, 1, &["another model, prompt or setting"]);
    }
}
