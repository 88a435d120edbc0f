//! What DeepSeek-V3.2 and GLM-5 need beyond the tests that run every fixture.

use serde_json::{Value, json};

use crate::fixture::{Fixture, assert_refused, bits, forebay, logits, options};
use crate::rewrite::{configure, edit_tensors};
use crate::same_bits::{PROMPT, option_sets};

const GLM: &str = "glm-moe-dsa";

#[test]
fn an_indexer_and_fp8_heads_within_blocks_give_the_same_bits_with_any_options() {
    for fixture in [GLM, "glm-moe-dsa-fp8"].map(Fixture::named) {
        let model = fixture.safetensors().unwrap();
        let run = |options| bits(&logits(model.path(), &options, &fixture.tokens, PROMPT));
        let plain = run(options());
        for options in option_sets().into_iter().chain([options().chips(4).cores(1)]) {
            assert!(run(options.clone()) == plain, "{} differs with {options:?}", fixture.name);
        }
    }
}

#[test]
fn a_pattern_or_a_period_shares_as_the_list_does_and_spare_indexers_are_not_read() {
    let fixture = Fixture::named(GLM);
    let run = |model: &tempfile::TempDir| {
        bits(&logits(model.path(), &options(), &fixture.tokens, PROMPT))
    };
    let listed = run(&fixture.safetensors().unwrap());
    for (key, value) in [("index_topk_pattern", json!("FFS")), ("index_topk_freq", json!(4))] {
        let model = fixture.safetensors().unwrap();
        configure(model.path(), "indexer_types", Value::Null);
        configure(model.path(), key, value);
        edit_tensors(model.path(), |tensors| {
            let first = tensors.iter().filter(|(name, _)| name.contains("0.self_attn.indexer"));
            let copies = first.map(|(name, it)| (name.replace(".0.", ".2."), it.clone()));
            tensors.extend(Vec::from_iter(copies));
        });
        assert!(run(&model) == listed, "{key}");
    }
}

#[test]
fn an_index_score_that_is_not_finite_reaches_the_logits() {
    let model = Fixture::named("deepseek-v32").safetensors().unwrap();
    edit_tensors(model.path(), |tensors| {
        let name = "model.layers.1.self_attn.indexer.wq_b.weight";
        let bytes = &mut tensors.get_mut(name).unwrap().bytes;
        *bytes.last_chunk_mut().unwrap() = 0xfc00u16.to_le_bytes();
    });
    let output = forebay("run", model.path(), "--tokens 3,4,5,6,7,8 -n 1").output().unwrap();
    assert_refused(&output, 1, &["finite"]);
}

#[test]
fn settings_that_it_cannot_follow_are_refused_by_name() {
    let cases: [(&str, Value, &str); _] = [
        ("indexer_types", json!(["shared", "full", "full"]), "first layer"),
        ("indexer_types", json!(["full", "full"]), "each of 3 layers"),
        ("indexer_types", json!(["full", "full", "full"]), "layers.2.self_attn.indexer"),
        ("indexer_rope_interleave", json!(false), "indexer_rope_interleave"),
        ("index_head_dim", json!(4), "index_head_dim"),
        ("index_topk", json!(0), "index_topk"),
        ("q_lora_rank", Value::Null, "q_lora_rank"),
    ];
    for (key, value, word) in cases {
        let model = Fixture::named(GLM).safetensors().unwrap();
        configure(model.path(), key, value);
        let output = forebay("run", model.path(), "--tokens 3 -n 1").output().unwrap();
        assert_refused(&output, 1, &[word]);
    }
    let model = Fixture::named(GLM).gguf().unwrap();
    let output = forebay("run", model, "--tokens 3 -n 1 --kv-type q8_0").output().unwrap();
    assert_refused(&output, 2, &["sparse attention", "f16"]);
}
