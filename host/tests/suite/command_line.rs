//! The contract of the command line: its JSON, its files and its exit statuses.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::Value;

use crate::fixture::{Fixture, assert_refused, floats, forebay, json, largest_difference, scratch};

/// Caps so small that most of a tiny model is read for each token.
pub const STREAMED: &str = "--memory 64MiB --cores 2 --sram 96KiB --hbm 160KiB --host-cache 0";

/// The report and the logits of a run that continues the fixture's tokens.
fn run(fixture: &Fixture, model: &Path, flags: &str, reader: &str) -> (Value, Vec<f32>) {
    let folder = scratch();
    let file = folder.path().join("logits");
    let flags = format!("--tokens {} -n 5 --ignore-eos {flags}", fixture.token_list());
    let mut command = forebay("run", model, &flags);
    command.env("FOREBAY_READER", reader).arg("--spill-dir").arg(folder.path());
    let report = json(command.arg("--logits").arg(&file));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1, "only the logits are left");
    (report, floats(&fs::read(file).unwrap()))
}

#[test]
fn reports_tokens_logits_and_peaks_within_the_plan() {
    let fixture = Fixture::named("llama");
    let (report, logits) = run(&fixture, &fixture.gguf().unwrap(), "--memory 64MiB", "");
    let rows: Vec<_> = logits.chunks(fixture.expected[0].len()).map(Vec::from).collect();
    assert!(largest_difference(&rows[..1], &fixture.expected[fixture.tokens.len() - 1..]) < 0.05);

    let best = |row: &Vec<f32>| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    assert_eq!(report["tokens"], serde_json::json!(rows.iter().map(best).collect::<Vec<_>>()));
    assert_eq!(report["prompt_tokens"], serde_json::json!(fixture.tokens));
    assert_eq!(report["residency"], "fully-resident");
    assert_eq!(report["disk_bytes_per_token"], 0);
    for tier in ["sram", "hbm"] {
        assert!(report["peak_bytes"][tier].as_u64() <= report["planned_bytes"][tier].as_u64());
    }
}

#[test]
fn every_reader_streams_and_spills_to_the_same_bits() {
    let mut fixture = Fixture::named("llama");
    fixture.tokens = fixture.tokens.repeat(4);
    let model = fixture.gguf().unwrap();
    let (_, resident) = run(&fixture, &model, "--memory 64MiB", "");
    for reader in ["", "threads", "buffered"] {
        let (report, logits) = run(&fixture, &model, &format!("{STREAMED} --context 300"), reader);
        assert_eq!(logits, resident, "{reader}");
        assert_eq!(report["residency"], "dense-disk-stream");
        assert!(report["disk_bytes_per_token"].as_u64() > Some(100_000), "{report}");
        assert!(report["spilled_bytes"].as_u64() > Some(0), "{report}");
        assert!(report["reader"].as_str().unwrap().contains(reader), "{report}");
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs /dev/shm")]
fn streams_from_tmpfs_through_a_link() {
    let fixture = Fixture::named("llama");
    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let links = scratch();
    let file = in_memory.path().join("blob");
    let link = links.path().join("model.gguf");
    fs::copy(fixture.gguf().unwrap(), &file).unwrap();
    symlink(file, &link).unwrap();
    let [linked, plain] =
        [link, fixture.gguf().unwrap()].map(|it| run(&fixture, &it, STREAMED, ""));
    assert_eq!(linked.1, plain.1);
}

#[test]
fn a_trace_has_kernels_and_reads_on_one_timeline() {
    let fixture = Fixture::named("llama");
    let folder = scratch();
    let file = folder.path().join("trace.json");
    let flags = format!("{STREAMED} --trace {}", file.display());
    run(&fixture, &fixture.gguf().unwrap(), &flags, "");
    let trace: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let events = trace.get("traceEvents").unwrap_or(&trace).as_array().unwrap();
    for name in ["step", "MatMul", "read", "fault"] {
        let is_named = |event: &Value| event["name"].as_str().unwrap().contains(name);
        assert!(events.iter().any(is_named), "no {name}");
    }
}

#[test]
fn the_budget_that_a_refusal_names_is_the_smallest_that_runs() {
    let model = Fixture::named("llama").gguf().unwrap();
    let with =
        |memory: &str| forebay("run", &model, &format!("--tokens 1,2 -n 2 --memory {memory}"));
    let message = assert_refused(&with("1MiB").output().unwrap(), 3, &["does not fit in 1 MiB"]);
    let (_, advice) = message.split_once("try --memory ").unwrap();
    let smallest: u64 = advice.split_once("MiB").unwrap().0.parse().unwrap();
    json(&mut with(&format!("{smallest}MiB")));
    assert_refused(&with(&format!("{}MiB", smallest - 1)).output().unwrap(), 3, &[advice.trim()]);
}

#[test]
fn a_bad_command_line_names_its_flag() {
    let model = Fixture::named("llama").gguf().unwrap();
    for (flags, word) in [
        ("--tokens 1 --memory lots", "--memory"),
        ("--tokens 1 --cores 0", "--cores"),
        ("--tokens 1 --board abacus", "abacus"),
        ("--tokens 1 --residency cloud", "--residency"),
        ("--tokens 1 --temperature -1", "temperature"),
        ("--tokens 1,2,3 --context 2", "--context"),
        ("--tokens 101", "101"),
        ("--tokens one", "--tokens"),
    ] {
        assert_refused(&forebay("run", &model, flags).output().unwrap(), 2, &[word]);
    }
}

#[test]
fn a_bad_checkpoint_names_its_file() {
    let copy = Fixture::named("llama").safetensors().unwrap();
    let [config, weights] = ["config.json", "model.safetensors"].map(|it| copy.path().join(it));
    let refused = |words: &[&str]| {
        assert_refused(&forebay("run", copy.path(), "--tokens 1").output().unwrap(), 1, words);
    };
    let text = fs::read_to_string(&config).unwrap();
    fs::write(&config, text.replace("llama", "alpaca").replace("Llama", "Alpaca")).unwrap();
    refused(&["alpaca"]);
    fs::write(&config, text).unwrap();
    fs::File::options().write(true).open(&weights).unwrap().set_len(100_000).unwrap();
    refused(&["model.safetensors", "100000"]);
    fs::remove_file(&weights).unwrap();
    refused(&["safetensors"]);
}

#[test]
fn output_never_replaces_the_checkpoint() {
    let copy = Fixture::named("llama").safetensors().unwrap();
    let weights = copy.path().join("model.safetensors");
    let before = fs::read(&weights).unwrap();
    let mut command = forebay("run", copy.path(), "--tokens 1 -n 1 --logits");
    assert_refused(&command.arg(&weights).output().unwrap(), 2, &["--logits"]);
    assert_eq!(fs::read(weights).unwrap(), before);
}

#[test]
fn a_full_context_stops_the_answer_and_says_so() {
    let model = Fixture::named("llama").gguf().unwrap();
    let report = json(&mut forebay("run", model, "--tokens 5,6,7 --context 8 --ignore-eos"));
    assert_eq!(report["finish"], "context-full");
    assert_eq!(report["tokens"].as_array().unwrap().len(), 5);
}

#[track_caller]
fn assert_has_fields(object: &Value, names: &str) {
    for name in names.split_whitespace() {
        assert!(object.get(name).is_some(), "no `{name}` in {object}");
    }
}

#[test]
fn run_keeps_every_released_json_field_and_each_alias_equals_its_successor() {
    let model = Fixture::named("llama").gguf().unwrap();
    let mut command = forebay("run", &model, "--memory 64MiB --tokens 1,2,3 -n 30 --ignore-eos");
    let report = json(command.arg("--draft").arg(&model));
    assert_has_fields(
        &report,
        "text prompt_tokens tokens finish residency prefill_tokens_per_second
         decode_tokens_per_second first_token_seconds disk_bytes_per_token planned_bytes peak_bytes
         board kernels reader chips memory_bytes context weight_bytes pinned_bytes spilled_bytes
         experts expert_cache_capacity bound_by decode_passes guesses right_guesses",
    );
    assert_has_fields(&report["experts"], "hits misses foreseen wasted_reads");
    assert_eq!(report["experts"]["foreseen"], report["experts"]["prefetch_hits"]);
    for (alias, successor) in [
        ("guesses", "drafted_tokens"),
        ("right_guesses", "accepted_tokens"),
        ("decode_passes", "decode_steps"),
    ] {
        assert!(report[successor].as_u64() > Some(0), "{successor} in {report}");
        assert_eq!(report[alias], report[successor], "{alias}");
    }
    // Prefill yields the first token. Each decode step yields one, and its accepted draft tokens.
    let count = |name: &str| report[name].as_u64().unwrap();
    assert_eq!(count("decode_steps") + count("accepted_tokens"), 29);
}

#[test]
fn plan_keeps_every_released_json_field_and_each_alias_equals_its_successor() {
    let model = Fixture::named("llama").gguf().unwrap();
    let plan = json(&mut forebay("plan", model, "--memory 64MiB"));
    assert_has_fields(
        &plan,
        "model board memory_bytes smallest_memory_bytes context chunk context_full
         cores_bytes_per_second disk_bytes_per_second bytes_per_token operations_per_token
         collective_bytes_per_token predicted_tokens_per_second bound_by residency manifest memory
         chips",
    );
    let bytes = &plan["chips"][0]["bytes"];
    assert_has_fields(
        bytes,
        "weights expert_cache carried_state buffers scratch frames_and_padding total",
    );
    let state = &bytes["kv_cache_and_recurrent_state"];
    assert!(["sram", "hbm"].iter().any(|tier| state[tier].as_u64() > Some(0)), "{state}");
    assert_eq!(&bytes["carried_state"], state);
}
