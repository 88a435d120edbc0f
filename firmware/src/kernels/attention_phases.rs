//! [`Kernels::attend_as`] in three phases, each of which several cores can share: scores, softmax
//! weights, and weighted values. All queries are of one row, and so see the same positions.
//!
//! They call the routines of the fused kernel on the same numbers, so they give its bits. A block's
//! scores depend on no other block, a query's softmax on no other query, and a column's sum on no
//! other column.

use core::ops::Range;

use forebay_shared::kv::KvType;
use forebay_shared::weight::KV_BLOCK_POSITIONS as BLOCK_POSITIONS;

use super::attention::{BlockScores, HeadBlock, QUERY_TILE, Scores, exponentiate, within_block};
use super::isa::with_floats;
use super::{Kernels, KvBlock, Softmax, elementwise};

/// Blocks of one KV head, in each of which a row sees some positions.
#[derive(Clone, Copy)]
pub(crate) struct SeenBlocks<'a> {
    pub ty: KvType,
    pub head_dim: usize,
    pub visible: &'a Range<u32>,
    pub blocks: &'a [KvBlock<'a>],
}

impl SeenBlocks<'_> {
    /// A block, and the positions within it that are seen.
    #[inline(always)]
    fn get(&self, index: usize) -> (HeadBlock<'_>, Range<usize>) {
        let seen = within_block(self.visible, self.blocks[index].first_position);
        (HeadBlock::among(self.blocks, index, self.ty, self.head_dim), seen)
    }
}

impl Kernels {
    /// Gives `put` the dot products of each query in `q` with the keys of the first `count` blocks,
    /// after the numbers of the query and the block. A further block is only prefetched.
    pub(crate) fn score_blocks(
        &self,
        blocks: SeenBlocks<'_>,
        count: usize,
        q: &[f32],
        mut put: impl FnMut(usize, usize, &BlockScores),
    ) {
        let mut scores = Scores([[0.0; BLOCK_POSITIONS]; QUERY_TILE]);
        with_floats!(self, |s| for index in 0..count {
            let (block, seen) = blocks.get(index);
            for (tile, q) in q.chunks(QUERY_TILE * blocks.head_dim).enumerate() {
                let scores = &mut scores.0[..q.len() / blocks.head_dim];
                block.score(s, self, q, seen.clone(), scores);
                for (query, scores) in scores.iter().enumerate() {
                    put(tile * QUERY_TILE + query, index, scores);
                }
            }
        });
    }

    /// Runs one query's online softmax over the `scores` of the blocks from `first_position` on, and
    /// leaves their weights there. Each block's `decay` is what it multiplies the earlier sums by.
    pub(crate) fn exponentiate_blocks(
        &self,
        scale: f32,
        visible: &Range<u32>,
        first_position: u32,
        scores: &mut [BlockScores],
        decays: &mut [f32],
        state: &mut Softmax,
    ) {
        assert_eq!(scores.len(), decays.len());
        decays.fill(1.0);
        with_floats!(self, |s| for (index, scores) in scores.iter_mut().enumerate() {
            let seen = within_block(visible, first_position + (index * BLOCK_POSITIONS) as u32);
            exponentiate(s, scores, seen, scale, state, &mut decays[index..=index]);
        });
    }

    /// Folds some `columns` of the blocks' values into each query's row of `acc`. They start at a
    /// multiple of [`KvType::GROUP`]. `get` has the weights and the decay of a query and a block.
    pub(crate) fn weigh_blocks<'w>(
        &self,
        blocks: SeenBlocks<'_>,
        columns: Range<usize>,
        get: impl Fn(usize, usize) -> (&'w BlockScores, f32),
        acc: &mut [f32],
    ) {
        let mut weights = Scores([[0.0; BLOCK_POSITIONS]; QUERY_TILE]);
        with_floats!(self, |s| for index in 0..blocks.blocks.len() {
            let (block, seen) = blocks.get(index);
            for (tile, acc) in acc.chunks_mut(QUERY_TILE * columns.len()).enumerate() {
                let weights = &mut weights.0[..acc.len() / columns.len()];
                for (query, acc) in acc.chunks_exact_mut(columns.len()).enumerate() {
                    let (found, decay) = get(tile * QUERY_TILE + query, index);
                    weights[query] = *found;
                    if decay != 1.0 {
                        elementwise::scale(s, acc, decay);
                    }
                }
                block.weigh(s, self, weights, seen.clone(), columns.clone(), acc);
            }
        });
    }
}
