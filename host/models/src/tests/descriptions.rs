//! What a description says beyond its arithmetic.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use forebay_checkpoint::Checkpoint;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::{Description, describe};

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models").join(path)
}

fn described(path: &Path) -> Description {
    describe(&Checkpoint::open(path).unwrap()).unwrap_or_else(|error| panic!("{error}"))
}

fn stop_tokens(in_config: Value, in_generation_config: Option<Value>) -> Vec<u32> {
    let folder = tempfile::tempdir().unwrap();
    let write =
        |name, value: Value| fs::write(folder.path().join(name), value.to_string()).unwrap();
    let config = fs::read(fixture("llama/config.json")).unwrap();
    let mut config: Value = serde_json::from_slice(&config).unwrap();
    config["eos_token_id"] = in_config;
    write("config.json", config);
    if let Some(ids) = in_generation_config {
        write("generation_config.json", json!({"eos_token_id": ids}));
    }
    fs::copy(fixture("llama/model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    described(folder.path()).stop_tokens
}

#[test]
fn stop_tokens_are_gathered_from_every_place_and_form() {
    assert_eq!(stop_tokens(json!(2), None), [2]);
    assert_eq!(stop_tokens(json!([9, 2]), None), [2, 9]);
    assert_eq!(stop_tokens(Value::Null, None), [0; 0]);
    assert_eq!(stop_tokens(json!(2), Some(json!([2, 5]))), [2, 5]);
    assert_eq!(described(&fixture("llama/model.gguf")).stop_tokens, [2]);
    assert_eq!(described(&fixture("gemma3-with-vision")).stop_tokens, [2, 7]);
}

#[test]
fn the_graph_holds_each_byte_of_the_checkpoint_once() {
    for family in ["llama", "qwen2", "qwen3", "gemma3", "granite", "gpt2", "lfm2", "phi3"] {
        let gguf = (family != "phi3").then(|| fixture(family).join("model.gguf"));
        for path in gguf.into_iter().chain([fixture(family)]) {
            let stored: u64 =
                Checkpoint::open(&path).unwrap().tensors().map(|(_, t)| t.bytes).sum();
            let weights = described(&path).graph.weights;
            let declared: u64 = weights.iter().map(|w| u64::from(w.rows) * w.row_bytes()).sum();
            assert_eq!(declared, stored, "{}", path.display());
        }
    }
}

#[test]
fn the_graph_holds_no_tensor_for_vision_or_multi_token_prediction() {
    for (path, skipped) in [
        ("deepseek-v3", &["model.layers.2."][..]),
        ("glm4-moe", &["model.layers.2."]),
        ("glm4-moe/model.gguf", &["blk.2."]),
        ("qwen3.5-moe", &["mtp.", "model.visual."]),
        ("qwen3-next/model.gguf", &["blk.3."]),
    ] {
        let checkpoint = Checkpoint::open(&fixture(path)).unwrap();
        let bytes_from = |start: &str| -> u64 {
            checkpoint
                .tensors()
                .filter(|(name, _)| name.starts_with(start))
                .map(|(_, t)| t.bytes)
                .sum()
        };
        assert!(skipped.iter().all(|start| bytes_from(start) > 0), "{path}");
        let weights = described(&fixture(path)).graph.weights;
        let declared =
            weights.iter().map(|w| w.matrices.len() as u64 * u64::from(w.rows) * w.row_bytes());
        let left_out = skipped.iter().map(|start| bytes_from(start));
        assert_eq!(declared.chain(left_out).sum::<u64>(), bytes_from(""), "{path}");
    }
}

#[test]
fn longrope_ends_the_context_where_its_angles_would_change() {
    assert_eq!(described(&fixture("phi3")).max_positions, 512);
    assert_eq!(described(&fixture("phi3-longrope/model.gguf")).max_positions, 128);
}

/// The bytes of a fixture's headers: all of `config.json`, and a weight file up to its first
/// tensor.
fn header_bytes(folder: &Path, file: &str) -> usize {
    match Checkpoint::open(&folder.join(file)) {
        Ok(checkpoint) => checkpoint.tensors().map(|(_, t)| t.offset).min().unwrap() as usize,
        Err(_) => fs::read(folder.join(file)).unwrap().len(),
    }
}

#[test]
fn damaged_headers_never_panic() {
    let mut runner = TestRunner::deterministic();
    let byte = prop_oneof![any::<u8>(), Just(0), Just(0xff), b'0'..=b'9'];
    for family in
        ["llama", "gemma3", "gemma4-moe", "gpt2", "lfm2", "gpt-oss", "kimi-k2", "qwen3-next"]
    {
        let folder = tempfile::tempdir().unwrap();
        let files = ["config.json", "model.safetensors", "model.gguf"];
        for file in files {
            fs::copy(fixture(family).join(file), folder.path().join(file)).unwrap();
        }
        for (file, opened) in files.into_iter().zip([files[1], files[1], files[2]]) {
            let path = folder.path().join(file);
            let header = fs::read(&path).unwrap()[..header_bytes(folder.path(), file)].to_vec();
            let target = fs::File::options().write(true).open(&path).unwrap();
            let mut refused = 0;
            for _ in 0..300 {
                let (at, byte) = (0..header.len(), &byte).new_tree(&mut runner).unwrap().current();
                target.write_all_at(&[byte], at as u64).unwrap();
                let checkpoint = Checkpoint::open(&folder.path().join(opened));
                refused += usize::from(!checkpoint.is_ok_and(|found| describe(&found).is_ok()));
                target.write_all_at(&header, 0).unwrap();
            }
            assert!(refused > 100, "only {refused} damaged copies of {family}/{file} were refused");
        }
    }
}
