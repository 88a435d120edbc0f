//! Sliding windows that have outgrown their pages: speculation and the prefix cache change no bit,
//! and a chat keeps its prefix.

use super::*;
use crate::KvType;

fn long() -> Options {
    resident().context(512)
}

fn plain(model: &Model, request: &Request, kv_type: KvType) -> Answer {
    let mut session = model.load(&long().kv_type(kv_type).speculation(false)).unwrap();
    batched(&mut session, std::slice::from_ref(request)).remove(0)
}

/// The first `kept` tokens of `request`, then others.
fn fork(request: &Request, kept: usize, seed: u32, length: u32) -> Request {
    let mut fork = greedy(seed, length);
    fork.prompt[..kept].copy_from_slice(&request.prompt[..kept]);
    assert_ne!(fork.prompt[kept], request.prompt[kept]);
    fork
}

/// Answers `request`, and returns how many of its tokens were not prefilled.
fn reused(session: &mut Session, model: &Model, request: &Request) -> usize {
    session.scheduler.reset();
    let answer = batched(session, std::slice::from_ref(request)).remove(0);
    assert!(answer == plain(model, request, KvType::F16));
    request.prompt.len() - session.scheduler.timing.prefill_tokens
}

#[test]
fn chains_and_trees_of_draft_tokens_change_no_bit_and_prefill_nothing_again() {
    let request = request(1, 400, Sampling::default().temperature(1.0).seed(1));
    for (name, kv_type) in [("gemma3", KvType::Q8_0), ("gpt-oss", KvType::F16)] {
        let model = model(name);
        let expected = plain(&model, &request, kv_type);
        let cases = [resident().cores(3), streamed().chips(2), streamed().staged(true)];
        for (case, options) in cases.into_iter().enumerate() {
            let options = options.context(512).kv_type(kv_type).draft(model.clone());
            let options = Options { caches_prefixes: false, ..options };
            let mut session = model.load(&options).unwrap();
            session.scheduler.proposer.cost_model.fix(0.01);
            let answers = batched(&mut session, std::slice::from_ref(&request));
            assert!(answers[0] == expected, "{name}, case {case}");
            let Timing { drafted_tokens, accepted_tokens, .. } = session.scheduler.timing;
            assert!(drafted_tokens > accepted_tokens, "{name}, case {case}: none was rejected");
            assert!(session.scheduler.timing.decode_steps < NEW_TOKENS);
        }
    }
}

#[test]
fn a_prompt_that_diverges_near_the_end_of_the_last_is_reused_after_a_long_answer() {
    let model = model("gemma3");
    let first = Request { max_tokens: 300, ..greedy(1, 200) };
    let mut session = load(&model, &long());
    batched(&mut session, std::slice::from_ref(&first));
    let second = fork(&first, 190, 2, 450);
    assert_eq!(reused(&mut session, &model, &second), 190);
    // That window has been overwritten, so the prompt is computed from its start.
    assert_eq!(reused(&mut session, &model, &fork(&second, 60, 3, 100)), 0);
}

#[test]
fn a_prefix_that_two_requests_have_shared_is_reused_from_any_slot() {
    let model = model("gemma3");
    let first = greedy(1, 470);
    let mut session = load(&model, &Options { sequences: 2, ..long() });
    batched(&mut session, std::slice::from_ref(&first));
    let found = [2, 3, 4].map(|seed| reused(&mut session, &model, &fork(&first, 70, seed, 470)));
    assert_eq!(found, [0, 70, 70]);
}

#[test]
fn a_short_shared_start_gives_way_to_a_long_one() {
    let model = model("gemma3");
    let first = greedy(1, 70);
    let mut session = load(&model, &long());
    batched(&mut session, std::slice::from_ref(&first));
    let second = fork(&first, 66, 2, 470);
    assert_eq!(reused(&mut session, &model, &second), 66);
    let found = [3, 4].map(|seed| reused(&mut session, &model, &fork(&second, 200, seed, 470)));
    assert!(found[0] < 100 && found[1] == 200, "{found:?}");
}

#[test]
fn a_system_prompt_outlasts_the_later_turns_of_a_conversation() {
    let turns = [(2, 130), (3, 260), (4, 400)];
    for (name, sequences) in [("gemma3", 1), ("gpt-oss", 2)] {
        let model = model(name);
        let mut session = load(&model, &Options { sequences, ..long() });
        let mut last = greedy(1, 100);
        // Each conversation has 100 tokens of the last one's, and a first message of 30.
        for seed in [0, 10] {
            last.prompt.truncate(100);
            for (turn, length) in turns {
                let kept = last.prompt.len();
                let mut next = greedy(seed + turn, length);
                next.prompt[..kept].copy_from_slice(&last.prompt);
                let found = reused(&mut session, &model, &next);
                assert!(found >= kept || (seed, turn) == (0, 2), "{name}: {found} of {kept}");
                last = next;
            }
        }
    }
}
