//! Requests that share a session: pauses, restarts, tokens that are not taken, and misuse.

use forebay::ErrorKind;

use super::forced::Form;
use super::*;

/// One with everything that has a state, and one that is only penalised.
fn requests() -> [Request; 2] {
    let sampling = warm().repetition_penalty(1.2).repetition_window(8).frequency_penalty(0.3);
    [
        request(1, 99).sampling(sampling).score_prompt(0, 2).processor(Form::new(true)),
        request(2, 12).sampling(sampling).logprobs(1),
    ]
}

#[test]
fn pauses_restarts_and_untaken_tokens_change_nothing() {
    for model in ["llama", "lfm2"].map(model) {
        let expected = requests().map(|request| alone(&model, request));
        let mut session = model.load(&resident().sequences(2).scoring_rows(6)).unwrap();
        let ids = requests().map(|request| session.submit(request).unwrap());
        let mut outcomes = [Outcome::default(), Outcome::default()];
        for step in 0..99 {
            session.step().unwrap();
            // Each of these comes between a step and the taking of its last results.
            outcomes[0].tokens.extend(session.next_token(ids[0]).unwrap());
            match step {
                0 | 9 => session = session.restart().unwrap(),
                1 | 8 => continue,
                2 | 10 => {
                    session.pause(ids[0]).unwrap();
                    assert!(session.has_room() && session.next_token(ids[0]).unwrap().is_none());
                    let other = session.submit(request(3, 1)).unwrap();
                    session.step().unwrap();
                    session.release(other).unwrap();
                    session.resume(ids[0]).unwrap();
                }
                _ => {}
            }
            if [0, 1].map(|at| outcomes[at].take(&mut session, ids[at])) == [true; 2] {
                assert!(step > 10);
                break;
            }
        }
        assert_eq!(outcomes.map(|outcome| outcome.tokens), expected, "{model:?}");
        assert_eq!(session.answer(ids[1]).unwrap(), super::ids(&expected[1]));
    }
}

#[test]
fn requests_share_steps() {
    let model = model("llama");
    let requests = || (0..3).map(|seed| request(seed, 10).sampling(warm().min_p(0.2)));
    let (outcomes, steps) = run(&mut model.load(&resident().sequences(3)).unwrap(), requests());
    assert!(outcomes.into_iter().map(|it| it.tokens).eq(requests().map(|it| alone(&model, it))));
    assert_eq!(steps, 10);
}

#[track_caller]
fn assert_usage<T>(result: Result<T, Error>, words: &str) {
    let error = result.err().unwrap();
    assert!(error.kind() == ErrorKind::Usage && error.to_string().contains(words), "{error}");
}

#[test]
fn a_stale_or_foreign_id_is_an_error() {
    let model = model("llama");
    let mut other = model.load(&resident()).unwrap();
    let foreign = other.submit(request(1, 1)).unwrap();
    let mut session = model.load(&resident()).unwrap();
    let stale = session.submit(request(1, 1)).unwrap();
    session.release(stale).unwrap();
    // It has the stale one's sequence.
    let live = session.submit(request(1, 1)).unwrap();
    for id in [stale, foreign] {
        let words = "no such request";
        assert_usage(session.next_token(id), words);
        assert_usage(session.finish(id), words);
        assert_usage(session.answer(id), words);
        assert_usage(session.cached_tokens(id), words);
        assert_usage(session.pause(id), words);
        assert_usage(session.resume(id), words);
        assert_usage(session.release(id), words);
    }
    session.step().unwrap();
    assert!(session.next_token(live).unwrap().is_some());
}

#[test]
fn a_full_session_refuses_more_and_loses_nothing() {
    let model = model("llama");
    let mut session = model.load(&resident()).unwrap();
    // A generation that is dropped early holds no sequence, and takes no step.
    session.generate(&[1, 2], warm()).unwrap().next().unwrap().unwrap();
    session.step().unwrap();
    assert_eq!(session.counters().decode_steps, 0);

    let first = session.submit(request(1, 2)).unwrap();
    assert_usage(session.submit(request(2, 2)), "every sequence");
    (0..2).for_each(|_| session.pause(first).unwrap());
    assert_usage(session.generate(&[1], warm()), "submitted requests");
    assert_usage(session.warm_up(), "submitted requests");
    let second = session.submit(request(2, 2)).unwrap();
    assert_usage(session.resume(first), "every sequence");
    session.release(second).unwrap();
    (0..2).for_each(|_| session.resume(first).unwrap());

    let mut outcome = Outcome::default();
    while !outcome.take(&mut session, first) {
        session.step().unwrap();
    }
    assert_eq!(outcome.tokens, alone(&model, request(1, 2)));
    assert!(!session.evict_cached_prefix(0), "a request holds it");
    session.release(first).unwrap();
    assert!(session.evict_cached_prefix(0) && !session.evict_cached_prefix(0));
}

#[test]
fn options_without_a_meaning_are_refused() {
    let model = model("llama");
    for count in [0, u32::MAX] {
        assert_usage(model.load(&resident().sequences(count)), "number of sequences");
        assert_usage(model.load(&resident().scoring_rows(count)), "scoring rows");
    }
    let error = model.load(&resident().reserve(1 << 30)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DoesNotFit, "{error}");
    assert!(model.load(&resident().reserve(u64::MAX)).is_err());
}

#[test]
fn sessions_and_requests_can_change_threads() {
    let mut session = model("llama").load(&resident()).unwrap();
    let [request, _] = requests();
    let outcome = std::thread::spawn(move || run_one(&mut session, request)).join().unwrap();
    assert_eq!(outcome.tokens.len(), 19 + super::forced::LENGTH);
}
