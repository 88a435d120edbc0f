//! The repetition, frequency and presence penalties.
//!
//! The counts follow the sequence token by token. So a draw touches each different token once,
//! however long the context is.

use super::Sampling;

#[derive(Clone, Copy, Debug)]
struct Count {
    token: u32,
    /// In the repetition penalty's window.
    in_window: u32,
    in_answer: u32,
}

#[derive(Debug)]
pub(super) struct Penalties {
    sampling: Sampling,
    /// 0 without a repetition penalty.
    window: usize,
    /// Sorted by token.
    counts: Vec<Count>,
}

impl Penalties {
    /// `None` if they would change nothing.
    pub fn new(sampling: &Sampling, prompt: &[u32]) -> Option<Self> {
        let window =
            if sampling.repetition_penalty == 1.0 { 0 } else { sampling.repetition_window };
        if window == 0 && sampling.presence_penalty == 0.0 && sampling.frequency_penalty == 0.0 {
            return None;
        }
        let mut recent = prompt[prompt.len().saturating_sub(window)..].to_vec();
        recent.sort_unstable();
        let count =
            |same: &[u32]| Count { token: same[0], in_window: same.len() as u32, in_answer: 0 };
        let counts = recent.chunk_by(u32::eq).map(count).collect();
        Some(Self { sampling: *sampling, window, counts })
    }

    pub fn heap_bytes(sampling: &Sampling, tokens: usize) -> u64 {
        // The vector may be half empty.
        let each = 2 * size_of::<Count>() as u64;
        Self::new(sampling, &[]).map_or(0, |_| each.saturating_mul(tokens as u64))
    }

    pub fn apply(&self, logits: &mut [f32]) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.sampling;
        for &Count { token, in_window, in_answer } in &self.counts {
            let logit = &mut logits[token as usize];
            if in_window > 0 && *logit < 0.0 {
                *logit *= repetition_penalty;
            } else if in_window > 0 {
                *logit /= repetition_penalty;
            }
            if in_answer > 0 {
                *logit -= in_answer as f32 * frequency_penalty + presence_penalty;
            }
        }
    }

    /// Counts a token of the answer, which follows `earlier`.
    pub fn accept(&mut self, earlier: &[u32], token: u32) {
        let entering = self.count_of(token);
        entering.in_answer += 1;
        entering.in_window += 1;
        if let Some(start) = earlier.len().checked_sub(self.window) {
            // With an empty window, it is the new token that leaves.
            self.count_of(earlier.get(start).copied().unwrap_or(token)).in_window -= 1;
        }
    }

    fn count_of(&mut self, token: u32) -> &mut Count {
        let found = self.counts.binary_search_by_key(&token, |count| count.token);
        let index = found.unwrap_or_else(|index| {
            self.counts.insert(index, Count { token, in_window: 0, in_answer: 0 });
            index
        });
        &mut self.counts[index]
    }
}
