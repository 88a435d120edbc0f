//! Multi-head latent attention (MLA) over one KV block of latents, which is `[position][width]` in
//! F16.
//!
//! The block is held once and serves as two weights: `[N, K]` for the scores, and its first
//! columns `[K, N]` for the values.

use forebay_shared::weight::{KV_BLOCK_POSITIONS as BLOCK_POSITIONS, WeightType};

use super::attention::{exponentiate, round_to_f16};
use super::isa::with_floats;
use super::{Kernels, Packing, Shape, Softmax, WeightTile};
use crate::sram::{OutOfSram, Stack};

/// The heads of one position.
#[derive(Debug)]
pub struct LatentQueries<'a> {
    /// How `packed` was packed, for F16 weights.
    pub packing: Packing,
    /// A row for each head, as wide as a latent.
    pub packed: &'a [u8],
    /// Multiplies the scores.
    pub scale: f32,
    /// Each head's softmax so far.
    pub states: &'a mut [Softmax],
    /// Each head's sum of values so far.
    pub sums: &'a mut [f32],
}

impl Kernels {
    /// Writes one position's latent to its row of a block, rounded to the nearest finite F16.
    pub fn store_latent(&self, row: &mut [u8], latent: &[f32]) {
        assert_eq!(row.len(), 2 * latent.len());
        let row = row.as_chunks_mut().0;
        with_floats!(self, |s| round_to_f16(s, latent, |at, half| row[at] = half));
    }

    /// Folds `latents`, the rows of one block that the queries see, into their states and sums.
    pub fn attend_latent(
        &self,
        queries: &mut LatentQueries<'_>,
        latents: &[u8],
        scratch: &mut Stack<'_>,
    ) -> Result<(), OutOfSram> {
        let LatentQueries { packing, packed, scale, states, sums } = queries;
        let ty = WeightType::F16;
        let columns = packing.columns();
        let heads = states.len();
        let seen = latents.len() / ty.row_bytes(columns);
        let rank = sums.len() / heads;
        assert!((1..=BLOCK_POSITIONS).contains(&seen));
        let scores = scratch.alloc::<f32>(heads * seen)?;
        let keys = WeightTile { ty, rows: seen, columns, data: latents, scales: &[] };
        self.matmul(keys, *packing, packed, scores, &mut scratch.frame());

        let each_head = scores.chunks_exact_mut(seen).zip(sums.chunks_exact_mut(rank));
        with_floats!(self, |s| for ((scores, sums), state) in each_head.zip(&mut **states) {
            let mut weights = [0.0; BLOCK_POSITIONS];
            weights[..seen].copy_from_slice(scores);
            exponentiate(s, &mut weights, 0..seen, *scale, state, sums);
            scores.copy_from_slice(&weights[..seen]);
        });
        let shape = Shape { m: heads, n: rank, k: seen };
        self.accumulate_transposed(ty, latents, ty.row_bytes(columns), scores, seen, shape, sums);
        Ok(())
    }
}
