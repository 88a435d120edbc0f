//! A token as a request hands it out, with its logprobs: the log-softmax of the model's own logits.

/// A token of a prompt that is scored, or of an answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id in the vocabulary.
    pub id: u32,
    /// What it is part of.
    pub kind: TokenKind,
    /// The natural logarithm of its probability, if the request asks for it. It is the model's own,
    /// before any bias, penalty, processor or temperature.
    pub logprob: Option<f32>,
    /// The likeliest tokens at its position with their logprobs, in falling order.
    pub top: Vec<(u32, f32)>,
}

/// What a [`Token`] is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenKind {
    /// The prompt, where it is [scored](crate::Request::score_prompt). These come first.
    Prompt,
    /// The answer.
    Answer,
    /// Neither: it is the stop token that has ended the answer.
    Stop,
}

impl Token {
    pub(crate) fn new(id: u32, kind: TokenKind) -> Self {
        Self { id, kind, logprob: None, top: Vec::new() }
    }

    /// The same with its logprob and the `top_k` likeliest, from finite logits.
    pub(crate) fn scored(self, logits: &[f32], top_k: usize) -> Self {
        let best = super::largest(logits).unwrap_or_default();
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
        let log_sum = sum.ln();
        let logprob = |logit: f32| (f64::from(logit - best) - log_sum) as f32;
        let mut top = likeliest(logits, top_k);
        top.iter_mut().for_each(|(_, value)| *value = logprob(*value));
        Self { logprob: Some(logprob(logits[self.id as usize])), top, ..self }
    }
}

/// Up to `count` tokens with their logits. Of two that tie the lower id comes first, as in a draw.
fn likeliest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut top = Vec::<(u32, f32)>::with_capacity(count.min(logits.len()));
    if count == 0 {
        return top;
    }
    let mut threshold = f32::NEG_INFINITY;
    for (token, &logit) in (0..).zip(logits) {
        if logit > threshold {
            top.truncate(count - 1);
            top.insert(top.partition_point(|&(_, other)| other >= logit), (token, logit));
            threshold = top.get(count - 1).map_or(threshold, |&(_, least)| least);
        }
    }
    top
}
