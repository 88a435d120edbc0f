//! The chain of logit processors, system prompts and stop strings, under `run`, `--batch` and `chat`.

use std::fs;
use std::path::Path;
use std::process::Command;

use forebay::{Model, Request, Sampling};
use serde_json::{Value, json};

use super::chat::chat;
use super::{FLAGS, scripted, talker};
use crate::fixture::{assert_refused, forebay, json, options};

const SCHEMA: &str =
    r#"{"type": "array", "items": {"enum": ["x", "y"]}, "minItems": 2, "maxItems": 2}"#;
const GBNF: &str = "root ::= \"n\" [0-9] [0-9]";

fn run(model: &Path, flags: &str) -> Command {
    let mut command = forebay("run", model, &format!("{FLAGS} {flags}"));
    command.current_dir(model);
    command
}

fn write_formats(model: &Path) {
    fs::write(model.join("schema"), SCHEMA).unwrap();
    fs::write(model.join("gbnf"), GBNF).unwrap();
}

#[track_caller]
fn assert_fits_schema(text: &str) {
    let items: [String; 2] = serde_json::from_str(text).unwrap_or_else(|_| panic!("{text:?}"));
    assert!(items.iter().all(|item| item == "x" || item == "y"), "{text}");
}

#[test]
fn each_sampling_flag_gives_the_tokens_of_its_setting_in_the_library() {
    let folder = talker("llama");
    let mut session = Model::open(folder.path()).unwrap().load(&options().cores(1)).unwrap();
    let base = Sampling::default().temperature(0.5).seed(1);
    let request =
        |sampling| Request::new([9, 10, 11]).sampling(sampling).stop_at(&[]).max_tokens(40);
    let mut seen = Vec::new();
    for (flags, request) in [
        ("", request(base)),
        ("--min-p 0.9", request(base.min_p(0.9))),
        ("--repeat-penalty 3", request(base.repetition_penalty(3.0))),
        ("--presence-penalty -1.5", request(base.presence_penalty(-1.5))),
        ("--frequency-penalty -1.5", request(base.frequency_penalty(-1.5))),
        ("--logit-bias 20=4 --logit-bias 21+3", request(base).logit_bias([(20, 4.0), (21, 3.0)])),
    ] {
        let expected: Vec<_> =
            session.generate_with(request).unwrap().map(Result::unwrap).collect();
        let flags =
            format!("--tokens 9,10,11 -n 40 --ignore-eos --temperature 0.5 --seed 1 {flags}");
        assert_eq!(json(&mut run(folder.path(), &flags))["tokens"], json!(expected), "{flags}");
        assert!(!seen.contains(&expected), "{flags} changes nothing");
        seen.push(expected);
    }
}

#[test]
fn a_system_prompt_and_thinking_reach_the_template() {
    let folder = talker("llama");
    let model = folder.path();
    let prompt =
        |flags: &str| json(&mut run(model, &format!("-n 0 {flags}")))["prompt_tokens"].take();
    let utf16: Vec<u8> = "\u{feff}Brief.\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(model.join("system"), utf16).unwrap();
    let expected = prompt("--raw -p system:Brief.</s>user:hi</s><think></think>");
    assert_eq!(prompt("-p hi --thinking off --system Brief."), expected);
    assert_eq!(prompt("-p hi --thinking off --system-file system"), expected);
    let output = chat(model, "--json --system-file system", "");
    assert_eq!(
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["messages"][0]["content"],
        "Brief."
    );
}

#[test]
fn a_quiet_run_prints_the_content_before_a_stop_string_and_nothing_else() {
    let folder = scripted();
    let flags = "--stop never --stop Hm --stop o<tool";
    let output = run(folder.path(), &format!("-p hi -q {flags}")).output().unwrap();
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"S\n"[..], &b""[..]));
    let report = json(&mut run(folder.path(), &format!("-p hi {flags}")));
    assert_eq!([&report["text"], &report["finish"]], ["S", "stop-string"]);
    let output = chat(folder.path(), &format!("-q {flags}"), "hi\nhi\n");
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"S\nS\n"[..], &b""[..]));
}

#[test]
fn a_schema_or_a_grammar_holds_each_answer() {
    let folder = talker("llama");
    let model = folder.path();
    write_formats(model);
    let printed =
        |flags: &str| String::from_utf8(run(model, flags).output().unwrap().stdout).unwrap();
    for source in ["-p hi --thinking off", "--raw -p hi", "--tokens 9"] {
        assert_fits_schema(&printed(&format!("{source} -n 99 --json-schema schema")));
    }
    let output =
        chat(model, "-n 99 --thinking off --grammar gbnf --temperature 1 --seed 1", "a\nb\n");
    let text = String::from_utf8(output.stdout).unwrap() + &printed("--raw -p hi --grammar gbnf");
    let is_right = |line: &&str| {
        line.len() == 3 && line.strip_prefix('n').is_some_and(|it| it.parse::<u8>().is_ok())
    };
    assert_eq!(text.lines().filter(is_right).count(), 3, "{text}");

    let thinker = scripted();
    write_formats(thinker.path());
    let output = run(thinker.path(), "-p hi -n 99 --json-schema schema").output().unwrap();
    assert_fits_schema(str::from_utf8(&output.stdout).unwrap());
    assert!(output.stderr.starts_with(b"Hm\n"), "the reasoning is free: {output:?}");
}

#[test]
fn a_flag_that_cannot_be_obeyed_is_refused_by_name() {
    let folder = talker("llama");
    let model = folder.path();
    fs::write(model.join("torn.json"), r#"{"type": "#).unwrap();
    fs::write(model.join("rootless.gbnf"), "root ::= missing").unwrap();
    for (flags, status, word) in [
        ("-p a --json-schema torn.json", 1, "torn.json"),
        ("-p a --grammar rootless.gbnf", 1, "rootless.gbnf"),
        ("-p a --system-file absent", 1, "absent"),
        ("-p a --grammar a --json-schema b", 2, "--grammar"),
        ("--prompt-file - --system-file -", 2, "cannot both read stdin"),
        ("-p a --raw --system b", 2, "--raw"),
        ("-p a --min-p 2", 2, "min-p"),
        ("-p a --logit-bias 101=1", 2, "token 101"),
        ("-p a --logit-bias a", 2, "--logit-bias"),
    ] {
        assert_refused(&run(model, flags).output().unwrap(), status, &[word]);
    }
    assert_refused(&chat(model, "--grammar -", ""), 2, &["--grammar", "stdin"]);
    fs::remove_file(model.join("chat_template.jinja")).unwrap();
    assert_refused(&run(model, "-p a --system b").output().unwrap(), 2, &["no chat template"]);
}

fn batch(model: &Path, flags: &str, lines: &[Value]) -> Vec<Value> {
    fs::write(model.join("in"), String::from_iter(lines.iter().map(|it| format!("{it}\n"))))
        .unwrap();
    let output = run(model, &format!("--batch in -o - {flags}")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let results = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let mut results: Vec<_> = results.map(Result::unwrap).collect();
    results.sort_by_key(|result| result["id"].as_u64());
    results
}

#[test]
fn a_line_gets_the_answer_of_its_flags_and_a_key_of_its_own() {
    let folder = talker("llama");
    let model = folder.path();
    write_formats(model);
    let shared = "-n 60 --temperature 1 --seed 2 --thinking off";
    let plain = json(&mut run(model, &format!("-p hi {shared}")));
    let stop =
        plain["text"].as_str().unwrap().chars().filter(char::is_ascii_alphanumeric).nth(2).unwrap();
    let stop_flag = format!("--stop {stop}");
    let cases = [
        (json!({}), ""),
        (json!({"min_p": 0.5}), "--min-p 0.5"),
        (json!({"repeat_penalty": 2}), "--repeat-penalty 2"),
        (json!({"presence_penalty": 2}), "--presence-penalty 2"),
        (json!({"frequency_penalty": 2}), "--frequency-penalty 2"),
        (json!({"logit_bias": {"20": 4}}), "--logit-bias 20=4"),
        (json!({"stop": stop}), &stop_flag),
        (json!({"system": "S"}), "--system S"),
        (json!({"grammar": GBNF}), "--grammar gbnf"),
        (
            json!({"json_schema": serde_json::from_str::<Value>(SCHEMA).unwrap()}),
            "--json-schema schema",
        ),
    ];
    let line = |mut fields: Value| {
        fields["prompt"] = "hi".into();
        fields
    };
    let results = batch(model, shared, &cases.clone().map(|(fields, _)| line(fields)));
    for (index, (_, flags)) in cases.iter().enumerate() {
        let alone = json(&mut run(model, &format!("-p hi {shared} {flags}")));
        let flagged =
            (index >= 5).then(|| batch(model, &format!("{shared} {flags}"), &[line(json!({}))]));
        for result in flagged.iter().flatten().chain([&results[index]]) {
            for field in ["prompt_tokens", "tokens", "text", "finish"] {
                assert_eq!(result[field], alone[field], "{flags}: {field}");
            }
            assert!(results[..index].iter().all(|other| other["key"] != result["key"]), "{flags}");
        }
    }
    assert_eq!(results[6]["finish"], "stop-string");
}

#[test]
fn a_line_with_a_bad_constraint_is_named_before_any_work() {
    let folder = talker("llama");
    for (fields, cause) in [
        (r#""prompt": "a", "stop": 3"#, "`stop`"),
        (r#""prompt": "a", "thinking": "maybe""#, "`thinking`"),
        (r#""prompt": "a", "logit_bias": {"101": 1}"#, "token 101"),
        (r#""prompt": "a", "grammar": "root ::= missing""#, "missing"),
        (r#""prompt": "a", "grammar": "", "json_schema": {}"#, "one of them"),
        (r#""tokens": [9], "system": "S""#, "no chat template"),
    ] {
        fs::write(folder.path().join("in"), format!("{{\"prompt\": \"a\"}}\n{{{fields}}}"))
            .unwrap();
        let output = run(folder.path(), "-n 1 --batch in -o -").output().unwrap();
        assert_refused(&output, 1, &["line 2", cause]);
        assert!(output.stdout.is_empty());
    }
}

#[test]
fn an_id_that_is_an_object_is_stored_and_found_with_its_keys_in_order() {
    let folder = talker("llama");
    let model = folder.path();
    let answered = |id: &str| {
        fs::write(model.join("in.jsonl"), format!(r#"{{"id": {id}, "tokens": [9]}}"#)).unwrap();
        json(&mut run(model, "-n 1 --batch in.jsonl"))["answered"].take()
    };
    assert_eq!(answered(r#"{"b": [{"d": 1, "c": 2}], "a": 3}"#), 1);
    let results = fs::read_to_string(model.join("in.results.jsonl")).unwrap();
    assert!(results.contains(r#""id":{"a":3,"b":[{"c":2,"d":1}]}"#), "{results}");
    assert_eq!(answered(r#"{"a": 3, "b": [{"d": 1, "c": 2}]}"#), 0);
}
