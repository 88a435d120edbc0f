//! Logprobs of prompts and answers, against transformers' logits; and the passes that they take.

use forebay::TokenKind;

use super::*;
use crate::fixture::Fixture;

const TOLERANCE: f64 = 5e-3;

/// Holds a token's logprobs against the log-softmax of a row of logits.
#[track_caller]
fn assert_logprobs(token: &Token, logits: &[f32], top_k: usize) {
    let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    let is_close = |ours: f32, logit: f32| (f64::from(ours - logit) + log_sum).abs() < TOLERANCE;
    assert!(is_close(token.logprob.unwrap(), logits[token.id as usize]), "{token:?}");
    let mut sorted = logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    assert_eq!(token.top.len(), top_k);
    for (&(id, logprob), largest) in token.top.iter().zip(sorted) {
        assert!(is_close(logprob, logits[id as usize]) && is_close(logprob, largest), "{token:?}");
    }
}

fn scored(prompt: &[u32], first: usize) -> Request {
    Request::new(prompt).max_tokens(0).score_prompt(first, 1)
}

#[test]
fn logprobs_match_transformers() {
    for name in ["llama", "gemma3", "lfm2", "qwen3-moe"] {
        let Fixture { tokens, expected, .. } = Fixture::named(name);
        let model = model(name);
        for options in [resident().chunk(16).scoring_rows(7), streamed().scoring(true)] {
            let request = Request::new(&*tokens).stop_at(&[]).sampling(warm().temperature(3.0));
            let request = request.score_prompt(0, 3).logprobs(500).max_tokens(1);
            let all = run_one(&mut model.load(&options).unwrap(), request).tokens;
            let (answer, prompt) = all.split_last().unwrap();
            assert_eq!(ids(prompt), tokens[1..]);
            assert!(prompt.iter().all(|token| token.kind == TokenKind::Prompt));
            prompt.iter().zip(&expected).for_each(|(token, row)| assert_logprobs(token, row, 3));
            assert_eq!(answer.kind, TokenKind::Answer);
            assert_logprobs(answer, expected.last().unwrap(), VOCABULARY);
        }
    }
}

#[test]
fn a_pass_scores_as_many_tokens_as_it_has_rows_and_carries_the_context_along() {
    let model = model("llama");
    let tokens = Fixture::named("llama").tokens;
    let expected = alone(&model, scored(&tokens, 0));
    for (options, first, expected_steps) in [
        (resident().scoring_rows(23), 0, 3),
        (resident().sequences(8), 0, 9),
        (streamed().scoring(true), 0, 5),
        (resident().scoring(true), 0, 2),
        (resident().scoring(true).hbm(64 << 20), 60, 10),
        (resident().scoring_rows(10), 60, 1),
        (resident(), 70, 0),
    ] {
        let mut session = model.load(&options).unwrap();
        let (outcomes, steps) = run(&mut session, [scored(&tokens, first)]);
        assert_eq!(outcomes[0].tokens, expected[first.max(1) - 1..]);
        assert_eq!((outcomes[0].finish, steps), (Some(Finish::MaxTokens), expected_steps));
        assert_eq!(session.counters().decode_steps, 0);
    }
}

#[test]
fn a_cached_prompt_is_computed_again_from_its_first_score() {
    let model = model("llama");
    let tokens = Fixture::named("llama").tokens;
    let mut session = model.load(&resident().sequences(2)).unwrap();
    run_one(&mut session, Request::new(&*tokens).max_tokens(1));
    let mut generation = session.generate_with(scored(&tokens, 50)).unwrap();
    assert_eq!(generation.cached_tokens(), 49);
    while generation.prefill_tokens_left() > 0 {
        generation.prefill_chunk().unwrap();
    }
    let scores = std::iter::from_fn(|| generation.next_token()).map(Result::unwrap);
    assert_eq!(scores.collect::<Vec<_>>(), alone(&model, scored(&tokens, 50)));
    assert_eq!(session.counters().prefill_tokens, 20);
}

#[test]
fn the_last_scores_of_a_prompt_are_computed_again_if_they_were_not_taken() {
    let model = model("llama");
    let request = || request(1, 3).score_prompt(0, 1);
    let expected = alone(&model, request());
    for options in [resident(), streamed()] {
        let mut session = model.load(&options.scoring_rows(32)).unwrap();
        let id = session.submit(request()).unwrap();
        session.step().unwrap();
        let mut outcome = Outcome::default();
        for _ in 0..3 {
            session.step().unwrap();
            outcome.take(&mut session, id);
        }
        assert_eq!(outcome.tokens, expected);
    }
}

/// As lm-evaluation-harness asks: one context with four endings, each echoed whole.
#[test]
fn four_endings_cost_one_context() {
    const CONTEXT: usize = 66;
    let context = &Fixture::named("llama").tokens[..CONTEXT];
    let prompts = [10, 20, 30, 40].map(|first| [context, &[first, 5, 6]].concat());
    let model = model("llama");
    for first in [0, CONTEXT] {
        let request = |prompt: &Vec<u32>| scored(prompt, first).max_tokens(1).logprobs(1);
        let expected = prompts.each_ref().map(|prompt| alone(&model, request(prompt)));
        for sequences in [1, 2, 4] {
            let options = resident().sequences(sequences).scoring_rows(16).chunk(32);
            let mut session = model.load(&options).unwrap();
            let (outcomes, _) = run(&mut session, prompts.iter().map(request));
            assert!(outcomes.iter().map(|it| &it.tokens).eq(&expected), "{first}, {sequences}");
            // Each ending needs the context's last token again, for its own first score.
            let computed = session.counters().prefill_tokens;
            assert_eq!(computed, CONTEXT + 3 + 3 * 4, "{first}, {sequences}");
        }
    }
}

#[test]
fn scores_do_not_depend_on_what_else_is_scored_or_generated() {
    let mut random = fastrand::Rng::with_seed(1);
    let base = Fixture::named("llama").tokens;
    let shapes: Vec<_> = (0..14)
        .map(|_| {
            let mut tokens = base[..random.usize(1..50)].to_vec();
            let changed = random.usize(..tokens.len());
            tokens[changed] = random.u32(..3);
            let first = if random.bool() { 0 } else { random.usize(..=tokens.len()) };
            (tokens, first, random.usize(..2), random.usize(..4))
        })
        .collect();
    let requests = || {
        shapes.iter().map(|(tokens, first, top_k, max_tokens)| {
            let request = Request::new(&**tokens).max_tokens(*max_tokens).logprobs(1);
            if *max_tokens == 3 { request } else { request.score_prompt(*first, *top_k) }
        })
    };
    for model in ["llama", "lfm2", "gemma3"].map(model) {
        let (expected, _) = run(&mut model.load(&resident()).unwrap(), requests());
        let options = streamed().sequences(4).scoring(true).chunk(12).memory(64 << 20);
        for options in [options, resident().sequences(3).scoring_rows(5)] {
            let (outcomes, _) = run(&mut model.load(&options).unwrap(), requests());
            for (outcome, expected) in outcomes.iter().zip(&expected) {
                assert_eq!(outcome.tokens, expected.tokens, "{model:?}");
            }
        }
    }
}
