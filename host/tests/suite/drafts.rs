//! A draft model that differs from its target changes nothing but speed.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::fixture::{self, Fixture, forebay};
use crate::rewrite::configure;

/// All that a run says of its answer, and the bits of its logits.
fn answer(model: &Path, draft: Option<&Path>, flags: &str) -> ([Value; 2], Vec<u8>) {
    let logits = model.join("logits");
    let flags = format!("--tokens 5,6,7,8,9 --temperature 1 --seed 1 --memory 64MiB {flags}");
    let mut command = forebay("run", model, &flags);
    command.args(draft.into_iter().flat_map(|draft| [Path::new("--draft"), draft]));
    let mut report = fixture::json(command.arg("--logits").arg(&logits));
    let fields = ["tokens", "context"].map(|field| report[field].take());
    assert!(!fields.contains(&Value::Null), "{report}");
    (fields, fs::read(logits).unwrap())
}

#[test]
fn a_draft_models_types_change_no_bit_and_get_nothing_refused() {
    for (target, draft, flags) in [
        // The target's experts are BF16, and the draft's MXFP4.
        ("granite-moe", "gpt-oss", ""),
        ("llama", "gpt-oss", "--expert-strategy tensor-core"),
        // MLA has no Q8_0 cache.
        ("llama", "deepseek-v3", "--kv-type q8_0"),
    ] {
        let [model, draft] = [target, draft].map(|it| Fixture::named(it).safetensors().unwrap());
        let flags = format!("-n 20 --ignore-eos {flags}");
        let [plain, drafted] =
            [None, Some(draft.path())].map(|draft| answer(model.path(), draft, &flags));
        assert!(plain == drafted, "{target} with {flags}");
    }
}

#[test]
fn a_draft_models_positions_and_stop_tokens_end_no_answer() {
    let [model, draft] = ["llama"; 2].map(|it| Fixture::named(it).safetensors().unwrap());
    configure(model.path(), "eos_token_id", json!([]));
    configure(draft.path(), "eos_token_id", json!(Vec::from_iter(0..50)));
    configure(draft.path(), "max_position_embeddings", 12.into());
    let [plain, drafted] =
        [None, Some(draft.path())].map(|draft| answer(model.path(), draft, "-n 40"));
    assert_eq!(drafted.0[0].as_array().unwrap().len(), 40);
    assert!(plain == drafted);
}
