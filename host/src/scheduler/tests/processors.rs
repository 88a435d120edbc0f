//! Logit processors under speculation, with a cost model that does not read the clock.

use super::*;
use crate::{LogitsProcessor, ProcessorError};

/// Allows only even tokens, and after every fifth forces three.
#[derive(Default)]
struct Even {
    accepted: usize,
    checks_drafts: bool,
}

impl LogitsProcessor for Even {
    fn process(&mut self, logits: &mut [f32]) -> Result<(), ProcessorError> {
        logits.iter_mut().skip(1).step_by(2).for_each(|logit| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<(), ProcessorError> {
        self.accepted += 1;
        Ok(())
    }

    fn forced_tokens(&mut self) -> Vec<u32> {
        if self.accepted % 8 == 5 { vec![4, 6, 8] } else { Vec::new() }
    }

    fn allowed_tokens(&mut self, draft: &[u32]) -> usize {
        draft.iter().take_while(|&token| token % 2 == 0 || !self.checks_drafts).count()
    }
}

fn answer(session: &mut Session, request: Request) -> Vec<crate::Token> {
    let mut generation = session.generate_with(request).unwrap();
    std::iter::from_fn(|| generation.next_token()).map(Result::unwrap).collect()
}

#[test]
fn speculation_changes_no_token_of_a_whole_chain() {
    let sampling = Sampling::default().temperature(0.2).seed(5).min_p(0.1);
    let sampling = sampling.repetition_penalty(1.05).repetition_window(9).presence_penalty(0.05);
    let steered = |has_logprobs: bool| {
        let request = request(1, 30, sampling).logit_bias([(8, 0.5)]).processor(Even::default());
        if has_logprobs { request.logprobs(2) } else { request }
    };
    for model in ["llama", "lfm2"].map(model) {
        for has_logprobs in [false, true] {
            let expected = answer(&mut model.load(&resident()).unwrap(), steered(has_logprobs));
            for options in [streamed(), streamed().draft(model.clone())] {
                let mut session = load(&model, &options);
                assert_eq!(answer(&mut session, steered(has_logprobs)), expected, "{model:?}");
                let Counters { drafted_tokens, accepted_tokens, .. } = session.counters();
                assert!(drafted_tokens > accepted_tokens, "{model:?}: none was rejected");
                assert!(options.draft.is_none() || accepted_tokens > 0, "{model:?}");
            }
        }
    }
}

#[test]
fn draft_tokens_that_a_processor_forbids_get_no_row() {
    let model = model("llama");
    let [unchecked, checked] = [false, true].map(|checks_drafts| {
        let mut session = load(&model, &streamed().draft(model.clone()));
        let processor = Even { accepted: 0, checks_drafts };
        (answer(&mut session, greedy(1, 30).processor(processor)), session.counters())
    });
    assert_eq!(checked.0, unchecked.0);
    assert_eq!(checked.1.decode_steps, unchecked.1.decode_steps);
    assert!(checked.1.drafted_tokens < unchecked.1.drafted_tokens, "{:?}", checked.1);
}
