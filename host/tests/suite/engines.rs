//! Matrix engines from end to end: every fixture on a Vulkan device, and a machine without one.
//!
//! The ignored tests need a device with both shader paths, such as lavapipe, and the validation
//! layer, whose first message ends the board.

use std::fs;
use std::path::Path;
use std::process::Command;

use forebay::{Model, Sampling};
use serde_json::Value;

use crate::families::tolerance;
use crate::fixture::{
    Fixture, MIB, assert_refused, bits, floats, forebay, json, largest_difference, options, scratch,
};

/// Far above the engine's `min_rows`, and enough for some experts to reach it.
const PROMPT: usize = 66;
/// In models this small, attention and the last layer's few rows weigh a lot.
const MIN_SHARE: f64 = 0.25;

const RESIDENT: &str = "--residency fully-resident";
/// Every weight passes through a staging ring, and is uploaded for each use.
const STREAMED: &str = "--residency layerwise-host --engine-memory 0";
const FROM_DISK: &str = "--residency dense-disk-stream --host-cache 0 --sram 96KiB --hbm 256KiB";

fn run(model: &Path, fixture: &Fixture, flags: &str) -> Command {
    let tokens: Vec<_> = fixture.tokens[..PROMPT].iter().map(u32::to_string).collect();
    let common = "-n 1 --ignore-eos --no-speculation --memory 1GiB --cores 2";
    let mut command =
        forebay("run", model, &format!("--tokens {} {common} {flags}", tokens.join(",")));
    command.env("FOREBAY_VULKAN_VALIDATE", "1");
    command
}

/// The report, and the logits after the prompt.
fn report_and_logits(command: &mut Command) -> (Value, [Vec<f32>; 1]) {
    let folder = scratch();
    let file = folder.path().join("logits");
    let report = json(command.arg("--logits").arg(&file));
    (report, [floats(&fs::read(file).unwrap())])
}

fn without_vulkan(command: &mut Command) -> &mut Command {
    let nothing = Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-driver.json");
    command.env("VK_DRIVER_FILES", &nothing).env("VK_ICD_FILENAMES", &nothing);
    command.env_remove("VK_ADD_DRIVER_FILES").env_remove("FOREBAY_VULKAN_VALIDATE")
}

fn quantized() -> (Fixture, std::path::PathBuf) {
    let fixture = Fixture::named("qwen3-q8_0");
    let model = fixture.gguf().unwrap();
    (fixture, model)
}

fn assert_matches(fixture: &Fixture, model: &Path, shaders: &str, flags: &str) {
    let case = format!("{}, {shaders}, {flags}", model.display());
    let mut command = run(model, fixture, &format!("--engine vulkan {flags}"));
    let (report, found) = report_and_logits(command.env("FOREBAY_VULKAN_SHADERS", shaders));
    let share = report["engine_share"].as_f64().unwrap();
    let difference = largest_difference(&found, &fixture.expected[PROMPT - 1..PROMPT]);
    println!("{}: {share:.2} on the engine, off by {difference}", fixture.name);
    assert!(report["engine_device"]["shaders"].as_str().unwrap().contains(shaders), "{case}");
    assert!(difference <= tolerance(model), "{case}: off by {difference}");

    // GPT-2's safetensors are stored `[K, N]`.
    let takes_transposed = report["engine_device"]["engine"]["weight_types"]["nn"][0].is_string();
    let is_gguf = model.extension().is_some_and(|it| it == "gguf");
    if fixture.name.starts_with("gpt2") && !is_gguf && !takes_transposed {
        return assert_eq!(share, 0.0, "{case}");
    }
    assert!(share >= MIN_SHARE, "{case}: only {share} on the engine");
    let memory = &report["engine_memory"];
    let idle_part = if flags == STREAMED { "pinned_bytes" } else { "unpinned_bytes" };
    assert_eq!(memory[idle_part], 0, "{case}: {memory}");
    assert_eq!(report["pinned_bytes"] != report["weight_bytes"], flags == STREAMED, "{case}");
    if is_gguf && fixture.name.ends_with("q8_0") {
        let on_cores = &mut run(model, fixture, &format!("--engine cpu {flags}"));
        assert!(bits(&found) == bits(&report_and_logits(on_cores).1), "{case}: other bits");
    }
}

fn assert_all_match(shaders: &str, flags: &str) {
    for fixture in Fixture::all() {
        let folder = fixture.safetensors();
        let models = folder.iter().map(|it| it.path().to_owned()).chain(fixture.gguf());
        models.for_each(|model| assert_matches(&fixture, &model, shaders, flags));
    }
}

#[test]
#[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
fn every_fixture_matches_resident_with_cooperative_matrices() {
    assert_all_match("cooperative", RESIDENT);
}

#[test]
#[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
fn every_fixture_matches_streamed_with_cooperative_matrices() {
    assert_all_match("cooperative", STREAMED);
}

#[test]
#[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
fn every_fixture_matches_resident_with_dot_products() {
    assert_all_match("dot", RESIDENT);
}

#[test]
#[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
fn every_fixture_matches_streamed_with_dot_products() {
    assert_all_match("dot", STREAMED);
}

#[test]
#[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
fn no_cap_chunk_chip_or_saved_plan_changes_a_bit_of_quantized_weights() {
    let folder = scratch();
    let saved = folder.path().join("plan");
    for fixture in ["qwen3-q8_0", "deepseek-v3-q8_0"].map(Fixture::named) {
        let model = fixture.gguf().unwrap();
        let expected = bits(&report_and_logits(&mut run(&model, &fixture, "--engine cpu")).1);
        json(forebay("plan", &model, "--memory 64MiB --cores 2 -o").arg(&saved));
        let follow = format!("--plan {}", saved.display());
        let partly_pinned = "--engine-memory 24KiB --chunk 20";
        for flags in [partly_pinned, FROM_DISK, "--staged", "--chips 2", &follow] {
            let command = &mut run(&model, &fixture, &format!("--engine vulkan:0 {flags}"));
            let (report, found) = report_and_logits(command);
            assert!(report["engine_share"].as_f64().unwrap() > 0.1, "{flags}: {report}");
            assert!(bits(&found) == expected, "{}: {flags}", fixture.name);
        }
    }
}

#[test]
#[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
fn the_library_drives_a_gpu_from_threads() {
    let (fixture, model) = quantized();
    let model = Model::open(model).unwrap();
    let [cores, gpu] = ["cpu", "vulkan"].map(|engine| {
        let mut session = model.load(&options().memory(1024 * MIB).engine(engine)).unwrap();
        let prompt = &fixture.tokens[..PROMPT];
        let mut generation = session.generate(prompt, Sampling::default()).unwrap().stop_at(&[]);
        generation.next().unwrap().unwrap();
        let logits = bits(&[generation.logits().to_vec()]);
        drop(generation);
        (logits, session.engine_share())
    });
    assert!(cores.0 == gpu.0 && cores.1 == 0.0 && gpu.1 >= MIN_SHARE, "{}", gpu.1);
}

#[test]
#[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
fn the_share_is_of_what_ran_and_the_plan_predicts_it() {
    let share = |command: &mut Command| json(command)["engine_share"].as_f64().unwrap();
    let (fixture, model) = quantized();
    let ran = share(&mut run(&model, &fixture, "--engine vulkan"));
    let flags = format!("--engine vulkan --memory 1GiB --chunk {PROMPT}");
    assert_eq!(ran, share(&mut forebay("plan", &model, &flags)));
    assert_eq!(share(&mut run(&model, &fixture, "--engine vulkan --chunk 3")), 0.0);
    // A GPU's warm-up is a whole chunk, here of the prompt's shape. One row would lower the share.
    assert_eq!(ran, share(&mut run(&model, &fixture, "--engine vulkan --warm-up")));
    // A software device is never picked unasked.
    assert_eq!(json(&mut run(&model, &fixture, ""))["engine"], "cpu");

    let fixture = Fixture::named("granite-moe");
    let model = fixture.gguf().unwrap();
    let [scalar, tensor_core] = ["scalar", "tensor-core"].map(|strategy| {
        share(&mut run(&model, &fixture, &format!("--engine vulkan --expert-strategy {strategy}")))
    });
    assert!(0.0 < scalar && scalar < tensor_core, "{scalar} {tensor_core}");
}

#[test]
#[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
fn the_driver_counts_in_the_budget_and_a_lost_device_is_an_error() {
    let devices =
        json(forebay("devices", "--board", "native").env_remove("FOREBAY_VULKAN_SHADERS"));
    let gpu = &devices["gpus"][0];
    assert!(gpu["engine"]["weight_types"]["nt"].as_array().unwrap().contains(&"Q8_0".into()));
    let (fixture, model) = quantized();
    let [cores, with_gpu] = ["cpu", "vulkan"].map(|engine| {
        let plan = json(&mut forebay("plan", &model, &format!("--memory 1GiB --engine {engine}")));
        plan["smallest_memory_bytes"].as_u64().unwrap()
    });
    assert!(with_gpu + MIB >= cores + gpu["host_bytes"].as_u64().unwrap());
    let small = forebay("run", &model, "--tokens 1 --memory 64MiB --engine vulkan").output();
    assert_refused(&small.unwrap(), 3, &["does not fit in 64", "try --memory"]);

    let weights = forebay::training::Stack::new([1, 1, 32], &[0.0f32; 32]);
    let training = options().memory(64 * MIB).engine("vulkan");
    let refused = forebay::training::SegmentedGemm::new(&training, weights, 16).err().unwrap();
    assert_eq!(refused.kind(), forebay::ErrorKind::DoesNotFit, "{refused}");

    let mut lost = run(&model, &fixture, "--engine vulkan");
    let lost = lost.env("FOREBAY_VULKAN_LOSE_AFTER", "2").output().unwrap();
    assert_refused(&lost, 1, &["matrix engine", "the device was lost"]);
}

#[test]
fn a_machine_without_vulkan_runs_on_the_cores_and_refuses_a_gpu() {
    let (fixture, model) = quantized();
    let report = json(without_vulkan(&mut run(&model, &fixture, "")));
    assert!(report["engine"] == "cpu" && report["engine_share"] == 0.0, "{report}");
    let devices = json(without_vulkan(&mut forebay("devices", "--board", "native")));
    assert_eq!(devices["gpus"], Value::Array(Vec::new()));
    let output = without_vulkan(&mut run(&model, &fixture, "--engine vulkan")).output().unwrap();
    assert_refused(&output, 1, &["cannot use a GPU", "--engine cpu"]);
}

#[test]
fn an_engine_that_the_board_lacks_is_refused_by_name() {
    let (fixture, model) = quantized();
    for (flags, words) in [
        ("--engine sme", ["--engine is sme", "no matrix engine"]),
        ("--engine board", ["--engine is board", "no matrix engine"]),
        ("--engine vulkan:first", ["`vulkan:first`", "vulkan:N"]),
        ("--engine vulkan --board qemu-aarch64", ["only the native board", "qemu-aarch64"]),
    ] {
        assert_refused(&run(&model, &fixture, flags).output().unwrap(), 2, &words);
        assert_refused(&forebay("plan", &model, flags).output().unwrap(), 2, &words);
    }
}

#[test]
#[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
fn a_graph_of_ones_own_runs_on_vulkan() {
    let on_gpu = options().memory(1024 * MIB).engine("vulkan");
    assert!(crate::own_graph::assert_matches_on(&on_gpu) > MIN_SHARE);
}
