//! Forecasts routing from its recent history, by nearest neighbours.
//!
//! Like tokens choose like experts. So the earlier passes that agree best with this one on the last
//! few layers vote on what follows: the rest of this pass, and the next up to the same layer.

use std::collections::VecDeque;
use std::ops::Range;

/// The passes that vote.
const NEIGHBOURS: usize = 16;
/// What a layer counts in a pass's similarity, against the layer after it.
const LAYER_DECAY: f32 = 0.8;
/// A vote weighs e^(SHARPNESS * (similarity - PAR_SIMILARITY)), where the prior weighs 1.
const SHARPNESS: f32 = 10.0;
const PAR_SIMILARITY: f32 = 0.44;

const WORD_BITS: usize = u64::BITS as usize;

#[derive(Debug)]
pub(super) struct History {
    /// For each pass, a bit for each expert that it chose. The one that runs is first.
    passes: VecDeque<Box<[u64]>>,
    max_passes: usize,
    /// For each age of a pass: a moving average, over layers, of the share of choices that were the
    /// same as that many passes before.
    similarities: Vec<f32>,
    /// For each expert, the weight of the neighbours that chose it at its layer's next turn.
    votes: Vec<f32>,
    total_weight: f32,
}

impl History {
    /// Keeps as many passes as fit in `max_bytes`, up to `max_passes`.
    pub fn new(experts: usize, max_passes: usize, max_bytes: u64) -> Self {
        let pass_bytes = experts.div_ceil(WORD_BITS).max(1) * size_of::<u64>();
        let max_passes = (max_bytes / pass_bytes as u64).clamp(1, max_passes as u64) as usize;
        Self {
            passes: VecDeque::new(),
            max_passes,
            similarities: vec![0.0; max_passes],
            votes: vec![0.0; experts],
            total_weight: 0.0,
        }
    }

    pub fn begin_pass(&mut self) {
        self.passes.truncate(self.max_passes - 1);
        self.passes.push_front(vec![0; self.votes.len().div_ceil(WORD_BITS)].into());
    }

    /// In the pass that runs, the `layer` of these experts has chosen some of them.
    pub fn record(&mut self, layer: Range<usize>, chosen: impl Iterator<Item = usize>) {
        chosen.for_each(|expert| self.passes[0][expert / WORD_BITS] |= 1 << (expert % WORD_BITS));
        self.compare(layer.clone());
        self.vote(layer.end);
    }

    /// The probability that an expert is chosen at its layer's next turn. It is the `prior` where
    /// no earlier pass is like this one.
    pub fn probability(&self, expert: usize, prior: f32) -> f32 {
        (self.votes[expert] + prior) / (self.total_weight + 1.0)
    }

    fn compare(&mut self, layer: Range<usize>) {
        let current = &self.passes[0];
        let chosen = count(layer.clone(), |word| current[word]).max(1);
        for (earlier, similarity) in self.passes.iter().zip(&mut self.similarities).skip(1) {
            let common = count(layer.clone(), |word| earlier[word] & current[word]);
            // Of the larger set, or a prefill chunk would be like every pass.
            let share =
                common as f32 / chosen.max(count(layer.clone(), |word| earlier[word])) as f32;
            *similarity = *similarity * LAYER_DECAY + share * (1.0 - LAYER_DECAY);
        }
    }

    /// `next` is the first expert whose layer has yet to choose in this pass.
    fn vote(&mut self, next: usize) {
        let mut ages: Vec<_> = (1..self.passes.len()).collect();
        if ages.len() > NEIGHBOURS {
            let by_similarity =
                |a: &usize, b: &usize| self.similarities[*b].total_cmp(&self.similarities[*a]);
            ages.select_nth_unstable_by(NEIGHBOURS, by_similarity);
            ages.truncate(NEIGHBOURS);
        }
        self.votes.fill(0.0);
        self.total_weight = 0.0;
        for age in ages {
            let weight = (SHARPNESS * (self.similarities[age] - PAR_SIMILARITY)).exp();
            self.total_weight += weight;
            let rest = members(&self.passes[age], next..self.votes.len());
            let following = members(&self.passes[age - 1], 0..next);
            rest.chain(following).for_each(|expert| self.votes[expert] += weight);
        }
    }
}

/// The words that hold a range of bits, each with the mask of those bits.
fn masks(bits: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let below = |bit: usize, word: usize| {
        !u64::MAX.unbounded_shl(bit.saturating_sub(word * WORD_BITS).min(WORD_BITS) as u32)
    };
    let words = bits.start / WORD_BITS..bits.end.div_ceil(WORD_BITS);
    words.map(move |word| (word, below(bits.end, word) & !below(bits.start, word)))
}

/// How many of these bits are set.
fn count(bits: Range<usize>, word_at: impl Fn(usize) -> u64) -> u32 {
    masks(bits).map(|(word, mask)| (word_at(word) & mask).count_ones()).sum()
}

/// Those of these bits that are set.
fn members(words: &[u64], bits: Range<usize>) -> impl Iterator<Item = usize> {
    masks(bits).flat_map(|(word, mask)| {
        let mut left = words[word] & mask;
        std::iter::from_fn(move || {
            let lowest = (left != 0).then(|| left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(word * WORD_BITS + lowest)
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_that_starts_like_an_earlier_one_is_expected_to_go_on_like_it() {
        // Layers that straddle words. Token `t` chooses experts `t` and `t + 30` of each.
        const LAYERS: usize = 12;
        const EXPERTS: usize = 40;
        let mut history = History::new(LAYERS * EXPERTS, 8, u64::MAX);
        for (token, layers) in [(0, LAYERS), (1, LAYERS), (2, LAYERS), (3, LAYERS), (1, 9)] {
            history.begin_pass();
            for first in (0..layers).map(|layer| layer * EXPERTS) {
                history.record(
                    first..first + EXPERTS,
                    [first + token, first + token + 30].into_iter(),
                );
            }
        }
        let likely = (0..LAYERS * EXPERTS).filter(|&expert| history.probability(expert, 0.1) > 0.9);
        let expected = (0..LAYERS).flat_map(|layer| {
            let token = if layer < 9 { 2 } else { 1 };
            [token, token + 30].map(|expert| layer * EXPERTS + expert)
        });
        assert_eq!(Vec::from_iter(likely), Vec::from_iter(expected));
    }
}
