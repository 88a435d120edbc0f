//! A checkpoint's multi-token-prediction (MTP) head, as the command uses and reports it.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{self, Fixture, forebay, scratch};
use crate::rewrite::{edit_json, edit_tensors};

pub fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/mtp").join(name)
}

/// A copy in safetensors, transformers' greedy answer, and the flags that ask for it.
fn case(name: &str) -> (TempDir, Value, String) {
    let copy = scratch();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(folder(name).join(file), copy.path().join(file)).unwrap();
    }
    let texts = fs::read(folder(name).join("expected.json")).unwrap();
    let mut texts: Value = serde_json::from_slice(&texts).unwrap();
    let prompt = texts["prompt"].to_string();
    let flags = format!("--tokens {} -n 20 --cores 1", prompt.trim_matches(['[', ']']));
    (copy, texts["answer"].take(), flags)
}

fn run(model: &Path, flags: &str) -> Value {
    fixture::json(&mut forebay("run", model, flags))
}

#[track_caller]
fn assert_unused(report: &Value, words: &str) {
    assert_eq!(report["mtp"]["used"], false, "{report}");
    assert!(report["mtp"]["reason"].as_str().unwrap().contains(words), "{report}");
}

#[test]
fn the_head_is_on_by_default_and_each_flag_that_turns_it_off_is_named() {
    let (model, answer, flags) = case("glm4-moe");
    let flags = format!("{flags} --memory 64MiB");
    let report = run(model.path(), &flags);
    assert_eq!((&report["tokens"], &report["mtp"]["used"]), (&answer, &json!(true)));
    let [accepted, drafted] =
        ["accepted_tokens", "drafted_tokens"].map(|key| report["mtp"][key].as_u64().unwrap());
    assert!(0 < accepted && accepted < drafted, "{report}");
    let summary = forebay("run", model.path(), &flags).output().unwrap().stderr;
    let line = format!("mtp     used: {accepted} of its {drafted} draft tokens accepted");
    assert!(String::from_utf8(summary).unwrap().contains(&line));

    for flag in ["--no-mtp", "--no-speculation"] {
        let report = run(model.path(), &format!("{flags} {flag}"));
        assert_unused(&report, flag);
        assert_eq!((&report["tokens"], &report["decode_steps"]), (&answer, &json!(19)));
    }
    let report =
        fixture::json(forebay("run", model.path(), &flags).arg("--draft").arg(model.path()));
    assert_unused(&report, "--draft");
    assert_eq!(report["tokens"], answer);
}

#[test]
fn the_plan_counts_the_heads_weights_and_the_lm_head_once() {
    let (model, answer, flags) = case("deepseek-v3");
    let path = model.path().join("saved.plan");
    let stored = crate::rewrite::read_safetensors(&model.path().join("model.safetensors"));
    let bytes = |is_counted: fn(&str) -> bool| -> usize {
        stored.iter().filter(|(name, _)| is_counted(name)).map(|(_, it)| it.bytes.len()).sum()
    };
    // The model's final norm has a second page, for the hidden states.
    let with_head = bytes(|_| true) + bytes(|name| name == "model.norm.weight");
    let without = bytes(|name| !name.starts_with("model.layers.2."));
    for (flag, is_used, weight_bytes) in [("", true, with_head), ("--no-mtp", false, without)] {
        let mut plan =
            forebay("plan", model.path(), &format!("--memory 64MiB --cores 1 {flag} -o"));
        assert_eq!(fixture::json(plan.arg(&path))["mtp"]["used"], is_used);
        let report = fixture::json(forebay("run", model.path(), &flags).arg("--plan").arg(&path));
        assert_eq!((&report["tokens"], &report["mtp"]["used"]), (&answer, &json!(is_used)));
        assert_eq!(report["weight_bytes"], weight_bytes);
    }
}

#[test]
fn the_head_leaves_the_smallest_budget_as_it_is() {
    let (model, _, _) = case("glm4-moe");
    // The smallest budget has a shorter context than this plan, and so fewer pages.
    let lengthen = |config: &mut Value| config["max_position_embeddings"] = json!(40_000);
    edit_json(&model.path().join("config.json"), lengthen);
    let [plain, with_head] = ["--no-mtp", ""].map(|flag| {
        let flags = format!("--memory 512MiB --parallel 64 --cores 1 {flag}");
        fixture::json(&mut forebay("plan", model.path(), &flags))
    });
    assert_eq!(with_head["mtp"]["used"], true);
    let smallest = plain["smallest_memory_bytes"].as_u64().unwrap();
    assert_eq!(with_head["smallest_memory_bytes"], smallest);
}

#[test]
fn a_budget_that_holds_only_the_model_runs_without_the_head() {
    let (model, answer, flags) = case("qwen3.5");
    let flags = format!("{flags} --memory 64MiB --hbm 0 --host-cache 0");
    let output = forebay("run", model.path(), &format!("{flags} --no-mtp --sram 4KiB")).output();
    let refusal = fixture::assert_refused(&output.unwrap(), 3, &["--sram"]);
    let smallest =
        refusal.rsplit("--sram ").next().unwrap().split([' ', ',', '\n']).next().unwrap();
    let report = run(model.path(), &format!("{flags} --sram {smallest}"));
    assert_unused(&report, "does not fit");
    assert_eq!(report["tokens"], answer);
}

#[test]
fn a_head_that_is_stripped_or_damaged_changes_no_token() {
    let (model, answer, flags) = case("glm4-moe-lite");
    let flags = format!("{flags} --memory 64MiB");
    let edited = |edit: fn(&mut crate::rewrite::Tensors)| {
        edit_tensors(model.path(), edit);
        let report = run(model.path(), &flags);
        assert_eq!(report["tokens"], answer);
        report
    };
    let not_finite =
        edited(|it| it.get_mut("model.layers.2.hnorm.weight").unwrap().bytes.fill(0xff));
    assert_eq!(not_finite["mtp"]["drafted_tokens"], 0);
    let incomplete = edited(|it| drop(it.remove("model.layers.2.hnorm.weight")));
    assert_unused(&incomplete, "model.layers.2.hnorm.weight");
    let stripped = edited(|it| it.retain(|name, _| !name.starts_with("model.layers.2.")));
    assert_eq!(stripped.get("mtp"), Some(&Value::Null));
}

#[test]
fn a_prefix_on_the_disk_serves_runs_with_and_without_the_head() {
    let (model, _, _) = case("glm4-moe");
    let cache = scratch();
    let tokens = Fixture::named("glm4-moe").token_list();
    let [plain, drafted] = ["--no-mtp", ""].map(|flag| {
        let flags = format!("--tokens {tokens} -n 12 --ignore-eos --memory 64MiB --cores 1 {flag}");
        fixture::json(forebay("run", model.path(), &flags).arg("--prefix-cache").arg(cache.path()))
    });
    assert_eq!(plain["tokens"], drafted["tokens"]);
    assert!(drafted["disk_cached_tokens"].as_u64() >= Some(64), "{drafted}");
    assert!(drafted["mtp"]["drafted_tokens"].as_u64() > Some(0), "{drafted}");
}
