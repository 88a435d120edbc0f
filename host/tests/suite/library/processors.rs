//! The chain of logit processors, against the formulas of OpenAI's API and of transformers.

use std::sync::mpsc;

use forebay::{ErrorKind, TokenKind};

use super::*;

/// Counts the whole sequence again for each token.
fn by_formula(sampling: Sampling, prompt: &[u32], answer: &[u32], token: u32, logit: f32) -> f32 {
    let all = prompt.iter().chain(answer);
    let is_recent = all.rev().take(sampling.repetition_window).any(|&it| it == token);
    let logit = match is_recent {
        true if logit < 0.0 => logit * sampling.repetition_penalty,
        true => logit / sampling.repetition_penalty,
        false => logit,
    };
    let count = answer.iter().filter(|&&it| it == token).count() as f32;
    logit - count * sampling.frequency_penalty - count.min(1.0) * sampling.presence_penalty
}

#[test]
fn a_hook_sees_the_bias_and_the_penalties_and_the_caller_sees_neither() {
    let model = model("llama");
    let mut session = model.load(&resident()).unwrap();
    let prompt = prompt(1, 20);
    let bias = [(prompt[19], 3.0), (5, -2.5)];
    let repetition = warm().temperature(0.5).repetition_penalty(1.3);
    for sampling in [
        repetition,
        repetition.repetition_window(1),
        repetition.repetition_window(5).presence_penalty(-0.4),
        repetition.repetition_window(0).frequency_penalty(0.3).presence_penalty(0.2),
        repetition.repetition_window(30).frequency_penalty(-0.1),
    ] {
        let (sender, seen) = mpsc::channel();
        let hook = edit(move |logits| Ok(sender.send(logits.to_vec())?));
        let request = request(1, 30).sampling(sampling).logit_bias(bias).processor(hook);
        let mut generation = session.generate_with(request).unwrap();
        let mut answer = Vec::new();
        while let Some(drawn) = generation.next() {
            let pairs = generation.logits().iter().zip(seen.try_recv().unwrap());
            for (token, (own, seen)) in (0..).zip(pairs) {
                let added = bias.iter().find(|it| it.0 == token).map_or(0.0, |it| it.1);
                let expected = by_formula(sampling, &prompt, &answer, token, own + added);
                assert!((seen - expected).abs() < 1e-5, "{sampling:?}: {token} after {answer:?}");
            }
            assert_eq!(generation.logits().len(), VOCABULARY);
            answer.push(drawn.unwrap());
        }
        assert_eq!(answer.len(), 30);
        assert!((1..30).any(|at| answer[..at].contains(&answer[at])), "nothing came twice");
    }
}

#[test]
fn the_draw_obeys_the_bias_the_penalties_and_the_processors_in_their_order() {
    let model = model("llama");
    let answer = |request: Request| ids(&alone(&model, request));
    let plain = answer(request(1, 8));
    assert_eq!(answer(request(1, 8).logit_bias([(9, 100.0)])), [9; 8]);
    assert!(!answer(request(1, 8).logit_bias([(plain[0], f32::NEG_INFINITY)])).contains(&plain[0]));

    let mut all = answer(request(1, VOCABULARY).sampling(warm().presence_penalty(1000.0)));
    all.sort_unstable();
    assert!(all.into_iter().eq(0..VOCABULARY as u32));

    let rotate = edit(|logits| {
        logits.rotate_right(1);
        Ok(())
    });
    let reverse = edit(|logits| {
        logits.reverse();
        Ok(())
    });
    let chained = request(1, 1).logit_bias([(9, 100.0)]).processor(rotate).processor(reverse);
    assert_eq!(answer(chained), [100 - (9 + 1)]);
}

#[test]
fn a_chain_that_changes_nothing_changes_no_token() {
    let model = model("llama");
    let sampling = warm().min_p(0.0).repetition_penalty(2.0).repetition_window(0);
    let neutral = request(1, 20).sampling(sampling).logit_bias([(3, 0.0)]);
    let neutral = neutral.processor(edit(|_| Ok(()))).logprobs(2);
    assert_eq!(ids(&alone(&model, neutral)), ids(&alone(&model, request(1, 20).sampling(warm()))));
}

#[test]
fn a_processor_that_fails_ends_only_its_own_request() {
    let model = model("llama");
    let fill = |value: f32| {
        edit(move |logits| {
            logits.fill(value);
            Ok(())
        })
    };
    let mut calls = 0;
    let tired = edit(move |_| {
        calls += 1;
        if calls > 3 { Err(std::fmt::Error.into()) } else { Ok(()) }
    });
    let requests = [
        request(1, 9).processor(tired),
        request(2, 9).processor(fill(f32::NEG_INFINITY)),
        request(3, 9).processor(fill(f32::NAN)).sampling(warm()),
        request(4, 9).logit_bias((0..VOCABULARY as u32).map(|it| (it, f32::NEG_INFINITY))),
        request(5, 9),
    ];
    let (outcomes, _) = run(&mut model.load(&resident().sequences(5)).unwrap(), requests);
    let failures =
        [(3, "formatting"), (0, "allow no token"), (0, "not a number"), (0, "allow no token")];
    for (outcome, (tokens, words)) in outcomes.iter().zip(failures) {
        let error = outcome.error.as_ref().unwrap();
        assert!(error.is_from_processor() && error.to_string().contains(words), "{error}");
        assert_eq!((outcome.tokens.len(), outcome.finish), (tokens, Some(Finish::Failed)));
    }
    let source = std::error::Error::source(outcomes[0].error.as_ref().unwrap());
    assert!(source.unwrap().is::<std::fmt::Error>());
    assert_eq!(outcomes[4].tokens, alone(&model, request(5, 9)));
}

#[test]
fn the_stop_token_has_a_logprob_and_is_not_part_of_the_answer() {
    let mut session = model("llama").load(&resident()).unwrap();
    let stopping = || Request::new([5, 6]).logit_bias([(2, 100.0)]).logprobs(0);
    let id = session.submit(stopping()).unwrap();
    session.step().unwrap();
    let token = session.next_token(id).unwrap().unwrap();
    assert_eq!((token.id, token.kind), (2, TokenKind::Stop));
    assert!(token.logprob.unwrap() < -1.0, "the bias is not the model's own");
    assert_eq!(session.finish(id).unwrap(), Some(Finish::StopToken));
    assert!(session.answer(id).unwrap().is_empty());
    session.release(id).unwrap();
    assert_eq!(session.generate_with(stopping()).unwrap().count(), 0);
}

#[test]
fn requests_without_a_meaning_are_refused() {
    let mut session = model("llama").load(&resident()).unwrap();
    let base = || request(1, 1);
    for (request, words) in [
        (base().sampling(warm().min_p(1.5)), "min-p of 1.5"),
        (base().sampling(warm().repetition_penalty(0.0)), "repetition penalty of 0"),
        (base().sampling(warm().presence_penalty(f32::NAN)), "presence penalty of NaN"),
        (base().sampling(warm().frequency_penalty(f32::INFINITY)), "frequency penalty of inf"),
        (base().logit_bias([(101, 1.0)]), "names token 101"),
        (base().logit_bias([(1, f32::INFINITY)]), "bias of inf"),
        (base().logprobs(usize::MAX), "1024 at most"),
        (base().score_prompt(21, 0), "starts at token 21"),
        (Request::new([]).score_prompt(0, 0), "no tokens"),
    ] {
        let error = session.submit(request).unwrap_err();
        assert!(error.kind() == ErrorKind::Usage && error.to_string().contains(words), "{error}");
        assert!(session.has_room());
    }
}
