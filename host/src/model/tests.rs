//! What a description says beyond its arithmetic, which `tests/families.rs` checks.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Description, describe};
use crate::checkpoint::Checkpoint;

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models").join(path)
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
fn longrope_ends_the_context_where_its_angles_would_change() {
    assert_eq!(described(&fixture("phi3")).max_positions, 512);
    assert_eq!(described(&fixture("phi3-longrope/model.gguf")).max_positions, 128);
}
