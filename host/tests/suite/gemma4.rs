//! What Gemma 4 needs beyond the tests that run every fixture.

use serde_json::{Value, json};

use crate::fixture::{Fixture, assert_refused, bits, forebay, logits, options};
use crate::rewrite::{edit_json, edit_tensors};
use crate::same_bits::{PROMPT, option_sets};

#[test]
fn each_form_gives_the_same_bits_with_any_options_and_on_odd_counts_of_chips() {
    for fixture in ["gemma4-moe", "gemma4-per-layer"].map(Fixture::named) {
        let model = fixture.safetensors().unwrap();
        let run = |options| bits(&logits(model.path(), &options, &fixture.tokens, PROMPT));
        let plain = run(options());
        for options in option_sets().into_iter().chain([options().chips(3).cores(1)]) {
            assert!(run(options.clone()) == plain, "{} differs with {options:?}", fixture.name);
        }
    }
}

#[test]
fn the_soft_cap_does_not_hide_an_infinite_logit() {
    let model = Fixture::named("gemma4-moe").safetensors().unwrap();
    edit_tensors(model.path(), |tensors| {
        // The last value of the last token's row, which only the head reads.
        let bytes = &mut tensors.get_mut("model.embed_tokens.weight").unwrap().bytes;
        *bytes.last_chunk_mut().unwrap() = 0x7c00u16.to_le_bytes();
    });
    let output = forebay("run", model.path(), "--tokens 3,4 -n 1").output().unwrap();
    assert_refused(&output, 1, &["finite"]);
}

#[test]
fn settings_that_it_cannot_follow_are_refused_by_name() {
    let cases: [(&str, Value, &str); 7] = [
        ("/use_bidirectional_attention", json!("all"), "use_bidirectional_attention"),
        ("/per_layer_config/1", json!({"sliding_window": 4}), "per_layer_config"),
        ("/per_layer_config/1/num_key_value_heads", json!(3), "per_layer_config"),
        ("/num_kv_shared_layers", json!(1), "num_kv_shared_layers"),
        ("/rope_parameters/full_attention/partial_rotary_factor", json!(2), "partial_rotary"),
        ("/attention_k_eq_v", json!(false), "layers.1.self_attn.v_proj"),
        ("/enable_moe_block", json!(false), "has no place"),
    ];
    for (pointer, value, word) in cases {
        let model = Fixture::named("gemma4-moe").safetensors().unwrap();
        let change = |config: &mut Value| *config.pointer_mut(pointer).unwrap() = value;
        edit_json(&model.path().join("config.json"), change);
        let output = forebay("run", model.path(), "--tokens 3 -n 1").output().unwrap();
        assert_refused(&output, 1, &[word]);
    }
}
