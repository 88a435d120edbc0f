//! What a caller asks of the scheduler, what makes that valid, and how it can end.

use forebay_driver::engine::EngineError;

use crate::error::Error;
use crate::sampler::Sampling;

/// Why a [`Generation`](crate::Generation) ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose a token that ends an answer. That token is not given out.
    StopToken,
    /// The prompt and the answer fill the context.
    ContextFull,
    /// The answer has as many tokens as were asked for.
    MaxTokens,
    /// The last item was an error.
    Failed,
}

/// One answer to be made.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    pub stop_tokens: Vec<u32>,
    pub max_tokens: usize,
}

/// What a model takes of a job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ModelLimits {
    pub context: usize,
    pub vocabulary: usize,
}

impl Request {
    pub fn check(&self, ModelLimits { context, vocabulary }: ModelLimits) -> Result<(), Error> {
        self.sampling.check()?;
        if self.prompt.len() > context {
            let (tokens, context) = (self.prompt.len(), context as u32);
            return Err(EngineError::ContextFull { tokens, context }.into());
        }
        if let Some(&token) = self.prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(EngineError::UnknownToken { token, last: vocabulary as u32 - 1 }.into());
        }
        if self.prompt.is_empty() {
            return Err(Error::usage(
                "the prompt has no tokens\ngive the model something to go on from",
            ));
        }
        Ok(())
    }
}
