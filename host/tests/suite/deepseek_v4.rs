//! What DeepSeek-V4 needs beyond the tests that run every fixture.

use std::path::Path;

use serde_json::{Value, json};

use crate::fixture::{
    self, Fixture, assert_refused, bits, forebay, largest_difference, logits, options,
};
use crate::rewrite::{Tensor, configure, edit_tensors};
use crate::same_bits::{PROMPT, option_sets};

const HASH_TABLE: &str = "model.layers.0.ffn.gate.tid2eid";

fn saved() -> Fixture {
    Fixture::named("deepseek-v4")
}

/// With DeepSeek's names, keys and weight types.
fn published() -> Fixture {
    Fixture::named("../quantized/deepseek-v4-fp4")
}

#[track_caller]
fn refused(model: &Path, words: &[&str]) {
    let output = forebay("run", model, "--tokens 3 -n 1 --memory 128MiB").output().unwrap();
    assert_refused(&output, 1, words);
}

#[test]
fn it_gives_the_same_bits_with_any_options_and_on_three_chips() {
    let fixture = saved();
    let model = fixture.safetensors().unwrap();
    let run = |options| bits(&logits(model.path(), &options, &fixture.tokens, PROMPT));
    let plain = run(options());
    for options in option_sets().into_iter().chain([options().chips(3).cores(1)]) {
        assert!(run(options.clone()) == plain, "it differs with {options:?}");
    }
}

#[test]
fn the_positions_before_the_first_entries_match_transformers() {
    let fixture = saved();
    let model = fixture.safetensors().unwrap();
    let found = logits(model.path(), &options(), &fixture.tokens[..17], 0);
    let difference = largest_difference(&found, &fixture.expected[..17]);
    assert!(difference < 0.01, "off by {difference}");
}

#[test]
fn the_published_weight_types_and_their_gguf_match_transformers() {
    // Decoding completes the first group of 128.
    const FIRST: usize = 125;
    let fixture = published();
    let folder = fixture.safetensors().unwrap();
    // Logits deviate by 1. Experts round their activations to 8 bits, and in GGUF so does Q8_0.
    for (model, tolerance) in [(folder.path(), 0.05), (&fixture.gguf().unwrap(), 0.15)] {
        let found = logits(model, &options(), &fixture.tokens, FIRST);
        let difference = largest_difference(&found, &fixture.expected[FIRST..]);
        println!("{}: off by {difference}", model.display());
        assert!(difference < tolerance, "{}: off by {difference}", model.display());
        let other = options().chips(2).cores(1).staged(true).chunk(50);
        assert!(bits(&logits(model, &other, &fixture.tokens, FIRST)) == bits(&found));
    }
}

#[test]
fn a_longer_context_takes_only_the_compressed_entries() {
    let model = published().gguf().unwrap();
    let state_bytes = |context: u32| {
        let flags = format!("--memory 256MiB --context {context}");
        let report = fixture::json(&mut forebay("plan", &model, &flags));
        let tiers =
            report["chips"][0]["bytes"]["kv_cache_and_recurrent_state"].as_object().unwrap();
        tiers.values().map(|bytes| bytes.as_u64().unwrap()).sum::<u64>()
    };
    // For each block: 8 keys of 16 values and 8 of the indexer's 12, and room for one key, in F16.
    assert_eq!(state_bytes(512) - state_bytes(512 - 32), 2 * (8 * 16 + 8 * 12 + 16));
}

#[test]
fn a_hash_table_may_have_32_bits_and_must_name_experts() {
    let fixture = saved();
    let model = fixture.safetensors().unwrap();
    let run = || bits(&logits(model.path(), &options(), &fixture.tokens, PROMPT));
    let edit = |change: &dyn Fn(&mut Tensor)| {
        edit_tensors(model.path(), |tensors| change(tensors.get_mut(HASH_TABLE).unwrap()));
    };
    let expected = run();
    edit(&|table| {
        table.dtype = "I32".into();
        table.bytes = table.bytes.chunks(8).flat_map(|id| id[..4].to_vec()).collect();
    });
    assert!(run() == expected);

    // The first choice of token 3, among 5 experts.
    edit(&|table| table.bytes[3 * 3 * 4] = 5);
    refused(model.path(), &["not finite"]);
    edit(&|table| table.dtype = "F32".into());
    refused(model.path(), &[HASH_TABLE, "I32 or I64"]);
}

#[test]
fn the_routers_bias_for_images_is_not_read() {
    let fixture = published();
    let model = fixture.safetensors().unwrap();
    let run = || bits(&logits(model.path(), &options(), &fixture.tokens[..8], 7));
    let expected = run();
    edit_tensors(model.path(), |tensors| {
        let mut bias = tensors["layers.1.ffn.gate.bias"].clone();
        bias.bytes.fill(0xff);
        for layer in 0..2 {
            tensors.insert(format!("layers.{layer}.ffn.gate.bias_vl"), bias.clone());
        }
    });
    assert!(run() == expected);
}

#[test]
fn settings_that_it_cannot_follow_are_refused_by_name() {
    let cases: [(&str, Value); 9] = [
        ("scoring_func", json!("softmax")),
        ("norm_topk_prob", json!(false)),
        ("n_shared_experts", json!(2)),
        ("num_key_value_heads", json!(2)),
        ("compress_ratios", json!([4, 64])),
        ("compress_rate_csa", json!(3)),
        ("o_groups", json!(3)),
        ("index_head_dim", json!(6)),
        ("hc_sinkhorn_iters", json!(0)),
    ];
    for (key, value) in cases {
        let model = published().safetensors().unwrap();
        configure(model.path(), key, value.clone());
        refused(model.path(), &[&format!("{key} is {value}")]);
    }
}
