//! One answer, as an iterator over the scheduler's passes.

use super::Session;
use crate::error::Error;
use crate::scheduler::{Finish, Request, SequenceSlot, Timing};

/// An iterator over the tokens of one answer.
///
/// It ends after its first error, and [`finish`](Self::finish) says why it ended. Dropping it early
/// leaves the session ready for another prompt.
#[derive(Debug)]
#[must_use = "nothing runs until a token is asked for"]
pub struct Generation<'s> {
    session: &'s mut Session,
    slot: SequenceSlot,
    has_logits: bool,
    finish: Option<Finish>,
}

impl<'s> Generation<'s> {
    pub(crate) fn new(session: &'s mut Session, request: Request) -> Result<Self, Error> {
        session.scheduler.reset();
        let slot = session.scheduler.admit(&session.engine, request)?;
        Ok(Self { session, slot, has_logits: false, finish: None })
    }

    /// Ends the answer at these tokens, in place of the model's own. With none it goes on until the
    /// context is full.
    pub fn stop_at(self, stop_tokens: &[u32]) -> Self {
        self.session.scheduler.stop_at(self.slot, stop_tokens);
        self
    }

    /// The logits from which the last token was chosen; none before the first.
    pub fn logits(&self) -> &[f32] {
        if self.has_logits { self.session.scheduler.logits() } else { &[] }
    }

    /// Why there are no more tokens, once the iterator has ended.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    pub(crate) fn timing(&self) -> Timing {
        self.session.scheduler.timing
    }

    /// The prompt's tokens that are still to be computed, before the first token is asked for.
    pub(crate) fn prompt_left(&self) -> usize {
        self.session.scheduler.prompt_left(&self.session.engine, self.slot)
    }

    /// One pass over the weights.
    pub(crate) fn advance(&mut self) -> Result<(), Error> {
        self.session.scheduler.step(&mut self.session.engine)
    }

    fn next_token(&mut self) -> Result<Result<u32, Finish>, Error> {
        loop {
            let Session { engine, scheduler, .. } = &mut *self.session;
            let token = scheduler.next_token(engine, self.slot)?;
            match token.map(Ok).or(scheduler.finish(self.slot).map(Err)) {
                Some(outcome) => return Ok(outcome),
                None => self.advance()?,
            }
        }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.finish.is_some() {
            return None;
        }
        let outcome = self.next_token();
        self.has_logits |= outcome.is_ok();
        self.finish = outcome.as_ref().map_or(Some(Finish::Failed), |token| token.err());
        outcome.map(Result::ok).transpose()
    }
}
