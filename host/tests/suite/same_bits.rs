//! Determinism: a row's logits depend on the model and its tokens, and are bit-identical at any
//! budget, residency, prefill chunk and number of cores.

use std::path::Path;

use forebay::ExecutionResidency::{DenseDiskStream, FullyResident, LayerwiseHost};
use forebay::Options;

use crate::fixture::{Fixture, KIB, bits, largest_difference, logits, options};

/// Long enough to cross a block of the KV cache, and to leave some tokens to decode.
pub const PROMPT: usize = 66;

pub fn option_sets() -> Vec<Options> {
    let streamed = options().residency(DenseDiskStream).host_cache(0).sram(128 * KIB);
    vec![
        options().residency(FullyResident).cores(1),
        options().cores(3),
        options().cores(7).chunk(5),
        options().chunk(1),
        options().residency(LayerwiseHost),
        options().residency(LayerwiseHost).hbm(256 * KIB).sram(128 * KIB),
        streamed.clone().hbm(256 * KIB),
        streamed.clone().hbm(320 * KIB).context(96).chunk(33),
        streamed.hbm(256 * KIB).sram(64 * KIB).staged(true),
        options().staged(true).sram(64 * KIB),
        options().hbm(0).sram(320 * KIB).host_cache(0),
    ]
}

fn assert_same_bits(fixture: &Fixture, model: &Path) {
    let plain = logits(model, &options(), &fixture.tokens, PROMPT);
    assert!(largest_difference(&plain, &fixture.expected[PROMPT..]) < 0.25);
    for options in option_sets() {
        let found = logits(model, &options, &fixture.tokens, PROMPT);
        assert!(bits(&found) == bits(&plain), "{} differs with {options:?}", fixture.name);
    }
}

#[test]
fn float_weights_give_the_same_bits_with_any_options() {
    // Rows and columns stored either way, a sliding window, and recurrent state.
    for fixture in ["llama", "gpt2", "gemma3", "lfm2"].map(Fixture::named) {
        assert_same_bits(&fixture, fixture.safetensors().unwrap().path());
    }
}

#[test]
fn experts_give_the_same_bits_with_any_options() {
    // Experts in one tensor and in a tensor each, and a shared expert.
    for fixture in ["granite-moe", "qwen2-moe"].map(Fixture::named) {
        assert_same_bits(&fixture, fixture.safetensors().unwrap().path());
    }
}

#[test]
fn a_norm_across_heads_scaled_queries_and_transposed_experts_give_the_same_bits() {
    for fixture in ["minimax-m2", "ministral3", "qwen3-vl-moe"].map(Fixture::named) {
        assert_same_bits(&fixture, fixture.safetensors().unwrap().path());
    }
}

#[test]
fn quantized_weights_give_the_same_bits_with_any_options() {
    let fixture = Fixture::named("qwen3-q8_0");
    assert_same_bits(&fixture, &fixture.gguf().unwrap());
}

#[test]
fn attention_sinks_mla_and_gated_delta_net_give_the_same_bits_with_any_options() {
    for name in
        ["gpt-oss", "deepseek-v3", "deepseek-v3-fp8", "glm4-moe", "qwen3-next", "qwen3.5-moe"]
    {
        let fixture = Fixture::named(name);
        assert_same_bits(&fixture, fixture.safetensors().unwrap().path());
    }
    // GGUF stores MLA's key up projections transposed.
    for fixture in ["kimi-k2", "deepseek-v3-q8_0"].map(Fixture::named) {
        assert_same_bits(&fixture, &fixture.gguf().unwrap());
    }
}
