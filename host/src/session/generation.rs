//! One request, as an iterator that steps the scheduler.

use std::fmt;

use forebay_driver::engine::Engine;

use crate::error::Error;
use crate::sampler::{Token, TokenKind};
use crate::scheduler::{Finish, Request, Scheduler, SequenceSlot};

/// An iterator over the tokens of one answer.
///
/// It ends after its first error, and [`finish`](Self::finish) says why it ended. Dropping it early
/// leaves the session ready for another prompt.
#[must_use = "nothing runs until a token is asked for"]
pub struct Generation<'s> {
    engine: &'s mut Engine,
    scheduler: &'s mut Scheduler,
    slot: SequenceSlot,
    has_logits: bool,
    finish: Option<Finish>,
}

impl<'s> Generation<'s> {
    pub(super) fn new(
        engine: &'s mut Engine,
        scheduler: &'s mut Scheduler,
        request: Request,
    ) -> Result<Self, Error> {
        scheduler.reset();
        let slot = scheduler.admit(engine, request)?;
        Ok(Self { engine, scheduler, slot, has_logits: false, finish: None })
    }

    /// Ends the answer at these tokens, in place of the model's own. With none it goes on until the
    /// context is full.
    pub fn stop_at(self, stop_tokens: &[u32]) -> Self {
        self.scheduler.stop_at(self.slot, stop_tokens);
        self
    }

    /// The model's own logits for the last token, before any bias, penalty or processor. There are
    /// none before the first, and none for a forced token without [`Request::all_logits`].
    pub fn logits(&self) -> &[f32] {
        if self.has_logits { self.scheduler.logits() } else { &[] }
    }

    /// Why there are no more tokens, once the iterator has ended.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// The prompt's tokens that come from the prefix cache, and are not computed again. Those
    /// from the [disk](crate::Options::prefix_cache) count once prefill has begun.
    pub fn cached_tokens(&self) -> usize {
        self.scheduler.cached_tokens(self.slot)
    }

    /// The prompt's tokens that are still to be computed.
    pub fn prefill_tokens_left(&self) -> usize {
        self.scheduler.prefill_tokens_left(self.engine, self.slot)
    }

    /// Computes the next [chunk](crate::Options::chunk) of the prompt, if any is left.
    ///
    /// Asking for the first token computes them all. This is for a caller that shows progress, or
    /// may cancel a long prompt.
    pub fn prefill_chunk(&mut self) -> Result<(), Error> {
        if self.prefill_tokens_left() == 0 {
            return Ok(());
        }
        self.scheduler.step(self.engine)
    }

    /// Under which the scheduler keeps the request, until the next is submitted.
    #[cfg(feature = "cli")]
    pub(crate) fn slot(&self) -> SequenceSlot {
        self.slot
    }

    /// As [`next`](Self::next), with logprobs. It also gives the prompt's tokens that are scored,
    /// and the stop token.
    pub fn next_token(&mut self) -> Option<Result<Token, Error>> {
        if self.finish.is_some() {
            return None;
        }
        let outcome = self.step_to_token();
        match outcome {
            Ok(Some(_)) => self.has_logits = true,
            Ok(None) => self.finish = self.scheduler.finish(self.slot),
            Err(_) => self.finish = Some(Finish::Failed),
        }
        outcome.transpose()
    }

    fn step_to_token(&mut self) -> Result<Option<Token>, Error> {
        loop {
            let token = self.scheduler.take(self.engine, self.slot)?;
            if token.is_some() || self.scheduler.finish(self.slot).is_some() {
                return Ok(token);
            }
            self.scheduler.step(self.engine)?;
        }
    }
}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation").field("finish", &self.finish).finish_non_exhaustive()
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.next_token()? {
                Ok(Token { id, kind: TokenKind::Answer, .. }) => return Some(Ok(id)),
                Ok(_) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
