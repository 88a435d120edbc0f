//! Attention against a softmax in `f64`, and the same bits for a query alone or in a batch.

use std::ops::Range;

use forebay_firmware::kernels::{Kernels, KvBlock, Softmax};
use forebay_shared::weight::{KV_BLOCK_POSITIONS as BLOCK_POSITIONS, kv_head_block_bytes};
use half::f16;
use proptest::prelude::*;

use crate::inputs::{bits, every_isa, for_all};

const SCALE: f32 = 0.3;

struct Cache {
    head_dim: usize,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Cache {
    /// Positions that were never written hold NaN.
    fn blocks(&self, kernels: Kernels) -> Vec<Vec<u8>> {
        let head_dim = self.head_dim;
        let mut blocks = Vec::new();
        let pairs = self.keys.chunks(head_dim).zip(self.values.chunks(head_dim));
        for (position, (key, value)) in pairs.enumerate() {
            blocks
                .resize(position / BLOCK_POSITIONS + 1, vec![0xff; kv_head_block_bytes(head_dim)]);
            kernels.store_kv(
                &mut blocks[position / BLOCK_POSITIONS],
                position % BLOCK_POSITIONS,
                key,
                value,
            );
        }
        blocks
    }

    fn attend(&self, kernels: Kernels, q: &[f32], seen: &[Range<u32>], at_once: usize) -> Vec<f32> {
        let bytes = self.blocks(kernels);
        let block = |(bytes, first_position)| KvBlock { first_position, bytes };
        let blocks = bytes.iter().map(Vec::as_slice).zip((0..).step_by(BLOCK_POSITIONS)).map(block);
        let mut acc = vec![0.0; q.len()];
        let mut state = vec![Softmax::EMPTY; seen.len()];
        for blocks in blocks.collect::<Vec<_>>().chunks(at_once) {
            kernels.attend(self.head_dim, SCALE, q, seen, blocks, &mut acc, &mut state);
        }
        for (acc, state) in acc.chunks_mut(self.head_dim).zip(state) {
            kernels.scale(acc, state.sum.recip());
        }
        acc
    }

    fn expected(&self, q: &[f32], seen: Range<u32>) -> Vec<f64> {
        let cached = |all: &[f32], position: u32, i: usize| {
            f16::from_f32(all[position as usize * self.head_dim + i]).to_f64()
        };
        let weight = |position| {
            let terms = (0..q.len()).map(|i| f64::from(q[i]) * cached(&self.keys, position, i));
            (terms.sum::<f64>() * f64::from(SCALE)).exp()
        };
        let weights: Vec<f64> = seen.clone().map(weight).collect();
        let mean = |i| {
            let terms = seen.clone().zip(&weights).map(|(at, w)| w * cached(&self.values, at, i));
            terms.sum::<f64>() / weights.iter().sum::<f64>()
        };
        (0..q.len()).map(mean).collect()
    }
}

#[test]
fn attention_is_a_softmax_whose_bits_do_not_depend_on_the_batch() {
    let head_dims = prop_oneof![1..100usize, prop::sample::select(&[64, 128, 256])];
    let sizes = (head_dims, 1..200u32, 1..30u32, 1..5u32, 1..250u32);
    for_all(60, sizes, |(head_dim, positions, rows, group, sliding_window), mut noise| {
        let [keys, values] = [2.0, 1.0].map(|top| noise.floats(positions as usize * head_dim, top));
        let cache = Cache { head_dim, keys, values };
        let ends =
            (positions.saturating_sub(rows) * group..positions * group).map(|i| i / group + 1);
        let seen: Vec<_> = ends.map(|end| end.saturating_sub(sliding_window)..end).collect();
        let q = noise.floats(seen.len() * head_dim, 2.0);
        let alone = noise.below(seen.len());
        let expected = q.chunks(head_dim).zip(&seen).map(|(q, at)| cache.expected(q, at.clone()));
        let expected: Vec<f64> = expected.flatten().collect();
        for kernels in every_isa() {
            let isa = kernels.isa();
            let found = cache.attend(kernels, &q, &seen, 32);
            for (&found, expected) in found.iter().zip(&expected) {
                assert!((f64::from(found) - expected).abs() < 2e-5, "{isa:?}: {found} {expected}");
            }
            let span = alone * head_dim..(alone + 1) * head_dim;
            let single = cache.attend(kernels, &q[span.clone()], &seen[alone..=alone], 1);
            assert_eq!(bits(&single), bits(&found[span]), "{isa:?}");
        }
    });
}
