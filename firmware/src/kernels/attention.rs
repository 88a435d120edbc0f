//! The layout of a KV block, and attention over such blocks with an online softmax.
//!
//! A block holds its keys as `[head_dim][position]` and then its values as `[position][head_dim]`.
//! Both GEMMs are then sums of scaled rows, with no reduction across lanes. That is all of an F16
//! block; [`kv_q8`] has the Q8_0 one.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};
use forebay_shared::kv::KvType;
use forebay_shared::weight::KV_BLOCK_POSITIONS as BLOCK_POSITIONS;

use super::float::Rows;
use super::isa::with_floats;
use super::simd::{MAX_LANES, Simd};
use super::{Kernels, Shape, Strided, elementwise, kv_q8};

/// Queries whose scores are held at once.
pub(super) const QUERY_TILE: usize = 12;

/// One KV head's part of a block of the KV cache.
#[derive(Clone, Copy, Debug)]
pub struct KvBlock<'a> {
    /// Its first position.
    pub first_position: u32,
    /// What [`Kernels::store_kv_as`] wrote. Positions that no query sees may hold anything.
    pub bytes: &'a [u8],
}

/// The running state of one query's softmax.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Softmax {
    /// The largest score so far.
    pub max: f32,
    /// The sum of `exp(score - max)`.
    pub sum: f32,
}

impl Softmax {
    /// The state before any position.
    pub const EMPTY: Self = Self { max: f32::NEG_INFINITY, sum: 0.0 };
}

impl Kernels {
    /// Ends the online softmax: divides each head's weighted `sums` by the sum of its weights.
    #[inline(always)]
    pub(crate) fn finish_softmax(&self, head_dim: usize, sums: &mut [f32], states: &[Softmax]) {
        for (sums, state) in sums.chunks_exact_mut(head_dim).zip(states) {
            self.scale(sums, state.sum.recip());
        }
    }

    /// Writes one position's key and value into a block, rounded to the nearest finite
    /// F16. An infinity becomes a NaN.
    pub fn store_kv(&self, block: &mut [u8], position_in_block: usize, key: &[f32], value: &[f32]) {
        self.store_kv_as(KvType::F16, block, position_in_block, key, value);
    }

    /// The same for a block of any type.
    pub fn store_kv_as(
        &self,
        ty: KvType,
        block: &mut [u8],
        position_in_block: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let head_dim = key.len();
        assert!(position_in_block < BLOCK_POSITIONS && value.len() == head_dim);
        assert_eq!(block.len(), block_bytes(ty, head_dim));
        if ty.is_quantized() {
            return with_floats!(self, |s| kv_q8::store(s, block, position_in_block, key, value));
        }
        let (keys, values) = block.as_chunks_mut::<2>().0.split_at_mut(BLOCK_POSITIONS * head_dim);
        with_floats!(self, |s| {
            round_to_f16(s, key, |at, half| keys[at * BLOCK_POSITIONS + position_in_block] = half);
            round_to_f16(s, value, |at, half| values[position_in_block * head_dim + at] = half);
        });
    }

    /// Folds F16 `blocks`, in order, into the `state` and `acc` of each query in `q`. Query `i`
    /// sees the positions `visible[i]`.
    ///
    /// Start from [`Softmax::EMPTY`] and zeros; after the last block, divide `acc` by the sum.
    #[expect(clippy::too_many_arguments)]
    pub fn attend(
        &self,
        head_dim: usize,
        scale: f32,
        q: &[f32],
        visible: &[Range<u32>],
        blocks: &[KvBlock],
        acc: &mut [f32],
        state: &mut [Softmax],
    ) {
        self.attend_as(KvType::F16, head_dim, scale, q, visible, blocks, acc, state);
    }

    /// The same for blocks of any type.
    #[expect(clippy::too_many_arguments)]
    pub fn attend_as(
        &self,
        ty: KvType,
        head_dim: usize,
        scale: f32,
        q: &[f32],
        visible: &[Range<u32>],
        blocks: &[KvBlock],
        acc: &mut [f32],
        state: &mut [Softmax],
    ) {
        assert!(q.len() == visible.len() * head_dim && acc.len() == q.len());
        assert_eq!(state.len(), visible.len());
        let mut scores = Scores([[0.0; BLOCK_POSITIONS]; QUERY_TILE]);
        with_floats!(self, |s| for (index, block) in blocks.iter().enumerate() {
            let head_block = HeadBlock::among(blocks, index, ty, head_dim);
            for first in (0..visible.len()).step_by(QUERY_TILE) {
                let end = visible.len().min(first + QUERY_TILE);
                let tile = QueryTile {
                    scale,
                    q: &q[first * head_dim..end * head_dim],
                    visible: &visible[first..end],
                    acc: &mut acc[first * head_dim..end * head_dim],
                    state: &mut state[first..end],
                };
                tile.fold(s, self, head_block, block.first_position, &mut scores);
            }
        });
    }
}

/// Bytes of one head's block. An image without Q8_0 knows only F16's, so it fails on another.
#[inline(always)]
fn block_bytes(ty: KvType, head_dim: usize) -> usize {
    if ty.is_quantized() { ty } else { KvType::F16 }.head_block_bytes(head_dim)
}

/// Hands the nearest finite F16 to each of `values` to `put`, with its index. One that is not
/// finite becomes a NaN, which reaches the logits of each row that attends to it.
#[inline(always)]
pub(super) fn round_to_f16<S: Simd>(s: S, values: &[f32], mut put: impl FnMut(usize, [u8; 2])) {
    const LARGEST: f32 = 65504.0;
    for first in (0..values.len()).step_by(S::LANES) {
        let exact = s.load_some(&values[first..]);
        let halves = s.to_f16(s.if_finite(exact, s.clamp(exact, LARGEST)));
        for lane in 0..S::LANES.min(values.len() - first) {
            put(first + lane, halves[lane].to_le_bytes());
        }
    }
}

/// One query's scores, or weights, of the positions in a block.
pub(crate) type BlockScores = [f32; BLOCK_POSITIONS];

#[repr(align(64))]
pub(super) struct Scores(pub [BlockScores; QUERY_TILE]);

/// The part of `positions` in the block from `first_position` on, counted from there.
#[inline(always)]
pub(super) fn within_block(positions: &Range<u32>, first_position: u32) -> Range<usize> {
    let within = |at: u32| (at.saturating_sub(first_position) as usize).min(BLOCK_POSITIONS);
    within(positions.start)..within(positions.end)
}

/// Attention's two GEMMs over one head's block, for [`QUERY_TILE`] queries at most.
#[derive(Clone, Copy)]
pub(super) struct HeadBlock<'a> {
    ty: KvType,
    head_dim: usize,
    bytes: &'a [u8],
    /// Bytes from it to the next block, which is prefetched.
    ahead: usize,
}

impl<'a> HeadBlock<'a> {
    #[inline(always)]
    pub fn among(blocks: &[KvBlock<'a>], index: usize, ty: KvType, head_dim: usize) -> Self {
        let bytes = blocks[index].bytes;
        assert_eq!(bytes.len(), block_bytes(ty, head_dim));
        // Blocks lie far apart, where no hardware prefetcher would look for the next.
        let next = blocks.get(index + 1).map_or(bytes, |next| next.bytes);
        let ahead = next.as_ptr().addr().wrapping_sub(bytes.as_ptr().addr());
        Self { ty, head_dim, bytes, ahead }
    }

    /// Writes the dot product of each query in `q` with the keys at `seen`, and perhaps with others.
    #[inline(always)]
    pub fn score<S: Simd>(
        self,
        s: S,
        kernels: &Kernels,
        q: &[f32],
        seen: Range<usize>,
        scores: &mut [BlockScores],
    ) {
        let Self { ty, head_dim, bytes, ahead } = self;
        let scored = scored::<S>(seen);
        let m = scores.len();
        let n = scored.len();
        let dense = &mut scores.as_flattened_mut()[..m * n];
        dense.fill(0.0);
        if ty.is_quantized() {
            kv_q8::Block { bytes, head_dim, ahead }.score(s, q, scored.clone(), dense);
        } else {
            let keys = &bytes[2 * scored.start..];
            let bytes = Strided::new(keys, 2 * BLOCK_POSITIONS, head_dim, 2 * n);
            let q = Strided::new(q, head_dim, m, head_dim);
            kernels.accumulate_f16(s, Rows { bytes, ahead }, q, Shape { m, n, k: head_dim }, dense);
        }
        if n < BLOCK_POSITIONS {
            for query in (0..m).rev() {
                let to = query * BLOCK_POSITIONS + scored.start;
                scores.as_flattened_mut().copy_within(query * n..(query + 1) * n, to);
            }
        }
    }

    /// Adds some `columns` of the value at each of `positions`, times each query's weight for it, to
    /// that query's row of `acc`.
    #[inline(always)]
    pub fn weigh<S: Simd>(
        self,
        s: S,
        kernels: &Kernels,
        weights: &[BlockScores],
        positions: Range<usize>,
        columns: Range<usize>,
        acc: &mut [f32],
    ) {
        let Self { ty, head_dim, bytes, ahead } = self;
        if ty.is_quantized() {
            let block = kv_q8::Block { bytes, head_dim, ahead };
            return block.weigh(s, weights, positions, columns, acc);
        }
        let shape = Shape { m: weights.len(), n: columns.len(), k: positions.len() };
        let values = &bytes[2 * ((BLOCK_POSITIONS + positions.start) * head_dim + columns.start)..];
        let bytes = Strided::new(values, 2 * head_dim, shape.k, 2 * shape.n);
        let weights = &weights.as_flattened()[positions.start..];
        let weights = Strided::new(weights, BLOCK_POSITIONS, shape.m, shape.k);
        kernels.accumulate_f16(s, Rows { bytes, ahead }, weights, shape, acc);
    }
}

/// At most [`QUERY_TILE`] queries.
struct QueryTile<'a> {
    scale: f32,
    q: &'a [f32],
    visible: &'a [Range<u32>],
    acc: &'a mut [f32],
    state: &'a mut [Softmax],
}

impl QueryTile<'_> {
    #[inline(always)]
    fn fold<S: Simd>(
        self,
        s: S,
        kernels: &Kernels,
        block: HeadBlock<'_>,
        first_position: u32,
        scores: &mut Scores,
    ) {
        let Self { scale, q, visible, acc, state } = self;
        let head_dim = block.head_dim;
        let block_positions = |query: usize| within_block(&visible[query], first_position);
        let count = visible.len();
        let seen_by_each = (0..count).map(block_positions).filter(|seen| !seen.is_empty());
        let Some(seen) = seen_by_each.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)) else {
            return;
        };
        let scores = &mut scores.0[..count];
        block.score(s, kernels, q, seen, scores);

        let mut shared = 0..BLOCK_POSITIONS;
        for (query, acc) in acc.chunks_exact_mut(head_dim).enumerate() {
            let seen = block_positions(query);
            shared = shared.start.max(seen.start)..shared.end.min(seen.end);
            if !seen.is_empty() {
                exponentiate(s, &mut scores[query], seen, scale, &mut state[query], acc);
            }
        }

        // A hidden value may be NaN, so it is skipped, not multiplied by 0. The positions that all
        // queries see are taken together, and each query still meets its own in ascending order.
        let mut weigh = |queries: Range<usize>, block_positions: Range<usize>| {
            if block_positions.is_empty() {
                return;
            }
            let acc = &mut acc[queries.start * head_dim..queries.end * head_dim];
            block.weigh(s, kernels, &scores[queries], block_positions, 0..head_dim, acc);
        };
        if shared.is_empty() {
            return (0..count).for_each(|query| weigh(query..query + 1, block_positions(query)));
        }
        (0..count)
            .for_each(|query| weigh(query..query + 1, block_positions(query).start..shared.start));
        weigh(0..count, shared.clone());
        (0..count)
            .for_each(|query| weigh(query..query + 1, shared.end..block_positions(query).end));
    }
}

/// The positions whose scores are computed, for these that are seen. Vectors take the whole block.
#[inline(always)]
fn scored<S: Simd>(seen: Range<usize>) -> Range<usize> {
    if S::LANES == 1 { seen } else { 0..BLOCK_POSITIONS }
}

/// Turns one query's dot products into weights, and rescales its past if the maximum has risen.
/// Only the weights of `seen` may be used.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(
    s: S,
    scores: &mut [f32; BLOCK_POSITIONS],
    seen: Range<usize>,
    scale: f32,
    state: &mut Softmax,
    acc: &mut [f32],
) {
    let scores = &mut scores[scored::<S>(seen.clone())];
    // A score of minus infinity must not pass for a masked one.
    for scores in scores.chunks_exact_mut(S::LANES) {
        let scaled = s.mul(s.load(scores), s.splat(scale));
        s.store(scores, s.if_finite(scaled, scaled));
    }
    if seen.len() < scores.len() {
        scores[..seen.start].fill(f32::NEG_INFINITY);
        scores[seen.end..].fill(f32::NEG_INFINITY);
    }
    let mut max = s.load(scores);
    for scores in scores.chunks_exact(S::LANES).skip(1) {
        max = s.max(max, s.load(scores));
    }
    let max = s.largest(max);
    if max > state.max {
        let mut decay = [0.0; MAX_LANES];
        s.store(&mut decay, s.exp(s.splat(state.max - max)));
        elementwise::scale(s, acc, decay[0]);
        *state = Softmax { max, sum: state.sum * decay[0] };
    }
    let mut sum = s.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = s.exp(s.add(s.load(scores), s.splat(-state.max)));
        s.store(scores, weights);
        sum = s.add(sum, weights);
    }
    state.sum += s.sum(sum);
}
