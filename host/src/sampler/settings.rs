//! The settings of sampling, and their ranges.

use super::SampleError;
use super::penalties::Penalties;
use crate::error::Error;

/// How the next token is chosen. The default is greedy, with no penalty.
///
/// Each field has a method of the same name that sets it. They apply in this order: a request's
/// [logit bias](crate::Request::logit_bias), the repetition penalty, the frequency and presence
/// penalties, a request's [processors](crate::LogitsProcessor), the temperature, `top_k`, `top_p`
/// and `min_p`.
///
/// ```
/// let sampling = forebay::Sampling::default().temperature(0.7).min_p(0.05);
/// assert_eq!(sampling.min_p, 0.05);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 by default.
    pub temperature: f32,
    /// 0 by default.
    pub top_k: usize,
    /// 1 by default.
    pub top_p: f32,
    /// 0 by default.
    pub min_p: f32,
    /// 1 by default.
    pub repetition_penalty: f32,
    /// `usize::MAX` by default.
    pub repetition_window: usize,
    /// 0 by default.
    pub presence_penalty: f32,
    /// 0 by default.
    pub frequency_penalty: f32,
    /// `None` by default.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            repetition_window: usize::MAX,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: None,
        }
    }
}

impl Sampling {
    /// Divides the logits by `temperature`. At 0 the likeliest token is always taken.
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Draws from the `top_k` likeliest tokens only. 0 keeps them all.
    #[must_use]
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Draws from the fewest tokens whose probabilities add up to `top_p`. 1 keeps them all.
    #[must_use]
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Draws from the tokens that have at least this share of the likeliest one's probability. 0
    /// keeps them all.
    #[must_use]
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self }
    }

    /// Divides the positive logits of the tokens in the [window](Self::repetition_window()) by
    /// `penalty`, and multiplies the negative ones. 1 changes nothing.
    #[must_use]
    pub fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition_penalty: penalty, ..self }
    }

    /// The repetition penalty looks at the last `tokens` of the prompt and the answer. By default
    /// it looks at them all, and 0 turns it off.
    #[must_use]
    pub fn repetition_window(self, tokens: usize) -> Self {
        Self { repetition_window: tokens, ..self }
    }

    /// Subtracts `penalty` from the logit of each token that the answer has so far.
    #[must_use]
    pub fn presence_penalty(self, penalty: f32) -> Self {
        Self { presence_penalty: penalty, ..self }
    }

    /// Subtracts `penalty` from a token's logit for each time that the answer has it so far.
    #[must_use]
    pub fn frequency_penalty(self, penalty: f32) -> Self {
        Self { frequency_penalty: penalty, ..self }
    }

    /// Makes the draws repeatable. Without a seed, every run differs.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Refuses settings that have no meaning, with [`ErrorKind::Usage`](crate::ErrorKind::Usage).
    pub fn check(&self) -> Result<(), Error> {
        Ok(self.check_ranges()?)
    }

    /// The most heap that the penalties' counts take, for a request of this many different tokens.
    /// It is 0 without a penalty.
    pub fn heap_bytes(&self, tokens: usize) -> u64 {
        Penalties::heap_bytes(self, tokens)
    }

    pub(super) fn check_ranges(&self) -> Result<(), SampleError> {
        if !(0.0..f32::INFINITY).contains(&self.temperature) {
            return Err(SampleError::Temperature(self.temperature));
        }
        if !(0.0..=1.0).contains(&self.top_p) {
            return Err(SampleError::TopP(self.top_p));
        }
        if !(0.0..=1.0).contains(&self.min_p) {
            return Err(SampleError::MinP(self.min_p));
        }
        if !(f32::MIN_POSITIVE..f32::INFINITY).contains(&self.repetition_penalty) {
            return Err(SampleError::RepetitionPenalty(self.repetition_penalty));
        }
        let added = [("presence", self.presence_penalty), ("frequency", self.frequency_penalty)];
        match added.into_iter().find(|(_, penalty)| !penalty.is_finite()) {
            Some((name, penalty)) => Err(SampleError::Penalty { name, penalty }),
            None => Ok(()),
        }
    }
}
