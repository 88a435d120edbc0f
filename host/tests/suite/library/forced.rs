//! Tokens that a processor forces share a pass, and are the tokens that masking would give.

use super::*;

/// An answer with fixed stretches, and gaps that the model fills.
pub struct Form {
    left: Vec<Option<u32>>,
    /// Whether it names its fixed tokens, or only masks the others.
    is_forcing: bool,
}

/// The tokens of [`Form::new`].
pub const LENGTH: usize = 27;

impl Form {
    /// Fixed stretches of 5, 12 and 6 tokens, with two gaps of 2.
    pub fn new(is_forcing: bool) -> Self {
        let fixed = |tokens: std::ops::Range<u32>| tokens.map(Some);
        let left = fixed(10..15).chain([None; 2]).chain(fixed(30..42)).chain([None; 2]);
        Self { left: left.chain(fixed(50..56)).collect(), is_forcing }
    }

    fn fixed(tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { left: tokens.into_iter().map(Some).chain([None]).collect(), is_forcing: true }
    }
}

impl LogitsProcessor for Form {
    fn process(&mut self, logits: &mut [f32]) -> Result<(), ProcessorError> {
        let others = (0..).zip(logits).filter(|(at, _)| self.left[0].is_some_and(|it| it != *at));
        others.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), ProcessorError> {
        assert_eq!(self.left.remove(0).unwrap_or(token), token);
        Ok(())
    }

    fn forced_tokens(&mut self) -> Vec<u32> {
        self.left.iter().map_while(|token| token.filter(|_| self.is_forcing)).collect()
    }

    fn is_finished(&self) -> bool {
        self.left.is_empty()
    }
}

fn filling(is_forcing: bool) -> Request {
    request(1, 99).sampling(warm().frequency_penalty(0.5)).processor(Form::new(is_forcing))
}

#[test]
fn only_the_gaps_take_a_step() {
    // With recurrent state, the prompt has a step to itself.
    for (name, expected_steps) in [("llama", 4), ("qwen3.5", 5)] {
        let model = model(name);
        let (masked, steps) = run(&mut model.load(&resident()).unwrap(), [filling(false)]);
        assert_eq!((masked[0].tokens.len(), steps), (LENGTH, LENGTH));
        for options in [resident(), streamed().speculation(false)] {
            let mut session = model.load(&options).unwrap();
            let (forced, steps) = run(&mut session, [filling(true)]);
            assert_eq!(forced[0].tokens, masked[0].tokens, "{model:?}");
            assert_eq!(forced[0].finish, Some(Finish::Processor));
            assert_eq!(session.counters().forced_tokens, LENGTH - 4);
            assert_eq!(session.counters().prefill_tokens, 20);
            assert_eq!(steps, expected_steps);
        }
    }
}

#[test]
fn forced_tokens_with_logprobs_share_the_rows_that_the_plan_has() {
    let model = model("llama");
    let expected = alone(&model, filling(false).logprobs(3));
    // With 16 rows: the prompt; then each stretch with the gap's first token; and its second.
    for (rows, expected_steps) in [(1, LENGTH), (16, 6)] {
        let mut session = model.load(&resident().scoring_rows(rows)).unwrap();
        let (outcomes, steps) = run(&mut session, [filling(true).logprobs(3)]);
        assert_eq!(outcomes[0].tokens, expected);
        assert_eq!(steps, expected_steps);
    }
}

#[test]
fn a_forced_token_has_logits_only_on_request() {
    let mut session = model("llama").load(&resident()).unwrap();
    let mut rows = |request| {
        let mut generation = session.generate_with(request).unwrap();
        let mut rows = Vec::new();
        while generation.next().transpose().unwrap().is_some() {
            rows.push(generation.logits().to_vec());
        }
        rows
    };
    let expected = rows(filling(false));
    assert_eq!(rows(filling(true).all_logits()), expected);
    let mut gaps = rows(filling(true));
    gaps.retain(|row| !row.is_empty());
    assert_eq!(gaps, [5, 6, 19, 20].map(|at| expected[at].clone()));
}

#[test]
fn a_forced_stretch_ends_where_any_answer_would() {
    let model = model("llama");
    let mut session = model.load(&resident().context(32).scoring_rows(8)).unwrap();
    for logprobs in [false, true] {
        for (request, tokens, finish) in [
            (request(1, 3), 3, Finish::MaxTokens),
            (request(1, 99), 12, Finish::ContextFull),
            (request(1, 99).stop_at(&[14]), 5, Finish::StopToken),
            (request(1, 99).logit_bias([(12, f32::NEG_INFINITY)]), 2, Finish::Failed),
            (request(1, 99).processor(Form::fixed([10, 12])), 1, Finish::Failed),
        ] {
            let request = if logprobs { request.logprobs(0) } else { request };
            let outcome = run_one(&mut session, request.processor(Form::fixed(10..60)));
            assert!(ids(&outcome.tokens).into_iter().eq((10..).take(tokens)), "{outcome:?}");
            assert_eq!(outcome.finish, Some(finish));
        }
        let request = if logprobs { request(1, 9).logprobs(0) } else { request(1, 9) };
        let outcome = run_one(&mut session, request.processor(Form::fixed([7, 8, 500])));
        assert_eq!(ids(&outcome.tokens), [7, 8]);
        assert!(outcome.error.unwrap().to_string().contains("forces token 500"));
    }
}

#[test]
fn a_long_stretch_comes_in_parts_and_spares_the_snapshot_of_the_prompt() {
    for (name, cached) in [("llama", 38), ("lfm2", 40 - 16)] {
        let mut session = model(name).load(&resident().context(512)).unwrap();
        let stretch = Form::fixed((0..300).map(|at| 3 + at % 90));
        let id = session.submit(Request::new(prompt(1, 40)).processor(stretch)).unwrap();
        let mut outcome = Outcome::default();
        assert!(!outcome.take(&mut session, id) && outcome.tokens.len() <= 256);
        while !outcome.take(&mut session, id) {
            session.step().unwrap();
        }
        assert_eq!(outcome.tokens.len(), 301);
        session.release(id).unwrap();
        let next_turn = [prompt(1, 38), vec![100; 5]].concat();
        assert_eq!(session.generate(&next_turn, warm()).unwrap().cached_tokens(), cached);
    }
}
