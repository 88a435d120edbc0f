//! A generation request, its validation, and its finish reason.

use forebay_driver::engine::EngineError;

use crate::error::Error;
use crate::sampler::Sampling;

/// Why a [`Generation`](crate::Generation) ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose a stop token (EOS). That token is not yielded.
    StopToken,
    /// The prompt and the answer fill the context.
    ContextFull,
    /// The answer has as many tokens as were asked for.
    MaxTokens,
    /// The last item was an error.
    Failed,
}

/// One prompt, and how to generate its answer.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    pub stop_tokens: Vec<u32>,
    pub max_tokens: usize,
}

/// What a model accepts: the tokens in a sequence, and the size of its vocabulary.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ModelLimits {
    pub context: usize,
    pub vocabulary: usize,
}

impl Request {
    pub fn check(&self, ModelLimits { context, vocabulary }: ModelLimits) -> Result<(), Error> {
        self.sampling.check()?;
        if self.prompt.len() > context {
            let tokens = self.prompt.len();
            return Err(EngineError::ContextFull { tokens, context: context as u32 }.into());
        }
        if let Some(&token) = self.prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(EngineError::UnknownToken { token, last: vocabulary as u32 - 1 }.into());
        }
        if self.prompt.is_empty() {
            return Err(Error::usage(
                "the prompt has no tokens\ngive the model something to continue",
            ));
        }
        Ok(())
    }
}
