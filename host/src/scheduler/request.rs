//! A request, its validation, and its finish reason.

use forebay_driver::engine::EngineError;

use crate::error::Error;
use crate::sampler::{LogitsProcessor, Sampling};

/// The most alternatives that a token's logprobs list.
const MAX_TOP_LOGPROBS: usize = 1024;

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose a stop token (EOS). That token is not part of the answer.
    StopToken,
    /// The prompt and the answer fill the context.
    ContextFull,
    /// The answer has as many tokens as were asked for.
    MaxTokens,
    /// The last item was an error.
    Failed,
    /// A [`LogitsProcessor`] found the answer complete.
    Processor,
}

/// One prompt, and how to score it and generate its answer.
///
/// ```
/// use forebay::{Request, Sampling};
///
/// let sampling = Sampling::default().temperature(0.7).presence_penalty(0.5);
/// let request = Request::new([1, 2, 3]).sampling(sampling).max_tokens(64).logprobs(5);
/// ```
#[derive(Debug)]
#[must_use]
pub struct Request {
    pub(crate) prompt: Vec<u32>,
    pub(crate) sampling: Sampling,
    /// `None` for the model's own.
    pub(crate) stop_tokens: Option<Vec<u32>>,
    pub(crate) max_tokens: usize,
    pub(crate) logit_bias: Vec<(u32, f32)>,
    pub(crate) processors: Vec<Box<dyn LogitsProcessor>>,
    /// How many alternatives each token of the answer lists, if it has logprobs.
    pub(crate) logprobs: Option<usize>,
    pub(crate) scoring: Option<Scoring>,
    pub(crate) has_all_logits: bool,
}

/// Which of a prompt's tokens get logprobs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scoring {
    /// At least 1.
    pub first: usize,
    pub top_k: usize,
}

/// What a [`Session`](crate::Session) accepts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ModelLimits {
    /// The most tokens that a prompt and its answer may have together.
    pub context: usize,
    /// The number of token ids.
    pub vocabulary: usize,
}

impl Request {
    /// A greedy answer to `prompt`, up to one of the model's stop tokens or the end of the context.
    pub fn new(prompt: impl Into<Vec<u32>>) -> Self {
        Self {
            prompt: prompt.into(),
            sampling: Sampling::default(),
            stop_tokens: None,
            max_tokens: usize::MAX,
            logit_bias: Vec::new(),
            processors: Vec::new(),
            logprobs: None,
            scoring: None,
            has_all_logits: false,
        }
    }

    /// How each token is chosen.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// The most tokens that the answer may have. With 0 the prompt is only scored.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Ends the answer at these tokens, in place of the model's own.
    pub fn stop_at(self, stop_tokens: &[u32]) -> Self {
        Self { stop_tokens: Some(stop_tokens.to_vec()), ..self }
    }

    /// Adds a number to each of these tokens' logits. Minus infinity bans a token.
    pub fn logit_bias(mut self, bias: impl IntoIterator<Item = (u32, f32)>) -> Self {
        self.logit_bias.extend(bias);
        self
    }

    /// Adds a processor, which runs after those that were added before it.
    pub fn processor(mut self, processor: impl LogitsProcessor + 'static) -> Self {
        self.processors.push(Box::new(processor));
        self
    }

    /// Gives each [`Token`](crate::Token) of the answer its logprob, and those of the `top_k`
    /// likeliest.
    pub fn logprobs(self, top_k: usize) -> Self {
        Self { logprobs: Some(top_k), ..self }
    }

    /// Hands out the prompt's tokens from index `first` on, before the answer, each with its
    /// logprob and those of the `top_k` likeliest. Index 0 follows nothing, and so is left out.
    ///
    /// What lies before `first` may come from the prefix cache.
    pub fn score_prompt(self, first: usize, top_k: usize) -> Self {
        Self { scoring: Some(Scoring { first: first.max(1), top_k }), ..self }
    }

    /// Computes [logits](crate::Generation::logits) for forced tokens too, as
    /// [`logprobs`](Self::logprobs) does. That may take more passes.
    pub fn all_logits(self) -> Self {
        Self { has_all_logits: true, ..self }
    }

    /// The prompt.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// Refuses what a session with these [`limits`](crate::Session::limits) would refuse, with
    /// [`ErrorKind::Usage`](crate::ErrorKind::Usage).
    pub fn check(&self, limits: ModelLimits) -> Result<(), Error> {
        let ModelLimits { context, vocabulary } = limits;
        self.sampling.check()?;
        let tokens = self.prompt.len();
        if tokens > context {
            return Err(EngineError::ContextFull { tokens, context: context as u32 }.into());
        }
        if let Some(&token) = self.prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(EngineError::UnknownToken { token, last: vocabulary as u32 - 1 }.into());
        }
        if tokens == 0 {
            return Err(Error::usage(
                "the prompt has no tokens\ngive the model something to continue",
            ));
        }
        if let Some(Scoring { first, .. }) = self.scoring.filter(|it| it.first > tokens) {
            return Err(Error::usage(format!(
                "scoring starts at token {first}, and the prompt has {tokens}\nstart within it"
            )));
        }
        let top_k = self.logprobs.max(self.scoring.map(|it| it.top_k)).unwrap_or(0);
        if top_k > MAX_TOP_LOGPROBS {
            return Err(Error::usage(format!(
                "logprobs cannot list {top_k} tokens\nask for {MAX_TOP_LOGPROBS} at most"
            )));
        }
        self.logit_bias.iter().try_for_each(|&(token, bias)| check_bias(token, bias, vocabulary))
    }

    pub(super) fn needs_all_logits(&self) -> bool {
        self.has_all_logits || self.logprobs.is_some()
    }
}

fn check_bias(token: u32, bias: f32, vocabulary: usize) -> Result<(), Error> {
    if token as usize >= vocabulary {
        let last = vocabulary.saturating_sub(1);
        return Err(Error::usage(format!(
            "the logit bias names token {token}\nthe model's ids end at {last}"
        )));
    }
    if bias.is_nan() || bias == f32::INFINITY {
        return Err(Error::usage(format!(
            "a logit bias of {bias} has no meaning\ngive token {token} a finite one"
        )));
    }
    Ok(())
}
