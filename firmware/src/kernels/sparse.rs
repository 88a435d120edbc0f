//! Sparse attention: the indexer's scores and its top-k, and attention over gathered entries.
//!
//! Which entries are gathered together depends on the pages at hand, so no result may depend on
//! that. The top-k follows a total order. The softmax takes its entries one by one, and moves its
//! reference only at an entry that is far above it.

use bytemuck::{Pod, Zeroable};
use forebay_shared::program::IndexTopK;
use forebay_shared::weight::WeightType;

use super::attention::round_to_f16;
use super::isa::with_floats;
use super::simd::{MAX_LANES, Simd};
use super::{Kernels, LatentQueries, Shape, Softmax, WeightTile, elementwise};
use crate::sram::{OutOfSram, Stack};

const PANEL: usize = IndexTopK::PANEL;

/// How far a score may exceed its softmax's reference, [`Softmax::max`]. Weights up to `exp(32)`
/// leave F32 room for any sum of F16 values, and a higher score, which ends a GEMM early, is rare.
const SLACK: f32 = 32.0;

/// An entry and its score, which compare as the top-k ranks them: by score, then the lower entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    inverted_entry: u32,
    rank: u32,
}

impl Candidate {
    /// Below every entry. A heap starts full of these.
    pub const NONE: Self = Self { inverted_entry: 0, rank: 0 };

    /// The rank of a score that is not finite: the highest, so that it is not lost.
    const NOT_FINITE: u32 = u32::MAX;

    fn new(entry: u32, score: f32) -> Self {
        let bits = (score + 0.0).to_bits();
        let rank = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
        let rank = if score.is_finite() { rank } else { Self::NOT_FINITE };
        Self { inverted_entry: !entry, rank }
    }

    fn order(self) -> u64 {
        u64::from(self.rank) << 32 | u64::from(self.inverted_entry)
    }

    /// Offers the entries from `first` on to `best`, a min-heap of those that lead so far.
    pub fn offer(best: &mut [Self], first: u32, scores: &[f32]) {
        for (&score, entry) in scores.iter().zip(first..) {
            let new = Self::new(entry, score);
            if new.order() <= best[0].order() {
                continue;
            }
            let mut hole = 0;
            while 2 * hole + 1 < best.len() {
                let left = 2 * hole + 1;
                let right = (left + 1).min(best.len() - 1);
                let lower = if best[right].order() < best[left].order() { right } else { left };
                if new.order() < best[lower].order() {
                    break;
                }
                best[hole] = best[lower];
                hole = lower;
            }
            best[hole] = new;
        }
    }

    /// Writes the entries of a full heap in ascending order. If a score was not finite, the last is
    /// [`IndexTopK::NO_ENTRY`].
    pub fn list(best: &[Self], entries: &mut [u32]) {
        assert_eq!(best.len(), entries.len());
        for (entry, candidate) in entries.iter_mut().zip(best) {
            let is_finite = candidate.rank != Self::NOT_FINITE;
            *entry = if is_finite { !candidate.inverted_entry } else { IndexTopK::NO_ENTRY };
        }
        entries.sort_unstable();
    }
}

impl Kernels {
    /// Writes a key to its `place` in a block `[key_dim][places]`, rounded to the nearest finite F16.
    pub fn store_index_key(&self, block: &mut [u8], place: usize, key: &[f32]) {
        let block = block.as_chunks_mut().0;
        let places = block.len() / key.len();
        assert!(place < places);
        with_floats!(self, |s| round_to_f16(s, key, |at, half| block[at * places + place] = half));
    }

    /// For each key of a panel `[key_dim][PANEL]` in F16, the sum over the heads of
    /// `weight * relu(query . key)`. Without `weights` each is 1.
    pub fn index_scores(
        &self,
        query: &[f32],
        weights: Option<&[f32]>,
        panel: &[u8],
        scratch: &mut Stack<'_>,
    ) -> Result<[f32; PANEL], OutOfSram> {
        let key_dim = panel.len() / (2 * PANEL);
        let heads = query.len() / key_dim;
        let dots = scratch.alloc::<f32>(heads * PANEL)?;
        dots.fill(0.0);
        let shape = Shape { m: heads, n: PANEL, k: key_dim };
        self.accumulate_transposed(WeightType::F16, panel, 2 * PANEL, query, key_dim, shape, dots);
        let mut scores = [0.0; PANEL];
        with_floats!(self, |s| add_heads(s, dots, weights, &mut scores));
        Ok(scores)
    }

    /// Folds gathered entries, in order, into the queries' states and sums. `keys` is dense, and
    /// `values` has as many rows, of which the first columns count. Both are F16.
    pub fn attend_gathered(
        &self,
        queries: &mut LatentQueries<'_>,
        keys: &[u8],
        values: &[u8],
        scratch: &mut Stack<'_>,
    ) -> Result<(), OutOfSram> {
        let LatentQueries { packing, packed, scale, states, sums } = queries;
        let ty = WeightType::F16;
        let columns = packing.columns();
        let heads = states.len();
        let count = keys.len() / ty.row_bytes(columns);
        let value_dim = sums.len() / heads;
        let stride = values.len() / count;
        let scores = scratch.alloc::<f32>(heads * count)?;
        let keys = WeightTile { ty, rows: count, columns, data: keys, scales: &[] };
        self.matmul(keys, *packing, packed, scores, &mut scratch.frame());
        with_floats!(self, |s| scale_scores(s, scores, *scale));

        let mut first = 0;
        while first < count {
            let taken = with_floats!(self, |s| weigh_from(s, first, scores, states, sums));
            let shape = Shape { m: heads, n: value_dim, k: taken };
            let values = &values[first * stride..];
            self.accumulate_transposed(ty, values, stride, &scores[first..], count, shape, sums);
            first += taken;
        }
        Ok(())
    }
}

#[inline(always)]
fn add_heads<S: Simd>(s: S, dots: &[f32], weights: Option<&[f32]>, scores: &mut [f32; PANEL]) {
    for first in (0..PANEL).step_by(S::LANES) {
        let mut sum = s.splat(0.0);
        for (head, dots) in dots.chunks_exact(PANEL).enumerate() {
            let dot = s.load(&dots[first..]);
            let relu = s.if_finite(dot, s.max(s.splat(0.0), dot));
            sum = s.mul_add(relu, s.splat(weights.map_or(1.0, |weights| weights[head])), sum);
        }
        s.store(&mut scores[first..], sum);
    }
}

/// A score that is not finite becomes a NaN.
#[inline(always)]
fn scale_scores<S: Simd>(s: S, scores: &mut [f32], scale: f32) {
    for scores in scores.chunks_mut(S::LANES) {
        let scaled = s.mul(s.load_some(scores), s.splat(scale));
        s.store_some(scores, s.if_finite(scaled, scaled));
    }
}

/// Turns each head's scores into weights, from entry `first` up to the next that moves any head's
/// reference. Returns how many that are.
#[inline(always)]
fn weigh_from<S: Simd>(
    s: S,
    first: usize,
    scores: &mut [f32],
    states: &mut [Softmax],
    sums: &mut [f32],
) -> usize {
    let count = scores.len() / states.len();
    let each_sum = sums.chunks_exact_mut(sums.len() / states.len());
    let mut end = count;
    for ((scores, state), sums) in scores.chunks_exact(count).zip(&mut *states).zip(each_sum) {
        if scores[first] > state.max + SLACK {
            let mut decay = [0.0; MAX_LANES];
            s.store(&mut decay, s.exp(s.splat(state.max - scores[first])));
            elementwise::scale(s, sums, decay[0]);
            *state = Softmax { max: scores[first], sum: state.sum * decay[0] };
        }
        let limit = state.max + SLACK;
        // Without an early exit this is vector code.
        if scores[first..end].iter().fold(false, |any, &score| any | (score > limit)) {
            end = (first + 1..end).find(|&entry| scores[entry] > limit).unwrap_or(end);
        }
    }
    for (scores, state) in scores.chunks_exact_mut(count).zip(states) {
        let weights = &mut scores[first..end];
        for weights in weights.chunks_mut(S::LANES) {
            s.store_some(weights, s.exp(s.add(s.load_some(weights), s.splat(-state.max))));
        }
        state.sum = weights.iter().fold(state.sum, |sum, weight| sum + weight);
    }
    end - first
}
