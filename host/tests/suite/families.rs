//! Every fixture, in each format that it has, against the logits of transformers.

use std::path::Path;

use forebay::Options;

use crate::fixture::{Fixture, forebay, json, largest_difference, logits, options};

/// Half the tokens are prefilled and the rest decoded one by one, which crosses a KV cache block.
const PROMPT: usize = 36;

/// Logits deviate by 1 or more. With these weights only the F16 KV cache rounds.
const EXACT_TYPES: [&str; 4] = ["F32", "F16", "F8_E4M3", "I64"];
const EXACT_TOLERANCE: f32 = 0.01;
/// Other weights meet activations that are rounded to BF16 or to 8 bits.
const ROUNDED_TOLERANCE: f32 = 0.15;

pub fn tolerance(model: &Path) -> f32 {
    let report = json(&mut forebay("inspect", model, ""));
    let mut types = report["bytes_by_type"].as_object().unwrap().keys();
    if types.all(|ty| EXACT_TYPES.contains(&ty.as_str())) {
        EXACT_TOLERANCE
    } else {
        ROUNDED_TOLERANCE
    }
}

/// Reports every fixture that is wrong, and not only the first.
pub fn assert_all_match<M: AsRef<Path>>(options: &Options, form: impl Fn(&Fixture) -> Option<M>) {
    let mut checked = 0;
    let mut wrong = Vec::new();
    for fixture in Fixture::all() {
        let Some(model) = form(&fixture) else { continue };
        let found = logits(model.as_ref(), options, &fixture.tokens, PROMPT);
        let difference = largest_difference(&found, &fixture.expected[PROMPT..]);
        let tolerance = tolerance(model.as_ref());
        println!("{}: off by {difference}, of {tolerance}", fixture.name);
        checked += 1;
        if difference.is_nan() || difference > tolerance {
            wrong.push((fixture.name, difference));
        }
    }
    assert!(checked > 0 && wrong.is_empty(), "{wrong:?}");
}

#[test]
fn every_safetensors_checkpoint_matches_transformers() {
    assert_all_match(&options(), Fixture::safetensors);
}

#[test]
fn every_gguf_matches_transformers() {
    assert_all_match(&options(), Fixture::gguf);
}

#[test]
fn the_first_positions_match_transformers() {
    for fixture in ["llama", "gpt2", "lfm2"].map(Fixture::named) {
        let model = fixture.safetensors().unwrap();
        let found = logits(model.path(), &options(), &fixture.tokens[..5], 0);
        let difference = largest_difference(&found, &fixture.expected[..5]);
        assert!(difference <= tolerance(model.path()), "{}: {difference}", fixture.name);
    }
}
