//! Sliding-window layers keep only their window: in a plan, and in the files that store one.
//!
//! `scripts/make_window_fixtures.py` wrote the golden files, with release 0.1.0, which keeps every
//! block, and with the first version that has a window pool. They are never written again.

use std::fs::{self, File};
use std::path::Path;

use serde_json::Value;

use crate::fixture::{Fixture, forebay, json};
use crate::rewrite::configure;

/// The context of a plan, and the bytes of its KV cache.
fn planned(name: &str, flags: &str) -> [u64; 2] {
    let folder = Fixture::named(name).safetensors().unwrap();
    configure(folder.path(), "max_position_embeddings", 131_072.into());
    let plan = json(&mut forebay("plan", folder.path(), &format!("--memory 256MiB {flags}")));
    let tiers = plan["chips"][0]["bytes"]["kv_cache_and_recurrent_state"].as_object().unwrap();
    [plan["context"].as_u64().unwrap(), tiers.values().filter_map(Value::as_u64).sum()]
}

#[test]
fn a_plan_holds_only_the_window_and_lengthens_its_default_context() {
    // 32 positions of a key and a value, for each of two heads of 16 F16 values.
    const BLOCK_BYTES: u64 = 32 * 2 * 2 * 16 * 2;
    // 19 earlier positions and 64 to roll back lie in 4 blocks at most. Both layers slide.
    assert_eq!(planned("mistral", "--context 131072"), [131_072, 2 * 4 * BLOCK_BYTES]);
    // One of two layers slides, and the other gets the rest of the memory of 4,096 tokens.
    assert_eq!(planned("qwen2-window", ""), [2 * 4096 - 4 * 32, 2 * 128 * BLOCK_BYTES]);
    // With attention sinks, which are pages of the same operation.
    assert!(planned("gpt-oss", "")[0] > 4096);
}

#[test]
fn plans_and_prompt_caches_with_and_without_a_window_pool_serve_each_other() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let golden = |file: &str| fixtures.join("windows").join(file);
    let released: Value =
        serde_json::from_slice(&fs::read(golden("answer.json")).unwrap()).unwrap();
    assert!(released["cached_tokens"].as_u64().unwrap() > 256, "a pool would hold every block");
    let folder = Fixture::named("qwen2-window").safetensors().unwrap();
    for file in ["tokenizer.json", "chat_template.jinja"] {
        fs::copy(fixtures.join("released").join(file), folder.path().join(file)).unwrap();
    }
    fs::write(folder.path().join("message"), "more").unwrap();
    for plan in [None, Some("whole.plan"), Some("pooled.plan")] {
        for cache in ["whole.cache", "pooled.cache"] {
            fs::copy(golden(cache), folder.path().join("cache")).unwrap();
            let flags = "--memory 96MiB --cores 1 --context 512 -n 16 --prompt-cache cache";
            let mut chat = forebay("chat", folder.path(), flags);
            chat.args(["--temperature", "1", "--seed", "2"]).env("FOREBAY_ISA", "scalar");
            chat.current_dir(folder.path())
                .stdin(File::open(folder.path().join("message")).unwrap());
            if let Some(plan) = plan {
                chat.arg("--plan").arg(golden(plan));
            }
            let report = json(&mut chat);
            for (key, value) in released.as_object().unwrap() {
                assert_eq!(&report["answers"][0][key], value, "{plan:?}, {cache}: {key}");
            }
        }
    }
}
