//! The command against a mock hub.

#[allow(dead_code, reason = "the tests in `forebay-checkpoint` use the rest of it")]
#[path = "../../checkpoint/src/hub/mock.rs"]
mod mock;

use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, thread};

use serde_json::json;
use tempfile::TempDir;

use self::mock::{Fault, MockHub, REPO};
use crate::fixture::{self, Fixture, assert_refused, forebay, scratch};
use crate::rewrite::{configure, shard};
use crate::seeds::{finish, tally};

const RUN: &str = "--tokens 5,6,7 -n 4 --memory 256MiB";

struct Hub {
    server: MockHub,
    home: TempDir,
}

impl Hub {
    fn serving(folder: &Path) -> Self {
        let files = fs::read_dir(folder).unwrap().flatten();
        let files = files
            .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()));
        Self { server: MockHub::start(files.collect()), home: scratch() }
    }

    fn run(&self, flags: &str) -> Command {
        self.with_environment(forebay("run", REPO, flags))
    }

    fn with_environment(&self, mut command: Command) -> Command {
        command
            .env_clear()
            .env("HF_ENDPOINT", &self.server.endpoint)
            .env("HF_HOME", self.home.path());
        command
    }

    /// Requests for weights to their end. Those for a header stop before it.
    fn downloads(&self) -> usize {
        let state = self.server.state();
        let size = |path: &str| Some(state.files.iter().find(|it| path.ends_with(&it.0))?.1.len());
        state.requests.iter().filter(|it| it.to_storage && it.end == size(&it.path)).count()
    }
}

#[test]
fn two_runs_share_a_download_through_faults_and_a_third_needs_no_network() {
    let model = Fixture::named("qwen3.5-moe").safetensors().unwrap();
    shard(model.path(), 3);
    let answer = |mut command: Command| fixture::json(&mut command)["tokens"].take();
    let hub = Hub::serving(model.path());
    let expected = answer(forebay("run", model.path(), RUN));
    hub.server.state().faults.extend([Fault::Status(429), Fault::CutAfter(4)]);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_eq!(answer(hub.run(RUN)), expected));
        }
    });
    assert_eq!(hub.downloads(), 3);
    hub.server.state().requests.clear();
    assert_eq!(answer(hub.run(RUN)), expected);
    assert_eq!(hub.server.state().requests.len(), 0);
}

#[test]
fn a_flipped_bit_in_the_cache_is_named_by_verify_and_repaired_by_pull() {
    let model = Fixture::named("llama").safetensors().unwrap();
    let hub = Hub::serving(model.path());
    let command = |verb| hub.with_environment(forebay(verb, REPO, ""));
    let listed = || {
        let mut list = crate::fixture::program();
        list.arg("list");
        fixture::json(&mut hub.with_environment(list))["models"].take()
    };
    assert_eq!(listed(), json!([]));
    let path = fixture::json(&mut command("pull"))["path"].take();
    assert_eq!([&listed()[0]["name"], &listed()[0]["path"]], [&json!(REPO), &path]);
    assert_eq!(fixture::json(&mut command("verify"))["ok"], true);

    let weights = Path::new(path.as_str().unwrap()).join("model.safetensors");
    let sound = fs::read(&weights).unwrap();
    let mut damaged = sound.clone();
    damaged[sound.len() / 2] ^= 4;
    fs::write(&weights, damaged).unwrap();
    let output = command("verify").output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(message.contains(": model.safetensors\n  `forebay pull owner/model`"), "{message}");
    assert_eq!(fixture::json(&mut command("pull"))["repaired"], json!(["model.safetensors"]));
    assert!(fs::read(&weights).unwrap() == sound);

    let bytes = listed()[0]["bytes"].take();
    assert_eq!(fixture::json(&mut command("rm"))["freed_bytes"], bytes);
    for verb in ["verify", "rm"] {
        assert_refused(&command(verb).output().unwrap(), 1, &[REPO, "forebay list"]);
        let by_path = hub.with_environment(forebay(verb, model.path(), "")).output().unwrap();
        assert_refused(&by_path, 2, &["not a hub name"]);
    }
}

#[test]
fn inspect_fetches_only_headers_and_every_command_takes_an_address_or_a_bare_name() {
    let model = Fixture::named("llama").safetensors().unwrap();
    let hub = Hub::serving(model.path());
    let ask = |verb, name: &str, flags| {
        fixture::json(&mut hub.with_environment(forebay(verb, name, flags)))
    };
    let page = format!("https://huggingface.co/{REPO}/tree/main");
    let mut expected = fixture::json(&mut forebay("inspect", model.path(), "--tensors"));
    expected["files"] = json!(["model.safetensors"]);
    expected["has_weights"] = json!(false);
    assert_eq!(ask("inspect", &page, "--tensors"), expected);
    assert_eq!(ask("plan", &page, "--memory 256MiB")["model"], "model");
    assert_eq!(hub.downloads(), 0);

    ask("pull", &page, "");
    assert_eq!(ask("inspect", "model", "")["has_weights"], true);
    let tokens = fixture::json(&mut forebay("run", model.path(), RUN))["tokens"].take();
    let with_draft = format!("{RUN} --draft hf.co/{REPO}");
    assert_eq!(ask("run", "model@main", &with_draft)["tokens"], tokens);
    assert_eq!(ask("verify", "model", "")["ok"], true);
    assert_eq!(ask("rm", "model", "")["model"], REPO);
    assert_eq!(hub.downloads(), 1);
}

#[test]
fn what_could_not_run_is_refused_before_any_weight_moves() {
    let model = Fixture::named("llama").safetensors().unwrap();
    let hub = Hub::serving(model.path());
    let refused = |hub: &Hub, flags, status, words: &[&str]| {
        assert_refused(&hub.run(flags).output().unwrap(), status, words);
        assert_eq!(hub.downloads(), 0);
    };
    refused(&hub, "--tokens 5 --memory 1MiB", 3, &["does not fit"]);
    refused(&hub, "-p Hello --memory 256MiB", 1, &["no tokenizer"]);
    configure(model.path(), "quantization_config", json!({"quant_method": "gptq"}));
    refused(&Hub::serving(model.path()), RUN, 1, &["owner/model/config.json", "gptq"]);
}

#[test]
fn seeded_faults_of_a_download_end_in_the_right_tokens_or_a_clear_error() {
    let model = Fixture::named("llama").safetensors().unwrap();
    let bytes = model.path().join("model.safetensors").metadata().unwrap().len() as usize;
    let expected = forebay("run", model.path(), RUN).output().unwrap().stdout;
    let outcomes = tally(60, 20, |seed, rng| {
        let hub = Hub::serving(model.path());
        let fault = match seed % 6 {
            0 => Fault::Status([429, 500, 503, 403][rng.usize(..4)]),
            1 => Fault::Stall,
            2 => Fault::FlipByte,
            _ => Fault::CutAfter(rng.usize(..bytes) >> rng.u32(..8)),
        };
        // The first request is for the header, which has no hash to show a flipped byte.
        let spared = usize::from(matches!(fault, Fault::FlipByte) || rng.u8(..4) > 0);
        let script = [vec![Fault::CutAfter(usize::MAX); spared], vec![fault; rng.usize(1..4)]];
        hub.server.state().faults.extend(script.concat());
        let run = || {
            let mut command = hub.run(RUN);
            command.env("HF_HUB_DOWNLOAD_TIMEOUT", if seed % 6 == 1 { "2" } else { "60" });
            finish(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
        };

        let first = run();
        assert!(hub.server.state().faults.len() < script[1].len(), "no fault was injected");
        let has_failed = !first.status.success();
        if has_failed {
            assert_refused(&first, 1, &["model.safetensors"]);
        }
        // Whatever a failure has left in the cache, the next run must get over it.
        hub.server.state().faults.clear();
        assert_eq!(if has_failed { run() } else { first }.stdout, expected);
        let blobs = fs::read_dir(hub.home.path().join("hub/models--owner--model/blobs")).unwrap();
        assert_eq!(blobs.count(), 2, "a file is left");
        if has_failed { "an error" } else { "the right tokens" }.to_owned()
    });
    assert_eq!(outcomes.len(), 2);
}

#[test]
fn a_download_brings_the_sampling_that_the_publisher_advises() {
    let model = Fixture::named("llama").safetensors().unwrap();
    let advice = json!({"do_sample": true, "temperature": 9});
    fs::write(model.path().join("generation_config.json"), advice.to_string()).unwrap();
    let hub = Hub::serving(model.path());
    let answer =
        |flags: &str| fixture::json(&mut hub.run(&format!("{RUN} {flags}")))["tokens"].take();
    let advised = answer("--sampling publisher --seed 1");
    assert_eq!(advised, answer("--temperature 9 --seed 1"));
    assert_ne!(advised, answer("--seed 1"));
}
