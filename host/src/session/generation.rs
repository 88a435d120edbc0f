//! One answer: the prompt in chunks, then a step for each token.

use std::time::{Duration, Instant};

use super::Session;
use crate::engine::{EngineError, Feed, Totals};
use crate::error::Error;
use crate::sampler::{Sampler, Sampling};

/// Why a [`Generation`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose a token that ends an answer. That token is not given out.
    StopToken,
    /// The prompt and the answer fill the context.
    ContextFull,
    /// The last item was an error.
    Failed,
}

/// What a generation has taken so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    /// The prompt's tokens that had to be computed.
    pub prefill_tokens: usize,
    pub prefill: Duration,
    /// The tokens after the first.
    pub decode_tokens: usize,
    pub decode: Duration,
    /// The engine's totals when the prompt was done.
    pub after_prefill: Totals,
}

/// An iterator over the tokens of one answer.
#[derive(Debug)]
#[must_use = "nothing runs until a token is asked for"]
pub struct Generation<'s> {
    session: &'s mut Session,
    sampler: Sampler,
    stop_tokens: Vec<u32>,
    /// The prompt, then the answer. The engine holds a start of this.
    tokens: Vec<u32>,
    prompt_length: usize,
    logits: Vec<f32>,
    finish: Option<Finish>,
    timing: Timing,
}

impl<'s> Generation<'s> {
    pub(super) fn new(
        session: &'s mut Session,
        prompt: &[u32],
        sampling: Sampling,
    ) -> Result<Self, Error> {
        sampling.check()?;
        let (context, vocabulary) =
            (session.engine.planned().context, session.model.vocabulary_size());
        if prompt.len() > context as usize {
            return Err(EngineError::ContextFull { tokens: prompt.len(), context }.into());
        }
        if let Some(&token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(EngineError::UnknownToken { token, last: vocabulary as u32 - 1 }.into());
        }
        // The last token is always computed, for its logits.
        let Some((_, reusable)) = prompt.split_last() else {
            return Err(Error::usage(
                "the prompt has no tokens\ngive the model something to go on from",
            ));
        };
        let held = session.engine.tokens(session.sequence);
        let shared = held.iter().zip(reusable).take_while(|(held, new)| held == new).count();
        session.engine.cut_back(session.sequence, shared);
        Ok(Self {
            sampler: Sampler::new(sampling),
            stop_tokens: session.model.description().stop_tokens.clone(),
            tokens: prompt.to_vec(),
            prompt_length: prompt.len(),
            logits: Vec::new(),
            finish: None,
            timing: Timing::default(),
            session,
        })
    }

    /// Ends the answer at these tokens, in place of the model's own. With none it goes on until the
    /// context is full.
    pub fn stop_at(self, stop_tokens: &[u32]) -> Self {
        Self { stop_tokens: stop_tokens.to_vec(), ..self }
    }

    /// The logits from which the last token was chosen; none before the first.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// Why there are no more tokens, once the iterator has ended.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    pub(crate) fn timing(&self) -> Timing {
        self.timing
    }

    /// The prompt's tokens that are still to be computed.
    pub(crate) fn prompt_left(&self) -> usize {
        self.prompt_length.saturating_sub(self.held())
    }

    /// One pass over the weights, for the next chunk of what the engine has not seen.
    pub(crate) fn advance(&mut self) -> Result<(), Error> {
        let (started, is_prompt, unseen) =
            (Instant::now(), self.prompt_left() > 0, &self.tokens[self.held()..]);
        let Session { engine, sequence, model, .. } = &mut *self.session;
        // Chunks of equal length, since a short last one would cost a whole pass for little.
        let passes = unseen.len().div_ceil(engine.planned().chunk as usize);
        let tokens = &unseen[..unseen.len().div_ceil(passes)];
        engine.step(&[Feed { sequence: *sequence, tokens, outputs: usize::from(passes == 1) }])?;
        if passes == 1 {
            self.logits.resize(model.vocabulary_size(), 0.0);
            engine.read_result(0, &mut self.logits);
        }
        if is_prompt {
            self.timing.prefill_tokens += tokens.len();
            self.timing.prefill += started.elapsed();
            self.timing.after_prefill = engine.totals();
        }
        Ok(())
    }

    fn held(&self) -> usize {
        self.session.engine.tokens(self.session.sequence).len()
    }

    fn next_token(&mut self) -> Result<Result<u32, Finish>, Error> {
        // A prompt that fills the context still yields the one token that follows from it.
        let is_decoding = self.tokens.len() > self.prompt_length;
        if is_decoding && self.tokens.len() >= self.session.context() {
            return Ok(Err(Finish::ContextFull));
        }
        let started = Instant::now();
        while self.held() < self.tokens.len() {
            self.advance()?;
        }
        let token = self.sampler.sample(&self.logits)?;
        if is_decoding {
            self.timing.decode_tokens += 1;
            self.timing.decode += started.elapsed();
        }
        self.tokens.push(token);
        Ok(if self.stop_tokens.contains(&token) { Err(Finish::StopToken) } else { Ok(token) })
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.finish.is_some() {
            return None;
        }
        let outcome = self.next_token();
        self.finish = outcome.as_ref().map_or(Some(Finish::Failed), |token| token.err());
        outcome.map(Result::ok).transpose()
    }
}
