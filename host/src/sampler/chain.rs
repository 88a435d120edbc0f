//! One request's chain of logit processors: the logit bias, the penalties, the caller's own
//! processors, and then the draw.
//!
//! A forced token is a draw with every other token masked. Taking it without logits leaves the
//! generator in the same state, so the tokens after it do not depend on how it was taken.

use std::collections::VecDeque;

use super::penalties::Penalties;
use super::{Candidates, LogitsProcessor, SampleError, Sampler, Sampling};
use crate::error::{Cause, Error};

#[derive(Debug)]
pub(crate) struct Chain {
    bias: Vec<(u32, f32)>,
    penalties: Option<Penalties>,
    processors: Vec<Box<dyn LogitsProcessor>>,
    sampler: Sampler,
    /// The tokens that must come next. `None` until the processors have been asked.
    forced: Option<VecDeque<u32>>,
}

impl Chain {
    pub fn new(
        sampling: Sampling,
        prompt: &[u32],
        bias: Vec<(u32, f32)>,
        processors: Vec<Box<dyn LogitsProcessor>>,
    ) -> Self {
        let penalties = Penalties::new(&sampling, prompt);
        Self { bias, penalties, processors, sampler: Sampler::new(sampling), forced: None }
    }

    /// Whether [`draw`](Self::draw) may change the logits.
    pub fn edits_logits(&self) -> bool {
        !self.bias.is_empty() || self.penalties.is_some() || self.has_processors()
    }

    pub fn has_processors(&self) -> bool {
        !self.processors.is_empty()
    }

    pub fn is_finished(&self) -> bool {
        self.processors.iter().any(|processor| processor.is_finished())
    }

    /// The tokens that must come next, by the first processor that names any.
    pub fn forced_tokens(&mut self) -> &VecDeque<u32> {
        self.forced.get_or_insert_with(|| {
            let mut named = self.processors.iter_mut().map(|processor| processor.forced_tokens());
            named.find(|tokens| !tokens.is_empty()).unwrap_or_default().into()
        })
    }

    /// How many of these draft tokens no processor forbids.
    pub fn allowed_tokens(&mut self, draft: &[u32]) -> usize {
        let allowed = self.processors.iter_mut().map(|processor| processor.allowed_tokens(draft));
        allowed.fold(draft.len(), usize::min)
    }

    /// The next token, if it is forced and needs no logits. A second processor might mask it, and
    /// so must see them.
    pub fn take_forced(&mut self, vocabulary: usize) -> Option<u32> {
        if self.processors.len() != 1 {
            return None;
        }
        let token = *self.forced_tokens().front()?;
        // A draw reports these.
        if token as usize >= vocabulary || self.bias.contains(&(token, f32::NEG_INFINITY)) {
            return None;
        }
        self.sampler.skip_draw();
        Some(token)
    }

    /// Chooses the next token from the model's `logits`, which are finite.
    pub fn draw(&mut self, logits: &mut [f32], candidates: &mut Candidates) -> Result<u32, Error> {
        self.bias.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
        self.penalties.iter().for_each(|penalties| penalties.apply(logits));
        let forced = self.forced_tokens().front().copied();
        for processor in &mut self.processors {
            processor.process(logits).map_err(Cause::Processor)?;
        }
        if let Some(token) = forced {
            let logit = *logits.get(token as usize).ok_or(SampleError::UnknownForced(token))?;
            logits.fill(f32::NEG_INFINITY);
            logits[token as usize] = logit;
        }
        self.sampler.sample(logits, candidates).map_err(|error| match error {
            SampleError::NotFinite if logits.iter().all(|&logit| logit == f32::NEG_INFINITY) => {
                SampleError::AllMasked.into()
            }
            SampleError::NotFinite => SampleError::EditedNotFinite.into(),
            error => error.into(),
        })
    }

    /// Moves on past `token`, which follows `earlier`.
    pub fn accept(&mut self, earlier: &[u32], token: u32) -> Result<(), Error> {
        self.penalties.iter_mut().for_each(|penalties| penalties.accept(earlier, token));
        self.forced.take_if(|forced| {
            forced.pop_front();
            forced.is_empty()
        });
        let accepted = self.processors.iter_mut().try_for_each(|it| it.accept(token));
        Ok(accepted.map_err(Cause::Processor)?)
    }
}
