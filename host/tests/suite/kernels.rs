//! The choice of instruction set, and `forebay perplexity`, against transformers' logits.

use std::fs;

use forebay_firmware::kernels::{Isa, Kernels};

use crate::fixture::{Fixture, assert_refused, floats, forebay, json, largest_difference, scratch};

#[test]
fn every_instruction_set_can_be_chosen_and_matches_transformers() {
    let fixture = Fixture::named("llama");
    let folder = scratch();
    let model = fixture.safetensors().unwrap();
    let file = folder.path().join("logits");
    let flags = format!("--tokens {} -n 1 --ignore-eos --memory 64MiB", fixture.token_list());
    let mut results = Vec::new();
    for isa in Isa::ALL.iter().filter(|&&isa| Kernels::new(isa).is_some()) {
        let mut command = forebay("run", model.path(), &flags);
        json(command.env("FOREBAY_ISA", isa.name()).arg("--logits").arg(&file));
        let logits = [floats(&fs::read(&file).unwrap())];
        let difference = largest_difference(&logits, &fixture.expected[fixture.tokens.len() - 1..]);
        let rounds_to_bf16 = matches!(isa, Isa::Avx512Bf16 | Isa::NeonBf16);
        assert!(difference < if rounds_to_bf16 { 0.25 } else { 0.05 }, "{isa:?}");
        results.push(logits);
    }
    // Vectors add in another order than the scalar kernels, so the choice shows in the last bits.
    assert!(results[1..].iter().all(|logits| *logits != results[0]));

    let refused = forebay("run", model.path(), &flags).env("FOREBAY_ISA", "mmx").output().unwrap();
    assert_refused(&refused, 2, &["FOREBAY_ISA", "mmx", "scalar"]);
}

#[test]
fn perplexity_scores_the_second_half_of_each_window() {
    let fixture = Fixture::named("llama");
    let model = fixture.gguf().unwrap();
    let tokens = &fixture.tokens;
    let length = fixture.tokens.len();
    let negative_log_likelihood = |at: usize| {
        let logits = &fixture.expected[at - 1];
        let sum: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        sum.ln() - f64::from(logits[tokens[at] as usize])
    };
    let scored = length / 2 + 1..length;
    let expected =
        (scored.clone().map(negative_log_likelihood).sum::<f64>() / scored.len() as f64).exp();

    let list = fixture.token_list();
    let flags = format!("--tokens {list},{list},1 --window {length} --memory 64MiB");
    for more in ["", "--chunk 5"] {
        let report = json(&mut forebay("perplexity", &model, &format!("{flags} {more}")));
        assert_eq!(report["scored_tokens"], 2 * scored.len());
        let found = report["perplexity"].as_f64().unwrap();
        assert!((found / expected - 1.0).abs() < 0.005, "{found}, not {expected}");
    }
    for (flags, word) in
        [("--tokens 1,2", "--window"), ("--tokens 1,2,999999 --window 3", "999999")]
    {
        assert_refused(&forebay("perplexity", &model, flags).output().unwrap(), 2, &[word]);
    }
}
