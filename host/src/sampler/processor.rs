//! The logits hook: what a caller implements to steer an answer.

use std::fmt;

/// Why a [`LogitsProcessor`] failed. It ends that processor's request, and no other.
pub type ProcessorError = Box<dyn std::error::Error + Send + Sync>;

/// Edits the logits of one [`Request`](crate::Request) before each draw, after the logit bias and
/// the penalties.
///
/// It sees the answer's tokens once each and in order, and is never rolled back: not for a rejected
/// draft token, a pause or a board's restart.
pub trait LogitsProcessor: Send {
    /// Edits the next token's logits, one for each token of the model's vocabulary. Minus infinity
    /// masks a token. Masking them all fails the request.
    fn process(&mut self, logits: &mut [f32]) -> Result<(), ProcessorError>;

    /// Takes the answer's next token, drawn or forced. A stop token is not part of the answer.
    fn accept(&mut self, _token: u32) -> Result<(), ProcessorError> {
        Ok(())
    }

    /// The tokens that must come next, such as a grammar's fixed text. They share one forward pass,
    /// and [`process`](Self::process) may be skipped for them. Each is then
    /// [accepted](Self::accept).
    ///
    /// It is asked before each token that no earlier call has named.
    fn forced_tokens(&mut self) -> Vec<u32> {
        Vec::new()
    }

    /// How many of these draft tokens, from the first on, could come next. The others get no row
    /// in the next pass. The result changes no token.
    fn allowed_tokens(&mut self, draft: &[u32]) -> usize {
        draft.len()
    }

    /// Whether the answer is complete. It then ends with
    /// [`Finish::Processor`](crate::Finish::Processor).
    fn is_finished(&self) -> bool {
        false
    }
}

impl<P: LogitsProcessor + ?Sized> LogitsProcessor for Box<P> {
    fn process(&mut self, logits: &mut [f32]) -> Result<(), ProcessorError> {
        P::process(self, logits)
    }

    fn accept(&mut self, token: u32) -> Result<(), ProcessorError> {
        P::accept(self, token)
    }

    fn forced_tokens(&mut self) -> Vec<u32> {
        P::forced_tokens(self)
    }

    fn allowed_tokens(&mut self, draft: &[u32]) -> usize {
        P::allowed_tokens(self, draft)
    }

    fn is_finished(&self) -> bool {
        P::is_finished(self)
    }
}

impl fmt::Debug for dyn LogitsProcessor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LogitsProcessor")
    }
}
