//! Speculation, batching and the prefix cache must give the bits of a plain run, in fewer steps.

mod mtp;
mod processors;
mod trees;
mod windows;

use std::cell::Cell;
use std::path::Path;

use super::*;
use crate::{ExecutionResidency, Model, Options, Sampling, Session};

/// Attention alone, and beside each kind of recurrent state.
const FAMILIES: [&str; 5] = ["llama", "lfm2", "qwen3.5", "qwen4-exp", "deepseek-v4"];
const NEW_TOKENS: usize = 40;

thread_local! {
    /// The tokens that were found in a sequence by comparing them.
    pub(super) static COMPARED_TOKENS: Cell<usize> = const { Cell::new(0) };
}

/// Each token, with the bits of the logits that it was drawn from.
type Answer = Vec<(u32, Vec<u32>)>;

/// These tests' requests have no processors, which cannot be cloned.
impl Clone for Request {
    fn clone(&self) -> Self {
        assert!(self.processors.is_empty());
        Self {
            prompt: self.prompt.clone(),
            stop_tokens: self.stop_tokens.clone(),
            logit_bias: self.logit_bias.clone(),
            processors: Vec::new(),
            ..*self
        }
    }
}

fn model(name: &str) -> Model {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models");
    Model::open(fixtures.join(name).join("model.safetensors")).unwrap()
}

fn resident() -> Options {
    Options::default().memory(64 << 20).cores(1).context(256)
}

/// Too little room for the weights, and for most of the KV cache.
fn spilling() -> Options {
    resident().hbm(0).sram(320 << 10).host_cache(0).residency(ExecutionResidency::DenseDiskStream)
}

fn streamed() -> Options {
    resident().residency(ExecutionResidency::LayerwiseHost)
}

fn request(seed: u32, length: u32, sampling: Sampling) -> Request {
    let prompt: Vec<_> = (0..length).map(|at| (seed * 31 + at % 7 * 13) % 101).collect();
    Request::new(prompt).sampling(sampling).stop_at(&[]).max_tokens(NEW_TOKENS)
}

fn greedy(seed: u32, length: u32) -> Request {
    request(seed, length, Sampling::default())
}

/// Admits one waiting request before each step.
fn batched(session: &mut Session, requests: &[Request]) -> Vec<Answer> {
    let Session { engine, scheduler, .. } = session;
    let mut answers = vec![Answer::new(); requests.len()];
    let mut live = Vec::new();
    let mut waiting = requests.iter().cloned().enumerate().peekable();
    while waiting.peek().is_some() || !live.is_empty() {
        if let Some((index, request)) = waiting.next_if(|_| scheduler.has_room()) {
            live.push((index, scheduler.admit(engine, request).unwrap()));
        }
        scheduler.step(engine).unwrap();
        live.retain(|&(index, slot)| {
            while let Some(token) = scheduler.next_token(engine, slot).unwrap() {
                answers[index].push((token, bytemuck::cast_slice(scheduler.logits()).to_vec()));
            }
            scheduler.finish(slot).inspect(|_| scheduler.release(slot)).is_none()
        });
    }
    answers
}

fn alone(model: &Model, requests: &[Request]) -> Vec<Answer> {
    let plain = |request: &Request| {
        let mut session = model.load(&resident().speculation(false)).unwrap();
        let answer = batched(&mut session, std::slice::from_ref(request)).remove(0);
        assert_eq!((answer.len(), session.scheduler.timing.decode_steps), (NEW_TOKENS, 39));
        answer
    };
    requests.iter().map(plain).collect()
}

/// Makes rows look free, so that what is drafted does not depend on the clock.
fn load(model: &Model, options: &Options) -> Session {
    let mut session = model.load(options).unwrap();
    session.scheduler.proposer.cost_model.fix(0.05);
    session
}

#[test]
fn draft_tokens_accepted_or_rejected_change_no_bit() {
    let warm = Sampling::default().temperature(0.3).seed(5);
    let requests = [greedy(1, 30), request(2, 9, warm)];
    for (name, draft) in [
        ("llama", "qwen2"),
        ("qwen4-exp", "qwen4-exp-text"),
        ("lfm2", "lfm2-biased"),
        ("qwen3-next", "granite-moe"),
        ("deepseek-v4", "llama"),
        ("glm-moe-dsa", "deepseek-v32"),
    ] {
        let model = model(name);
        let expected = alone(&model, &requests);
        let cases = [
            streamed(),
            streamed().draft(model.clone()).chips(2),
            resident().draft(self::model(draft)),
            Options { sequences: 2, ..resident().draft(model.clone()) },
        ];
        for (case, options) in cases.iter().enumerate() {
            let mut session = load(&model, options);
            assert!(batched(&mut session, &requests) == expected, "{name}, case {case}");
            let Timing { drafted_tokens, accepted_tokens, .. } = session.scheduler.timing;
            assert!(drafted_tokens > accepted_tokens, "{name}, case {case}: none was rejected");
        }
    }
}

#[test]
fn a_step_compares_only_the_tokens_that_are_new() {
    let model = model("llama");
    let mut session = load(&model, &resident().chunk(16).draft(model.clone()));
    let before = COMPARED_TOKENS.get();
    batched(&mut session, &[greedy(1, 200)]);
    let compared = COMPARED_TOKENS.get() - before;
    // Each of the two models, with the draft tokens of every level of a chain.
    assert!((200..2 * 240 + 8 * NEW_TOKENS).contains(&compared), "{compared}");
}

#[test]
fn a_perfect_draft_model_saves_most_steps() {
    for model in FAMILIES.map(model) {
        let mut session = load(&model, &resident().draft(model.clone()));
        batched(&mut session, &[greedy(3, 5)]);
        let Timing { decode_steps, accepted_tokens, .. } = session.scheduler.timing;
        assert_eq!(decode_steps + accepted_tokens, NEW_TOKENS - 1);
        assert!(decode_steps <= NEW_TOKENS / 3, "{model:?} took {decode_steps} steps");
    }
}

#[test]
fn requests_that_join_and_leave_give_the_bits_that_they_give_alone() {
    let requests = [greedy(1, 70), greedy(2, 1), greedy(1, 45), greedy(4, 33), greedy(1, 70)];
    for model in FAMILIES.map(model) {
        let expected = alone(&model, &requests);
        for (spills, options) in [(false, resident().chunk(16)), (true, spilling())] {
            let mut session = load(&model, &Options { sequences: 3, ..options });
            assert!(batched(&mut session, &requests) == expected, "{model:?}, spills: {spills}");
            let totals = session.engine.totals();
            assert_eq!(totals.disk.spilled_bytes > 0, spills);
            assert!(spills || totals.steps < 3 * NEW_TOKENS as u64, "{} steps", totals.steps);
        }
    }
}

#[test]
fn a_preempted_request_keeps_its_bits_when_others_take_its_slot() {
    let requests = [request(1, 9, Sampling::default().temperature(1.0).seed(5)), greedy(2, 30)];
    for model in FAMILIES.map(model) {
        let expected = alone(&model, &requests);
        let mut session = load(&model, &resident().draft(model.clone()));
        let mut slot = session.scheduler.admit(&session.engine, requests[0].clone()).unwrap();
        let mut answer = Answer::new();
        for step in 0.. {
            let Session { engine, scheduler, .. } = &mut session;
            scheduler.step(engine).unwrap();
            while let Some(token) = scheduler.next_token(engine, slot).unwrap() {
                answer.push((token, bytemuck::cast_slice(scheduler.logits()).to_vec()));
            }
            if scheduler.finish(slot).is_some() {
                assert!(step > 1);
                break;
            }
            let preempted = scheduler.preempt(slot);
            if step == 1 {
                assert!(batched(&mut session, &requests[1..]) == expected[1..], "{model:?}");
            }
            slot = session.scheduler.resume(&session.engine, preempted);
        }
        assert!(answer == expected[0], "{model:?}");
    }
}

#[test]
fn a_cached_prefix_is_not_computed_again() {
    let first = greedy(1, 60);
    let mut second = first.clone();
    second.prompt[55] += 1;
    for (name, computed) in [("llama", 5), ("lfm2", 16)] {
        let model = model(name);
        let mut session = load(&model, &Options { sequences: 2, ..streamed() });
        batched(&mut session, std::slice::from_ref(&first));
        session.scheduler.reset();
        let second = std::slice::from_ref(&second);
        assert!(batched(&mut session, second) == alone(&model, second), "{name}");
        assert_eq!(session.scheduler.timing.prefill_tokens, computed);
    }
}

#[test]
fn a_plain_run_has_no_outputs_for_draft_tokens() {
    for options in [streamed().speculation(false), resident()] {
        let session = model("lfm2").load(&options).unwrap();
        let outputs = session.engine.planned().plan.max_outputs();
        assert_eq!(outputs, 1);
    }
}

#[test]
fn a_prompt_that_is_prefilled_chunk_by_chunk_gives_the_same_bits() {
    let request = greedy(1, 48);
    // These two just fit in SRAM, for which their plans take a shorter chunk.
    let keeps_chunk = |name: &&str| !matches!(*name, "qwen4-exp" | "deepseek-v4");
    for model in FAMILIES.into_iter().filter(keeps_chunk).map(model) {
        let expected = alone(&model, std::slice::from_ref(&request)).remove(0);
        let mut session = model.load(&resident().chunk(16)).unwrap();
        session.warm_up().unwrap();
        let generation = session.generate(&request.prompt, request.sampling).unwrap();
        let mut generation = generation.stop_at(&[]);
        assert_eq!(generation.cached_tokens(), 0);
        for left in [48, 32, 16] {
            assert_eq!(generation.prefill_tokens_left(), left);
            generation.prefill_chunk().unwrap();
        }
        for (token, bits) in &expected {
            // With no prompt left, it does nothing.
            generation.prefill_chunk().unwrap();
            assert_eq!(generation.prefill_tokens_left(), 0);
            assert_eq!(generation.next().unwrap().unwrap(), *token);
            assert!(bytemuck::cast_slice::<_, u32>(generation.logits()) == bits, "{model:?}");
        }
        assert_eq!(session.engine.totals().steps, 1 + 3 + 39);
    }
}

#[test]
fn a_generation_reports_the_prefix_that_it_reuses() {
    let mut session = model("llama").load(&resident()).unwrap();
    assert_eq!(session.memory(), 64 << 20);
    session.generate(&[1, 2, 3, 4], Sampling::default()).unwrap().next().unwrap().unwrap();
    let generation = session.generate(&[1, 2, 3, 9, 9], Sampling::default()).unwrap();
    assert_eq!([generation.cached_tokens(), generation.prefill_tokens_left()], [3, 2]);
}
